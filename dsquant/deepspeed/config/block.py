"""The "dsquant" block of a DeepSpeed config, and DeepSpeed's own "weight_quantization"."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from dsquant.config import Integer, Steps, WeightBits, parse, refuse_near_miss, require_known
from dsquant.errors import ConfigError
from dsquant.optim.build.replace import OptimizerBlock, read_block
from dsquant.weights.settings import WeightSettings, read_weight_settings

_KEYS = ("optimizer", "weights")


class _DeepSpeedSettings(BaseModel):
    num_bits: WeightBits
    group_size: Steps
    group_dim: Integer
    symmetric: bool = False


class _DeepSpeedBlock(BaseModel):
    enabled: bool = True
    quantized_initialization: dict[str, Any] = {}
    post_init_quant: dict[str, Any] = {}


def _read_block(config: Mapping[str, Any]) -> Mapping[str, Any]:
    for key in config:
        refuse_near_miss(key, ["dsquant"], "the DeepSpeed config")
    block = _mapping(config.get("dsquant", {}), '"dsquant"')
    for key in block:
        if key in OptimizerBlock.model_fields:
            raise ConfigError(f'dsquant.{key} belongs inside "dsquant": {{"optimizer": ...}}')
    require_known(block, _KEYS, '"dsquant"')
    return block


def read_optimizer(config: Mapping[str, Any]) -> OptimizerBlock | None:
    """The checked "optimizer" of the "dsquant" block, if there is one."""
    block, where = _read_block(config), "dsquant.optimizer"
    if "optimizer" not in block:
        return None
    return read_block(_mapping(block["optimizer"], where), where)


def read_weights(config: Mapping[str, Any]) -> WeightSettings | None:
    """The checked "weights" of the "dsquant" block, if there are any."""
    block = _read_block(config)
    if "weights" not in block:
        return None
    if read_initialization(config) or read_post_init(config):
        raise ConfigError('give "dsquant": {"weights": ...} or "weight_quantization", not both')
    return read_weight_settings(block["weights"], "dsquant.weights")


def read_initialization(config: Mapping[str, Any]) -> WeightSettings | None:
    given = _deepspeed_block(config).quantized_initialization
    return _translate(given, "quantized_initialization") if given else None


def read_post_init(config: Mapping[str, Any]) -> dict[str, WeightSettings]:
    """The settings for the layers whose names contain each key."""
    given = _deepspeed_block(config).post_init_quant
    return {key: _translate(values, f"post_init_quant.{key}") for key, values in given.items()}


def _deepspeed_block(config: Mapping[str, Any]) -> _DeepSpeedBlock:
    where = "weight_quantization"
    block = parse(_DeepSpeedBlock, _mapping(config.get(where, {}), where), where)
    return block if block.enabled else _DeepSpeedBlock()


def _translate(values: Any, where: str) -> WeightSettings:
    where = f"weight_quantization.{where}"
    for key in _mapping(values, where):
        refuse_near_miss(key, _DeepSpeedSettings.model_fields, where)
    theirs = parse(_DeepSpeedSettings, values, where)
    options: dict[str, Any] = theirs.model_dump(exclude={"num_bits"}) | {"deepspeed_codes": True}
    return WeightSettings(format=f"int{theirs.num_bits}", **options)


def _mapping(value: Any, where: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{where} should be an object of settings, not {value!r}")
    return value
