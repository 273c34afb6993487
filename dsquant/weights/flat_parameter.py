"""A packed weight as one flat, plain parameter, which DeepSpeed can partition and swap."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from dsquant.errors import UnsupportedError
from dsquant.formats.packing import Packing
from dsquant.tensors import QuantizedWeight
from dsquant.weights.slots import WEIGHT, Slot, is_conv1d, slots_in

_ATTRIBUTE = "dsquant_layout"


class Layout(NamedTuple):
    """Marks a flat parameter, and says how to read it."""

    packing: Packing
    dtype: torch.dtype  # that the bytes are viewed as, and that the layer computes in


def to_flat_parameter(weight: QuantizedWeight, dtype: torch.dtype | None = None) -> nn.Parameter:
    """A copy of the packed bytes, viewed as `dtype` or else as the weight's."""
    flat = nn.Parameter(weight.to_flat(dtype or weight.dtype), requires_grad=False)
    return mark_flat(flat, weight.packing)


def mark_flat(parameter: nn.Parameter, packing: Packing) -> nn.Parameter:
    """Declare that `parameter` holds `packing`'s bytes in its present dtype, and freeze it."""
    setattr(parameter, _ATTRIBUTE, Layout(packing, parameter.dtype))
    return parameter.requires_grad_(False)  # type: ignore[return-value]


def layout_of(parameter: torch.Tensor | None) -> Layout | None:
    """None unless `parameter` is a flat parameter."""
    return getattr(parameter, _ATTRIBUTE, None)


def _layouts(module: nn.Module) -> dict[str, Layout]:
    found = ((slot.attribute, layout_of(slot.parameter)) for slot in slots_in(module))
    return {attribute: layout for attribute, layout in found if layout}


def _checked_layout(flat: torch.Tensor) -> Layout:
    layout: Layout = getattr(flat, _ATTRIBUTE)
    if flat.dtype != layout.dtype:
        raise UnsupportedError(
            f"the packed bytes of a weight were cast from {layout.dtype} to {flat.dtype} as if "
            "they were numbers, which destroyed them. Load the weight again."
        )
    return layout


@torch._disable_dynamo
def _as_weight(module: nn.Module, attribute: str) -> torch.Tensor | None:
    """A `QuantizedWeight` that views the flat parameter, unless ZeRO-3 has released that."""
    if attribute not in module._parameters:
        raise AttributeError(attribute)
    flat = module._parameters[attribute]  # under ZeRO-3, this may gather it
    if flat is None or layout_of(flat) is None:
        return flat
    packing, dtype = _checked_layout(flat)
    weight: Any
    if flat.numel():
        weight = QuantizedWeight(packing, packing.unflatten(flat), dtype)
        weight._is_param = True  # what nn.Parameter() does to a subclass, without its detach
    elif is_conv1d(module) or len(packing.shape) == 3:  # peft reads their sizes from ds_shape
        weight = nn.Parameter(flat.new_empty(0), requires_grad=False)
        weight.ds_shape = torch.Size(packing.shape)
    else:
        return flat
    weight.flat_parameter = flat
    return weight  # type: ignore[no-any-return]


class _HasFlatParameters(nn.Module):
    """Mixed into a module's class, so that its code sees each flat parameter in its true shape."""

    _plain_class: type[nn.Module]
    _flat_attributes: tuple[str, ...]

    @torch._disable_dynamo
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Never compiled: a graph would keep this step's views for the backward pass."""
        return super().forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        """`head.weight = embedding.weight` must tie the flat parameters, and not a view."""
        flat = getattr(value, "flat_parameter", None) if name in self._flat_attributes else None
        super().__setattr__(name, value if flat is None else flat)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """`to()`, `half()` and the like: a new dtype is a new view of the same bytes."""
        layouts = _layouts(self)
        for attribute in layouts:
            flat = Slot(self, attribute).parameter
            packing, dtype = _checked_layout(flat)
            if (wanted := fn(flat.new_empty(0)).dtype) == dtype:
                continue
            if hasattr(flat, "ds_id"):
                raise UnsupportedError(
                    f"cannot cast a quantized weight to {wanted} after ZeRO-3 has partitioned it "
                    f"as {dtype}. Give the engine's dtype in the DeepSpeed config."
                )
            flat.data = packing.flatten(packing.unflatten(flat), wanted)
            mark_flat(flat, packing)
        super()._apply(fn, recurse)
        for attribute, layout in layouts.items():  # PyTorch may have made new parameters
            mark_flat(Slot(self, attribute).parameter, layout.packing)
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.__getstate__(), _layouts(self)
        return _new_layer, (self._plain_class, self._flat_attributes), state

    def __setstate__(self, state: Any) -> None:
        """Copying a parameter drops its attributes, so the layouts are restored here."""
        attributes, layouts = state
        super().__setstate__(attributes)
        if isinstance(layouts, Layout):  # older pickles have one, for the weight
            layouts = {WEIGHT: layouts}
        for attribute, layout in (layouts or {}).items():
            setattr(Slot(self, attribute).parameter, _ATTRIBUTE, layout)


@functools.cache
def _flat_class(plain: type, attributes: tuple[str, ...]) -> type[nn.Module]:
    views = {name: property(lambda self, name=name: _as_weight(self, name)) for name in attributes}  # type: ignore[misc]
    members = {"_plain_class": plain, "_flat_attributes": attributes, **views}
    return type(plain.__name__, (_HasFlatParameters, plain), members)


def _new_layer(plain: type, attributes: tuple[str, ...] = (WEIGHT,)) -> nn.Module:
    """Pickles name this function."""
    return object.__new__(_flat_class(plain, attributes))


def adapt_class(module: nn.Module) -> None:
    """Give `module` the class that its flat parameters need, or its own if it has none."""
    plain: type = getattr(type(module), "_plain_class", type(module))
    attributes = tuple(_layouts(module))
    module.__class__ = _flat_class(plain, attributes) if attributes else plain
