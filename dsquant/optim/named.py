"""The optimizers by their names in a JSON or YAML config: "DSQuant" and the class's name."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from dsquant import config, optim
from dsquant.errors import ConfigError
from dsquant.optim.base import QuantizedOptimizer

CLASSES: dict[str, type[QuantizedOptimizer[Any]]] = {
    f"DSQuant{name}": getattr(optim, name) for name in optim.__all__
}
_BLOCK_KEYS = ("type", "params", "legacy_fusion")


def is_ours(name: object) -> bool:
    """True for misspelt names of ours too, so that they get our error."""
    return isinstance(name, str) and name.lower().startswith("dsq")


def build(block: Mapping[str, Any], parameters: Iterable[Any]) -> QuantizedOptimizer[Any]:
    """The optimizer that a config's "optimizer" block describes."""
    for key in block:
        if key not in _BLOCK_KEYS:
            if key in config.OptimizerSettings.model_fields:
                raise ConfigError(f'optimizer.{key} belongs inside "params"')
            raise config.unknown_name("key", key, _BLOCK_KEYS, "optimizer")
    name, settings = block["type"], block.get("params") or {}
    cls = next((cls for known, cls in CLASSES.items() if known.lower() == name.lower()), None)
    if cls is None:
        raise config.unknown_name("type", name, CLASSES, "optimizer")
    if not isinstance(settings, Mapping):
        raise ConfigError(f"optimizer.params should be an object, not {settings!r}")
    known = inspect.signature(cls).parameters.keys() - {"params", "unknown"}
    for key in settings.keys() - known:
        raise config.unknown_name("key", key, known, "optimizer.params")
    return cls(parameters, **settings)


def check(block: Mapping[str, Any]) -> None:
    """Raise what `build` would."""
    build(block, [torch.zeros(0)])
