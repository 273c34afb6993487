"""DeepSpeed's own optimizers, as classes and as a config's "optimizer", in dsquant's terms."""

from collections.abc import Mapping
from typing import Any

from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.lion import DeepSpeedCPULion, FusedLion

from dsquant.config import refuse_near_miss
from dsquant.deepspeed.config import block
from dsquant.errors import ConfigError, UnsupportedError
from dsquant.optim import Adam, AdamW, Lion
from dsquant.optim.build import registry, replace

_TYPES = ("Adam", "AdamW", "Lion", "SGD")
_FLAGS = ("adam_w_mode", "torch_adam", "bias_correction", "amsgrad", "nesterov", "maximize")


def _adam(optimizer: Any) -> replace.Counterpart:
    decoupled = bool(optimizer.adam_w_mode)
    return replace.Counterpart(AdamW if decoupled else Adam, {"decoupled_weight_decay": decoupled})


COUNTERPARTS: replace.Counterparts = {
    **replace.OF_TORCH,
    FusedAdam: _adam,
    DeepSpeedCPUAdam: _adam,
    FusedLion: lambda _: replace.Counterpart(Lion),
    DeepSpeedCPULion: lambda _: replace.Counterpart(Lion),
}


def block_to_build(config: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The config's "optimizer" under a DSQuant name, or None if it is DeepSpeed's to build."""
    given, request = config.get("optimizer") or {}, block.read_optimizer(config)
    name = given.get("type")
    if name is None or request is None:
        return given if registry.is_ours(name) else None
    if registry.is_ours(name):
        registry.check(given)
        ours = {**given, "params": given.get("params") or {}}
    else:
        ours = _translate(name, given.get("params") or {})
    stated = registry.check(ours)
    for key, value in request.arguments.items():
        has = {**stated.defaults, **vars(stated.options)}.get(key, value)
        if key in ours["params"] and has != value:
            raise ConfigError(
                f"optimizer.params.{key} is {has}, and dsquant.optimizer.{key} is {value}. "
                "Remove one of the two."
            )
    ours["params"] = {**ours["params"], **request.arguments}
    replace.require_momentum(registry.check(ours))
    return ours


def _translate(name: Any, given: Any) -> dict[str, Any]:
    """With the defaults of the class that DeepSpeed would have built."""
    kind = next((kind for kind in _TYPES if kind.lower() == str(name).lower()), None)
    if kind is None:
        refuse_near_miss(name, _TYPES, "optimizer.type")
        raise UnsupportedError(
            f"dsquant cannot stand in for the optimizer {name!r}. Use one of {', '.join(_TYPES)}, "
            'or remove "optimizer" from the "dsquant" block.'
        )
    if not isinstance(given, Mapping):
        raise ConfigError(f"optimizer.params should be an object, not {given!r}")
    for key, value in given.items():
        refuse_near_miss(key, _FLAGS, "optimizer.params")
        if key in _FLAGS and isinstance(value, str) and value.lower() != "true":
            raise ConfigError(
                f"optimizer.params.{key} is the text {value!r}, which DeepSpeed takes for true. "
                "Write true or false without quotes."
            )
    params = replace.common_settings(given, kind)
    if not params.get("amsgrad", True):
        del params["amsgrad"]
    if kind == "Lion":
        defaults: dict[str, Any] = {"lr": 1e-3, "betas": (0.9, 0.999)}
    elif kind == "SGD":
        defaults = {"momentum": 0.0}
    else:
        decoupled = params.pop("adam_w_mode", True) or kind == "AdamW"
        from_torch = params.pop("torch_adam", False)
        kind = "AdamW" if decoupled else "Adam"
        defaults = {"weight_decay": 0.01 if from_torch and decoupled else 0.0}
    return {"type": f"DSQuant{kind}", "params": defaults | params}
