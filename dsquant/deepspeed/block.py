"""The "dsquant" block of a DeepSpeed config, and DeepSpeed's own "weight_quantization"."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict
from torch import nn

from dsquant import observers
from dsquant.config import Integer, Schema, Steps, parse, refuse_near_miss, unknown_name
from dsquant.errors import ConfigError
from dsquant.kernels.packing import Packing, packing_for
from dsquant.weights.quantize import layer_packing

_KEYS = ("optimizer", "weights")
_OBSERVERS = {"minmax": observers.MinMaxObserver, "mse": observers.MSEObserver}


class WeightSettings(BaseModel):
    """The arguments of `quantize_weights`. Further keys are the format's own options."""

    model_config = ConfigDict(frozen=True, extra="allow")

    format: str = "int4"
    group_size: Steps | None = None
    include: str | list[str] | None = None
    exclude: str | list[str] | None = None
    observer: Literal["minmax", "mse"] | None = None

    def arguments(self) -> dict[str, Any]:
        """For `quantize_weights` and `load_model`."""
        return self.model_dump() | {"observer": self.observer and _OBSERVERS[self.observer]}

    def packing(self, name: str, layer: nn.Module, weight: torch.Tensor) -> Packing:
        options = self.model_extra or {}
        return layer_packing(name, layer, weight, self.format, self.group_size, **options)


class _DeepSpeedSettings(BaseModel):
    num_bits: Literal[4, 8]
    group_size: Steps
    group_dim: Integer
    symmetric: bool = False


class _DeepSpeedBlock(BaseModel):
    enabled: bool = True
    quantized_initialization: dict[str, Any] = {}
    post_init_quant: dict[str, Any] = {}


def read_weights(config: Mapping[str, Any]) -> WeightSettings | None:
    """The checked "weights" of the "dsquant" block, if there are any."""
    for key in config:
        refuse_near_miss(key, ["dsquant"], "the DeepSpeed config")
    block = _mapping(config.get("dsquant", {}), '"dsquant"')
    for key in block:
        if key not in _KEYS:
            raise unknown_name("key", key, _KEYS, '"dsquant"')
    if "optimizer" in block:
        raise ConfigError(
            'this version reads no "dsquant" block for the "optimizer". Name the optimizer '
            'instead: "optimizer": {"type": "DSQuantAdamW", "params": {"bits": 8}}'
        )
    if "weights" not in block:
        return None
    if read_initialization(config) or read_post_init(config):
        raise ConfigError('give "dsquant": {"weights": ...} or "weight_quantization", not both')
    settings = _parse(WeightSettings, block["weights"], "dsquant.weights")
    options = settings.model_extra or {}
    for key in options:
        refuse_near_miss(key, WeightSettings.model_fields, "dsquant.weights")
        if key in ("shape", "dtype", "input_dim"):  # which are the layer's to say
            raise unknown_name("key", key, WeightSettings.model_fields, "dsquant.weights")
    try:  # every group size divides an empty weight
        packing_for(
            settings.format, (0, 0), torch.float32, group_size=settings.group_size, **options
        )
    except ConfigError as error:
        raise ConfigError(f"dsquant.weights: {error}") from None
    return settings


def read_initialization(config: Mapping[str, Any]) -> WeightSettings | None:
    given = _deepspeed_block(config).quantized_initialization
    return _translate(given, "quantized_initialization") if given else None


def read_post_init(config: Mapping[str, Any]) -> dict[str, WeightSettings]:
    """The settings for the layers whose names contain each key."""
    given = _deepspeed_block(config).post_init_quant
    return {key: _translate(values, f"post_init_quant.{key}") for key, values in given.items()}


def _deepspeed_block(config: Mapping[str, Any]) -> _DeepSpeedBlock:
    block = _parse(_DeepSpeedBlock, config.get("weight_quantization", {}), "weight_quantization")
    return block if block.enabled else _DeepSpeedBlock()


def _translate(values: Any, where: str) -> WeightSettings:
    where = f"weight_quantization.{where}"
    for key in _mapping(values, where):
        refuse_near_miss(key, _DeepSpeedSettings.model_fields, where)
    theirs = parse(_DeepSpeedSettings, values, where)
    options = theirs.model_dump(exclude={"num_bits"})
    return WeightSettings(format=f"int{theirs.num_bits}", **options)


def _parse(schema: type[Schema], values: Any, where: str) -> Schema:
    return parse(schema, _mapping(values, where), where)


def _mapping(value: Any, where: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{where} should be an object of settings, not {value!r}")
    return value
