"""The optimizers by their names in a JSON or YAML config: "DSQuant" and the class's name."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from dsquant import config, optim
from dsquant.errors import ConfigError
from dsquant.optim import groups
from dsquant.optim.base import QuantizedOptimizer
from dsquant.optim.build import arguments
from dsquant.optim.matrices import hidden
from dsquant.optim.muon import replicas_of
from dsquant.utils import names

CLASSES: dict[str, type[QuantizedOptimizer[Any]]] = {
    f"DSQuant{name}": getattr(optim, name) for name in optim.__all__
}
_BLOCK_KEYS = ("type", "params", "legacy_fusion")


def is_ours(name: object) -> bool:
    """True for misspelt names of ours too, so that they get our error."""
    return isinstance(name, str) and name.lower().startswith("dsq")


def build(
    block: Mapping[str, Any], parameters: Iterable[Any], model: torch.nn.Module | None = None
) -> QuantizedOptimizer[Any]:
    """The optimizer that a config's "optimizer" block describes. Its "groups" need the model."""
    cls, settings, patterns = _read(block)
    names.remember(() if model is None else model.named_parameters())
    if patterns is not None:
        if model is None:
            raise ConfigError("optimizer.params.groups cannot be used here")
        parameters = groups.split_groups(model, parameters, **patterns.model_dump())
    if cls is optim.Muon:
        return _build_muon(parameters, settings, model)
    return cls(parameters, **settings)


def _build_muon(
    parameters: Iterable[Any], settings: dict[str, Any], model: torch.nn.Module | None
) -> optim.Muon:
    if settings.get("use_muon") is None:
        parts = hidden.split(parameters, model)
        # ZeRO fails on a group that is all frozen, as AdamW's is under LoRA.
        parameters = [part for part in parts if hidden.trains(part)] or parts
    settings.setdefault("process_group", replicas_of(model))
    return optim.Muon(parameters, **settings)


def check(block: Mapping[str, Any]) -> QuantizedOptimizer[Any]:
    """Validate a block without a model. Returns its optimizer, on one empty parameter."""
    cls, settings, _ = _read(block)
    return cls([torch.zeros(0, 0)], **settings)


def _read(
    block: Mapping[str, Any],
) -> tuple[type[QuantizedOptimizer[Any]], dict[str, Any], config.GroupPatterns | None]:
    for key in block.keys() & config.OptimizerSettings.model_fields:
        raise ConfigError(f'optimizer.{key} belongs inside "params"')
    config.require_known(block, _BLOCK_KEYS, "optimizer")
    name, settings = block["type"], block.get("params") or {}
    cls = next((cls for known, cls in CLASSES.items() if known.lower() == name.lower()), None)
    if cls is None:
        raise config.unknown_name("type", name, CLASSES, "optimizer")
    if not isinstance(settings, Mapping):
        raise ConfigError(f"optimizer.params should be an object, not {settings!r}")
    named = [p.name for p in inspect.signature(cls).parameters.values() if p.kind != p.VAR_KEYWORD]
    config.require_known(settings, {*named[1:], *arguments.KEYWORDS, "groups"}, "optimizer.params")
    settings = dict(settings)
    return cls, settings, _patterns(settings.pop("groups", None))


def _patterns(value: Any) -> config.GroupPatterns | None:
    if value is None or value is False:
        return None
    where, value = "optimizer.params.groups", {} if value is True else value
    if not isinstance(value, Mapping):
        raise ConfigError(f'{where} should be true, or such as {{"float32": ["Embedding"]}}')
    config.require_known(value, config.GroupPatterns.model_fields, where)
    return config.parse(config.GroupPatterns, value, where)
