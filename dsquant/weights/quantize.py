"""`quantize_weights`, and the way back."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from dsquant.errors import ConfigError, DSQuantError, UnsupportedError
from dsquant.formats.packing import Packing, Ranges, packing_for
from dsquant.tensors import QuantizedWeight
from dsquant.weights.calibration import input_importance
from dsquant.weights.layers import holders_of, packing_of, replace_weight
from dsquant.weights.ranges import ObserverLike, RangeChooser
from dsquant.weights.selection import (
    Patterns,
    announce_out_of_reach,
    input_dim,
    select_layers,
    stored_weight,
    tied_groups,
)

Model = TypeVar("Model", bound=nn.Module)


def quantize_weights(
    model: Model,
    format: str = "int4",
    group_size: int | None = None,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    observer: ObserverLike | None = None,
    calibration: Iterable[Any] | None = None,
    **options: Any,
) -> Model:
    """Quantize and freeze the weights of Linear, Conv1D and Embedding layers, in place.

    `include` and `exclude` are globs over whole components of the layers' names. By default
    embeddings and the output head are left alone; `include="*"` takes them too. `observer` and
    `calibration` choose the ranges. `options` are the format's own: for the integers, `group_dim`
    and `symmetric`; for the others, `activations`. If anything fails, the model is as it was.
    """
    layers, packings = plan_weights(model, format, group_size, include, exclude, **options)
    choose = RangeChooser(packings.values(), observer, calibration is not None)
    if calibration is not None:
        choose.importance = input_importance(model, layers, calibration)
    packed = {
        name: quantize_chosen(name, _plain_weight(name, layers[name]), packing, choose)
        for name, packing in packings.items()
    }
    holders = holders_of(model)
    for name, new in packed.items():
        replace_weight(model, _plain_weight(name, layers[name]), new, holders)
    announce_out_of_reach(model)
    return model


def plan_weights(
    model: nn.Module,
    format: str,
    group_size: int | None,
    include: Patterns,
    exclude: Patterns,
    **options: Any,
) -> tuple[dict[str, nn.Module], dict[str, Packing]]:
    """The chosen layers, and each distinct weight's packing under its first layer's name."""
    layers = select_layers(model, include, exclude)
    if not layers:
        raise ConfigError(
            "found no layer to quantize. Embeddings and the output head, and what is tied to "
            "them, are taken only when `include` names them."
        )
    packings = {}
    for name, (layer, *_) in tied_groups(layers).items():
        weight = _plain_weight(name, layer)
        packings[name] = layer_packing(name, layer, weight, format, group_size, **options)
    return layers, packings


def dequantize_weights(model: Model) -> Model:
    """Give every quantized layer its decoded weight, frozen, in place."""
    layers = {name: layer for name, layer in model.named_modules() if packing_of(layer)}
    for name, layer in layers.items():
        _refuse_sharded(name, stored_weight(layer), "Load its state dict into a whole model.")
    holders = holders_of(model)
    for layer, *_ in tied_groups(layers).values():
        decode: Any = getattr(layer, "_dequantized_weight", layer.weight.dequantize)
        replace_weight(model, stored_weight(layer), decode(), holders)  # type: ignore[arg-type]
    for layer in layers.values():
        if restore := getattr(layer, "_on_dequantized", None):  # a layer with a class of ours
            restore()
    return model


def layer_packing(
    name: str,
    layer: nn.Module,
    weight: torch.Tensor,
    format: str = "int4",
    group_size: int | None = None,
    **options: Any,
) -> Packing:
    """How to store the layer's `weight`, which may be on the meta device or partitioned."""
    shape = getattr(weight, "ds_shape", weight.shape)
    with naming(name):
        if options.get("activations") and isinstance(layer, NonDynamicallyQuantizableLinear):
            raise UnsupportedError(
                "nn.MultiheadAttention multiplies by this weight itself, so activations=True would "
                'be ignored. Pass exclude="out_proj".'
            )
        if hasattr(layer, "_dequantized_weight"):
            raise ConfigError("it is an FPQuantLinear. Exclude it, or pack it with to_fp_quant.")
        return packing_for(
            format,
            shape,
            weight.dtype,
            input_dim=input_dim(layer),
            group_size=group_size,
            **options,
        )


def quantize_tensor(
    name: str, values: torch.Tensor, packing: Packing, ranges: Ranges | None = None
) -> QuantizedWeight:
    with naming(name):
        return QuantizedWeight(packing, packing.quantize(values, ranges))


def quantize_chosen(
    name: str, values: torch.Tensor, packing: Packing, choose: RangeChooser
) -> QuantizedWeight:
    with naming(name):
        ranges = choose(name, values, packing)
    return quantize_tensor(name, values, packing, ranges)


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except DSQuantError as error:
        raise type(error)(f"{name or 'the layer'}: {error}") from None


def _plain_weight(name: str, layer: nn.Module) -> nn.Parameter:
    weight = stored_weight(layer)
    if packing := packing_of(layer):
        raise ConfigError(f"{name or 'the layer'} is {packing.format} already. Exclude it.")
    _refuse_sharded(
        name,
        weight,
        'Quantize before sharding or, under ZeRO-3, use the "dsquant": {"weights": ...} block.',
    )
    if type(weight) is not nn.Parameter:
        raise UnsupportedError(f"{name}: cannot quantize a {type(weight).__name__}. Exclude it.")
    return weight


def _refuse_sharded(name: str, weight: torch.Tensor | None, cure: str) -> None:
    if hasattr(weight, "ds_id") or hasattr(weight, "_local_tensor"):
        raise UnsupportedError(f"{name or 'the layer'} is sharded. {cure}")
