"""Quantize a model's weights, and save it with its tokenizer."""

from argparse import Namespace
from typing import Any

import torch

from dsquant import QuantizedWeight
from dsquant.cli import data
from dsquant.config import read_config
from dsquant.errors import ConfigError
from dsquant.hf import empty_model, files, models
from dsquant.hf.loading import load_model
from dsquant.hf.saving import claimed, naming_failures, save_model
from dsquant.kernels.backends import fastest_device
from dsquant.optim.memory import format_bytes
from dsquant.weights.settings import WeightSettings, read_weight_settings


def run(options: Namespace) -> None:
    settings = _settings(options)
    documents = data.read_documents(options.data, options.field) if options.data else None
    config = empty_model.read_config(files.locate(options.model))
    with claimed(options.output):
        _quantize(options, settings, documents, config)


def _quantize(
    options: Namespace, settings: WeightSettings, documents: list[str] | None, config: Any
) -> None:
    output = options.output
    device = fastest_device() if documents else torch.device("cpu")
    tokenizer, batches = _tokenizer(options), None
    if documents:
        batches = models.sample(tokenizer, documents, config, options.tokens, device)
        print(f"Calibrating on {sum(map(torch.numel, batches)):,} tokens of {options.data}")
    dtype = getattr(torch, options.dtype) if options.dtype else None
    model = load_model(
        options.model, calibration=batches, dtype=dtype, device=device, **settings.arguments()
    )
    if tokenizer is not None:  # first, so that a folder with a model in it is complete
        with naming_failures(output):
            tokenizer.save_pretrained(output)
    save_model(model, output)
    packed = [weight for weight in model.parameters() if isinstance(weight, QuantizedWeight)]
    before = sum(weight.numel() * weight.dtype.itemsize for weight in packed)
    after = sum(weight.packing.nbytes for weight in packed)
    formats = "/".join(sorted({weight.packing.format for weight in packed}))
    written = sum(file.stat().st_size for file in output.glob("*.safetensors"))
    print(
        f"Quantized {len(packed)} weights to {formats}: {format_bytes(after)}, from "
        f"{format_bytes(before)}\nWrote {format_bytes(written)} of tensors to {output}"
    )


def _settings(options: Namespace) -> WeightSettings:
    values = read_config(options.config, yaml_by_default=True) if options.config else {}
    given = {key: getattr(options, key, None) for key in WeightSettings.model_fields}
    values |= {key: value for key, value in given.items() if value is not None}
    return read_weight_settings(values, str(options.config or "the arguments"))


def _tokenizer(options: Namespace) -> Any:
    try:
        return models.load_tokenizer(options.model)
    except ConfigError as error:
        if options.data:
            raise
        print(f"No tokenizer will be saved: {error}")
        return None
