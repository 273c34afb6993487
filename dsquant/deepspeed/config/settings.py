"""The commands' DeepSpeed config, checked as far as it can be without a model."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic

from dsquant.config import NonNegative, Steps, parse, read_config, refuse_near_miss, without_auto
from dsquant.deepspeed.config import block, config_keys
from dsquant.deepspeed.config.misspellings import refuse_misspelt_keys
from dsquant.deepspeed.config.quoted import unquoted
from dsquant.errors import ConfigError
from dsquant.optim.build import registry, replace

# The recipe's config when none is given. Its values also stand in for "auto".
DEFAULT: dict[str, Any] = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_clipping": 1.0,
    "optimizer": {"type": "DSQuantAdamW", "params": {"lr": "auto"}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 10}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**7},
}


class _Unchecked(pydantic.BaseModel):
    """DeepSpeed would meet text or null in the middle of a step, and take "false" for true."""

    gradient_clipping: NonNegative = 0.0
    gradient_accumulation_steps: Steps | None = None
    train_batch_size: Steps | None = None
    train_micro_batch_size_per_gpu: Steps | None = None
    prescale_gradients: bool = False
    wall_clock_breakdown: bool = False
    zero_allow_untested_optimizer: bool = False
    zero_force_ds_cpu_optimizer: bool = True
    optimizer: dict[str, Any] = {}
    scheduler: dict[str, Any] = {}
    zero_optimization: dict[str, Any] | bool = {}
    fp16: dict[str, Any] = {}
    bf16: dict[str, Any] | None = None


def read(path: Path) -> dict[str, Any]:
    config: dict[str, Any] = unquoted(read_config(path))
    if "strategy" in config and "zero_optimization" not in config:
        raise ConfigError(f"{path} is not a DeepSpeed config; pass it to dsquant train as --config")
    if "distributed_type" in config:
        raise ConfigError(f"{path} is a config of `accelerate launch`; give DeepSpeed's own JSON")
    refuse_misspelt_keys(config, str(path), own=["lora"])
    given = {key: value for key, value in config.items() if value != "auto"}
    return config | parse(_Unchecked, given, str(path)).model_dump(exclude_unset=True)


def for_training(
    config: Mapping[str, Any], *, lr: float | None, bits: int | None, auto_lr: float, steps: int
) -> dict[str, Any]:
    """With the command line's `lr` and `bits`, and with what Trainer would supply."""
    config = read_config({"optimizer": DEFAULT["optimizer"], **config})
    optimizer = config["optimizer"]
    for key in optimizer:
        refuse_near_miss(key, ("type", "params"), "optimizer")
    if not isinstance(optimizer.get("type"), str) or not optimizer["type"]:
        raise ConfigError('"optimizer" needs a "type", such as "DSQuantAdamW"')
    settings = _params(optimizer, "optimizer")
    if lr is not None or settings.get("lr") == "auto":
        settings["lr"] = auto_lr if lr is None else lr
    if scheduler := config.get("scheduler"):
        _set_schedule(scheduler, settings.get("lr", auto_lr), lr is not None, steps)
    _fill_in(config, DEFAULT)
    config = without_auto(config)
    if not (config.get("train_batch_size") or config.get("train_micro_batch_size_per_gpu")):
        config["train_micro_batch_size_per_gpu"] = DEFAULT["train_micro_batch_size_per_gpu"]
    return _with_bits(config, bits)


def _params(owner: dict[str, Any], name: str) -> dict[str, Any]:
    settings = owner["params"] = owner.get("params") or {}
    if not isinstance(settings, dict):
        raise ConfigError(f"{name}.params should be an object, not {settings!r}")
    return settings


def _set_schedule(scheduler: dict[str, Any], lr: Any, lr_is_a_flag: bool, steps: int) -> None:
    name, settings = scheduler.get("type"), _params(scheduler, "scheduler")
    if lr_is_a_flag and name in ("OneCycle", "LRRangeTest"):
        raise ConfigError(f"--lr has no effect under {name}; edit the config")
    # Without the key, WarmupDecayLR has a peak of its own.
    if lr_is_a_flag and ("warmup_max_lr" in settings or name == "WarmupDecayLR"):
        settings["warmup_max_lr"] = lr
    _fill_in(settings, {"warmup_max_lr": lr, "total_num_steps": steps})
    arguments = inspect.signature(config_keys.schedulers()[name]).parameters if name else {}
    for key, argument in list(arguments.items())[1:]:
        if argument.default is argument.empty and settings.get(key, "auto") == "auto":
            raise ConfigError(f"scheduler.params needs a value for {key}")


def _fill_in(config: dict[str, Any], values: Mapping[str, Any]) -> None:
    """Replace each "auto" for which `values` has something."""
    for key in config.keys() & values.keys():
        if isinstance(config[key], dict) and isinstance(values[key], Mapping):
            _fill_in(config[key], values[key])
        # Beside a batch size, DeepSpeed works out the micro-batch's.
        elif config[key] == "auto" and key != "train_micro_batch_size_per_gpu":
            config[key] = values[key]


def _with_bits(config: dict[str, Any], bits: int | None) -> dict[str, Any]:
    optimizer, request = config["optimizer"], block.read_optimizer(config)
    if is_ours := registry.is_ours(optimizer["type"]):
        registry.check(optimizer)
    if bits is None:
        return config
    if is_ours:
        optimizer["params"]["bits"] = bits
    return replace.with_bits(config, bits) if request or not is_ours else config
