"""DeepSpeed's own optimizers, as classes and as a config's "optimizer", in dsquant's terms."""

import warnings
from collections.abc import Mapping
from typing import Any

from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.lion import DeepSpeedCPULion, FusedLion
from deepspeed.runtime.zero.muon.muon_optimizer import MuonWithAuxAdam

from dsquant.config import refuse_near_miss
from dsquant.deepspeed.config import block
from dsquant.errors import ConfigError, UnsupportedError
from dsquant.optim import Adam, AdamW, Lion, Muon
from dsquant.optim.build import registry, replace

_TYPES = ("Adam", "AdamW", "Lion", "SGD", "Muon")
_FLAGS = ("adam_w_mode", "torch_adam", "bias_correction", "amsgrad", "nesterov", "maximize")


def _adam(optimizer: Any) -> replace.Counterpart:
    decoupled = bool(optimizer.adam_w_mode)
    return replace.Counterpart(AdamW if decoupled else Adam, {"decoupled_weight_decay": decoupled})


def _muon(optimizer: Any) -> replace.Counterpart:
    params = (param for group in optimizer.param_groups for param in group["params"])
    per_head = any(getattr(param, "muon_num_heads", None) for param in params)
    _require_plain_muon(getattr(optimizer, "adam_w_mode", True), per_head)
    auxiliary = getattr(optimizer, "aux_optimizer", None)
    if auxiliary is not None and not _is_adamw(auxiliary):
        raise UnsupportedError(
            f"dsquant's Muon steps the other parameters with AdamW, and this one has "
            f"{type(auxiliary).__name__} for them. Use AdamW, or leave this optimizer unquantized."
        )
    return replace.Counterpart(Muon)


def _is_adamw(optimizer: Any) -> bool:
    counterpart = COUNTERPARTS.get(type(optimizer))
    is_amsgrad = any(group.get("amsgrad") for group in optimizer.param_groups)
    return counterpart is not None and counterpart(optimizer)[0] is AdamW and not is_amsgrad


def _require_plain_muon(adam_w_mode: Any, per_head: Any) -> None:
    if per_head or not adam_w_mode:
        setting = "per_head_muon" if per_head else "adam_w_mode=False"
        raise UnsupportedError(
            f"dsquant cannot replace Muon with {setting}. Remove it, or leave this optimizer "
            "unquantized."
        )


COUNTERPARTS: replace.Counterparts = {
    **replace.OF_TORCH,
    FusedAdam: _adam,
    DeepSpeedCPUAdam: _adam,
    FusedLion: lambda _: replace.Counterpart(Lion),
    DeepSpeedCPULion: lambda _: replace.Counterpart(Lion),
    MuonWithAuxAdam: _muon,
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
    elif kind == "Muon":
        defaults, params = {}, _muon_arguments(params)
    elif kind == "SGD":
        defaults = {"momentum": 0.0}
    else:
        decoupled = params.pop("adam_w_mode", True) or kind == "AdamW"
        from_torch = params.pop("torch_adam", False)
        kind = "AdamW" if decoupled else "Adam"
        defaults = {"weight_decay": 0.01 if from_torch and decoupled else 0.0}
    return {"type": f"DSQuant{kind}", "params": defaults | params}


def _muon_arguments(params: dict[str, Any]) -> dict[str, Any]:
    """DeepSpeed's "betas" and "eps" are its Adam's."""
    _require_plain_muon(params.pop("adam_w_mode", True), params.pop("per_head_muon", False))
    for key in ("ns_method", "torch_adam"):  # other ways to compute the same update
        params.pop(key, None)
    shared = params.pop("lr", None)
    return {
        "lr": params.pop("muon_lr", 0.02 if shared is None else shared),
        "adamw_lr": params.pop("adam_lr", 3e-4 if shared is None else shared),
        "adamw_betas": params.pop("betas", (0.9, 0.95)),
        "adamw_eps": params.pop("eps", 1e-10),
        "weight_decay": 0.0,
        **params,
    }


def warn_of_clipping(engine: Any, client: Any = None) -> None:
    """Before DeepSpeed's Muon is replaced: the one way in which the update then changes."""
    is_muon = isinstance(client, MuonWithAuxAdam) if client else engine.optimizer_name() == "muon"
    if is_muon and engine.zero_optimization() and engine.gradient_clipping():
        warnings.warn(
            "Under ZeRO, DeepSpeed's Muon clips the orthogonalized update, and dsquant's clips the "
            "gradient. Steps will be larger, so a rate that was tuned with gradient_clipping may "
            "now be too high.",
            stacklevel=1,
        )
