"""`to_fp_quant`: every linear layer of a model at once."""

import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from dsquant.errors import ConfigError
from dsquant.weights.fp_quant.config import FPQuantConfig
from dsquant.weights.fp_quant.global_scales import Calibrator
from dsquant.weights.fp_quant.linear import check_layer, is_convertible
from dsquant.weights.quantize import naming
from dsquant.weights.ranges import ObserverLike
from dsquant.weights.selection import candidates

Model = TypeVar("Model", bound=nn.Module)

_WRAPPED = {"base_layer", "original_module", "_checkpoint_wrapped_module", "_orig_mod"}


def to_fp_quant(
    model: Model,
    config: Any = None,
    *,
    observer: ObserverLike | None = None,
    calibration: Iterable[Any] | None = None,
) -> Model:
    """Replace the model's linear layers by `FPQuantLinear` ones, in place.

    Layers with master weights are converted again, which packs a model after its training. If
    anything fails, the model is left as it was.

    Args:
        model: any module that is not sharded yet. It is returned.
        config: an `FPQuantConfig`, transformers' own, or a dict.
        observer: chooses NVFP4's global scales: the weights', and with `calibration` the inputs'.
        calibration: batches to run the model on, as for `quantize_weights`.
    """
    config = FPQuantConfig.from_dict({} if config is None else config)
    layers = plan_layers(model, config)
    warn_of_idle_names(model, config)
    calibrator = Calibrator(config, observer, calibration is not None)
    if calibration is not None:
        calibrator.watch(model, layers, calibration)
    converted = {old: calibrator.convert(name, old) for name, old in layers.items()}
    places = Places(model)
    for old, new in converted.items():
        places.replace(old, new)
    return model


def is_spared(name: str, ends: Iterable[str]) -> bool:
    """A layer keeps its name inside peft's and PyTorch's wrappers."""
    plain = ".".join(part for part in name.split(".") if part not in _WRAPPED)
    return any(name.endswith(end) or plain.endswith(end) for end in ends)


def warn_of_idle_names(model: nn.Module, config: FPQuantConfig) -> None:
    """A misspelled name, or that of a layer's parent, would exclude nothing."""
    names = [name for name, _ in candidates(model)]
    for end in config.modules_to_not_convert:
        if end != "lm_head" and not any(is_spared(name, [end]) for name in names):
            warnings.warn(
                f"modules_to_not_convert: no layer's name ends in {end!r}, so it spares nothing",
                stacklevel=3,
            )


def plan_layers(model: nn.Module, config: FPQuantConfig) -> dict[str, nn.Linear]:
    """The layers to convert, each checked. No value is read."""
    if isinstance(model, nn.Linear):
        raise ConfigError("a layer cannot replace itself; use FPQuantLinear.from_linear")
    named = [(name, layer) for name, (layer, _) in candidates(model) if is_convertible(layer)]
    ends = tuple(config.modules_to_not_convert)
    passed = {layer for name, layer in named if is_spared(name, ends)}
    layers: dict[str, Any] = {}
    for name, layer in named:
        if layer not in passed:
            passed.add(layer)
            layers[name] = layer
            with naming(name):
                check_layer(layer, config)
    if not layers:
        raise ConfigError(
            f"found no nn.Linear to convert outside modules_to_not_convert={list(ends)}. For "
            "GPT-2's Conv1D, use quantize_weights."
        )
    return layers


class Places:
    """Where a model holds each of its modules. A shared one has several places."""

    def __init__(self, model: nn.Module) -> None:
        self._places: dict[nn.Module | None, list[tuple[nn.Module, str]]] = {}
        for parent in model.modules():
            for name, child in parent._modules.items():
                self._places.setdefault(child, []).append((parent, name))

    def replace(self, old: nn.Module, new: nn.Module) -> None:
        for parent, name in self._places.pop(old):
            setattr(parent, name, new)
