"""A packed weight as one flat, plain parameter, which DeepSpeed can partition and swap."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from dsquant.errors import UnsupportedError
from dsquant.formats.packing import Packing
from dsquant.tensors import QuantizedWeight
from dsquant.weights.selection import is_conv1d, stored_weight

_ATTRIBUTE = "dsquant_layout"


class Layout(NamedTuple):
    packing: Packing
    dtype: torch.dtype  # that the bytes are viewed as, and that the layer computes in


def to_carrier(weight: QuantizedWeight, dtype: torch.dtype | None = None) -> nn.Parameter:
    flat = nn.Parameter(weight.to_flat(dtype or weight.dtype), requires_grad=False)
    return mark_carrier(flat, weight.packing)


def mark_carrier(parameter: nn.Parameter, packing: Packing) -> nn.Parameter:
    """Declare that `parameter` holds `packing`'s bytes in its present dtype."""
    setattr(parameter, _ATTRIBUTE, Layout(packing, parameter.dtype))
    return parameter.requires_grad_(False)  # type: ignore[return-value]


def layout_of(parameter: torch.Tensor | None) -> Layout | None:
    """None unless `parameter` is a carrier."""
    return getattr(parameter, _ATTRIBUTE, None)


def carrier_of(layer: nn.Module) -> nn.Parameter | None:
    weight = stored_weight(layer)
    return None if layout_of(weight) is None else weight


def _checked_layout(carrier: torch.Tensor) -> Layout:
    layout: Layout = getattr(carrier, _ATTRIBUTE)
    if carrier.dtype != layout.dtype:
        raise UnsupportedError(
            f"the packed bytes of a weight were cast from {layout.dtype} to {carrier.dtype} as if "
            "they were numbers, which destroyed them. Load the weight again."
        )
    return layout


class _CarriesWeight(nn.Module):
    """Mixed into a layer's class, so that its own code and its parents see a matrix."""

    _plain_class: type[nn.Module]

    @property
    @torch._disable_dynamo
    def weight(self) -> torch.Tensor | None:
        """A view of the carrier, or the carrier itself while ZeRO-3 has released it."""
        if "weight" not in self._parameters:
            raise AttributeError("weight")
        carrier = self._parameters["weight"]  # under ZeRO-3, this may gather it
        if carrier is None or layout_of(carrier) is None:
            return carrier
        packing, dtype = _checked_layout(carrier)
        weight: Any
        if carrier.numel():
            weight = QuantizedWeight(packing, packing.unflatten(carrier), dtype)
            weight._is_param = True  # what nn.Parameter() does to a subclass, without its detach
        elif is_conv1d(self):  # peft reads its features from ds_shape, which is flat in a carrier
            weight = nn.Parameter(carrier.new_empty(0), requires_grad=False)
            weight.ds_shape = torch.Size(packing.shape)
        else:
            return carrier
        weight.carrier = carrier
        return weight  # type: ignore[no-any-return]

    @torch._disable_dynamo
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Never compiled: a graph would keep this step's views for the backward pass."""
        return super().forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        carrier = getattr(value, "carrier", None) if name == "weight" else None
        super().__setattr__(name, value if carrier is None else carrier)  # tying by assignment

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """`to()`, `half()` and the like: a new dtype is a new view of the same bytes."""
        if (carrier := carrier_of(self)) is None:
            return super()._apply(fn, recurse)
        packing, dtype = _checked_layout(carrier)
        wanted = fn(carrier.new_empty(0)).dtype
        if wanted != dtype:
            if hasattr(carrier, "ds_id"):
                raise UnsupportedError(
                    f"cannot cast a quantized weight to {wanted} after ZeRO-3 has partitioned it "
                    f"as {dtype}. Give the engine's dtype in the DeepSpeed config."
                )
            carrier.data = packing.flatten(packing.unflatten(carrier), wanted)
            mark_carrier(carrier, packing)
        super()._apply(fn, recurse)
        mark_carrier(stored_weight(self), packing)  # type: ignore[arg-type]  # it may be a new one
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.__getstate__(), layout_of(stored_weight(self))
        return _new_layer, (self._plain_class,), state

    def __setstate__(self, state: Any) -> None:
        """A copy of a parameter loses its attributes."""
        attributes, layout = state
        super().__setstate__(attributes)
        if layout is not None:
            setattr(stored_weight(self), _ATTRIBUTE, layout)


@functools.cache
def _carrying(plain: type) -> type[nn.Module]:
    return type(plain.__name__, (_CarriesWeight, plain), {"_plain_class": plain})


def _new_layer(plain: type) -> nn.Module:
    """Pickles name this function, so it keeps its name and its place."""
    return object.__new__(_carrying(plain))


def adapt_class(layer: nn.Module, carries: bool) -> None:
    """Give `layer` the class that suits a carrier, or its own class back."""
    plain: type = getattr(type(layer), "_plain_class", type(layer))
    layer.__class__ = _carrying(plain) if carries else plain
