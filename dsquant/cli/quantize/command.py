"""Quantize a model's weights, and save it with its tokenizer."""

import contextlib
import math
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from dsquant import QuantizedWeight
from dsquant.cli import data
from dsquant.config import read_config
from dsquant.errors import CheckpointError, ConfigError
from dsquant.hf import empty_model, files, models
from dsquant.hf.loading import load_model
from dsquant.hf.saving import models_in, save_model
from dsquant.kernels.backends import fastest_device
from dsquant.optim.memory import format_bytes
from dsquant.utils.locking import locked
from dsquant.weights.settings import WeightSettings, read_weight_settings

_SEQUENCE_LENGTH = 512


def run(options: Namespace) -> None:
    settings = _settings(options)
    documents = data.read_documents(options.data, options.field) if options.data else None
    config = empty_model.read_config(files.locate(options.model))
    with _claimed(options.output):
        _quantize(options, settings, documents, config)


def _quantize(
    options: Namespace, settings: WeightSettings, documents: list[str] | None, config: Any
) -> None:
    output = options.output
    device = fastest_device() if documents else torch.device("cpu")
    tokenizer, batches = _tokenizer(options), None
    if documents:
        tokens = models.token_stream(tokenizer, documents)
        length = int(min(_SEQUENCE_LENGTH, models.positions(config)))
        batches = [batch.to(device) for batch in spread(tokens, options.tokens, length)]
        print(f"Calibrating on {sum(map(torch.numel, batches)):,} tokens of {options.data}")
    dtype = getattr(torch, options.dtype) if options.dtype else None
    model = load_model(
        options.model, calibration=batches, dtype=dtype, device=device, **settings.arguments()
    )
    if tokenizer is not None:  # first, so that a folder with a model in it is complete
        try:
            tokenizer.save_pretrained(output)
        except Exception as error:  # tokenizers raises a bare Exception
            raise CheckpointError(f"cannot write {output}: {error}") from error
    save_model(model, output)
    packed = [weight for weight in model.parameters() if isinstance(weight, QuantizedWeight)]
    before = sum(weight.numel() * weight.dtype.itemsize for weight in packed)
    after = sum(weight.packing.nbytes for weight in packed)
    written = sum(file.stat().st_size for file in output.glob("*.safetensors"))
    print(
        f"Quantized {len(packed)} weights to {settings.format}: {format_bytes(after)}, from "
        f"{format_bytes(before)}\nWrote {format_bytes(written)} of tensors to {output}"
    )


def spread(tokens: torch.Tensor, count: int, length: int) -> list[torch.Tensor]:
    """Batches of one sequence, about `count` tokens in all, from all over the text."""
    sequences = tokens.long().split(min(length, count))
    wanted = min(math.ceil(count / length), len(sequences))
    return [sequences[number * len(sequences) // wanted][None] for number in range(wanted)]


def _settings(options: Namespace) -> WeightSettings:
    values = read_config(options.config, yaml_by_default=True) if options.config else {}
    given = {key: getattr(options, key, None) for key in WeightSettings.model_fields}
    values |= {key: value for key, value in given.items() if value is not None}
    return read_weight_settings(values, str(options.config or "the arguments"))


@contextlib.contextmanager
def _claimed(output: Path) -> Iterator[None]:
    """Lock the output before the slow work starts. After a failure, remove new, empty folders."""
    new = [folder for folder in (output, *output.parents) if not folder.exists()]
    try:
        with locked(output):
            if models_in(output):
                raise ConfigError(f"{output} holds a model already. Name a new folder.")
            yield
    finally:
        with contextlib.suppress(OSError):
            for folder in new:
                folder.rmdir()


def _tokenizer(options: Namespace) -> Any:
    try:
        return models.load_tokenizer(options.model)
    except ConfigError as error:
        if options.data:
            raise
        print(f"No tokenizer will be saved: {error}")
        return None
