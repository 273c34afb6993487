"""The shapes of a model's parameters, from its config alone."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import torch
import transformers
from torch import nn

from dsquant.errors import ConfigError, DSQuantError, UnsupportedError
from dsquant.hf import empty_model, lora, models
from dsquant.hf.files import CONFIG, PACKED_INDEX
from dsquant.weights.selection import select_weights

_MOST_TENSORS = 50_000


class Weight(NamedTuple):
    shape: tuple[int, ...]
    block: int | None  # the transformer layer that holds it
    input_dim: int | None  # None unless it would be quantized

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class ModelShapes(NamedTuple):
    kind: str
    is_causal: bool  # which `dsquant train` needs
    weights: list[Weight]  # tied ones once
    adapters: list[Weight]
    why_no_adapters: str | None


def read(source: str, lora_rank: int) -> ModelShapes:
    """`source` is a hub name, a folder or a config file. Only the config is read or fetched."""
    path = _config_file(source)
    config = empty_model.read_config(path.parent, path.name)
    if getattr(config, "quantization_config", None) or (Path(source) / PACKED_INDEX).exists():
        raise UnsupportedError(f"{source} is quantized already. Name the unquantized model.")
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_causal = is_causal and not getattr(config, "is_encoder_decoder", False)
    other = None if config.architectures else transformers.AutoModel
    with torch.device("meta"), _bounded(source):
        try:
            model = empty_model.build(
                config, torch.bfloat16, transformers.AutoModelForCausalLM if is_causal else other
            )
        except (ArithmeticError, AssertionError, LookupError) as error:
            raise ConfigError(f"{source} does not describe a model: {error!r}") from error
        kind, weights = type(model).__name__, _weights(model, list(model.parameters()))
        if not any(weight.numel for weight in weights):
            raise ConfigError(f"{source} describes a model without parameters")
        try:
            if not is_causal:
                raise UnsupportedError(f"{kind} is not a causal language model")
            stacks = [name for name, slot in select_weights(model).items() if slot.is_stack]
            lora.add_adapters(model, lora.LoraSettings(rank=lora_rank), stacks)
        except DSQuantError as error:
            return ModelShapes(kind, is_causal, weights, [], str(error))
    adapters = _weights(model, [param for param in model.parameters() if param.requires_grad])
    return ModelShapes(kind, is_causal, weights, adapters, None)


def _config_file(source: str) -> Path:
    path = Path(source)
    if path.is_dir():
        return path / CONFIG
    if path.is_file() and path.suffix != ".json":
        raise ConfigError(f"{source} is not a model's {CONFIG}. Name that, or its folder.")
    if path.is_file():
        return path
    if source.startswith((".", "/", "~")) or path.suffix == ".json":
        raise ConfigError(f"there is no file or folder {source}")
    try:
        return Path(huggingface_hub.hf_hub_download(source, CONFIG))
    except Exception as error:  # the hub's errors have no common base
        raise ConfigError(
            f"cannot find the model {source!r}: it is no file or folder, and the hub says: {error}"
        ) from error


@contextlib.contextmanager
def _bounded(source: str) -> Iterator[None]:
    """A slip in the number of layers would otherwise build modules until memory runs out."""
    counter = itertools.count(1)

    def count(*_: Any) -> None:
        if next(counter) > _MOST_TENSORS:
            raise UnsupportedError(f"{source} describes more than {_MOST_TENSORS:,} tensors")

    register: Any = nn.modules.module.register_module_parameter_registration_hook
    with register(count):
        yield


def _weights(model: nn.Module, parameters: list[nn.Parameter]) -> list[Weight]:
    outermost_first = list(enumerate(models.blocks(model)))[::-1]
    blocks = {id(p): number for number, block in outermost_first for p in block.parameters()}
    dims = {id(slot.parameter): slot.input_dim for slot in select_weights(model).values()}
    return [Weight(tuple(p.shape), blocks.get(id(p)), dims.get(id(p))) for p in parameters]
