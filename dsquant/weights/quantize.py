"""`quantize_weights`, and the way back."""

import contextlib
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from dsquant.errors import ConfigError, DSQuantError, UnsupportedError, WidthError
from dsquant.formats.packing import Packing, packing_for
from dsquant.formats.stack import StackPacking
from dsquant.kernels import weights as weight_kernels
from dsquant.tensors import QuantizedWeight
from dsquant.tensors.weight_stacks import stack
from dsquant.utils.log import announce
from dsquant.utils.shapes import whole_shape
from dsquant.weights.calibration import input_importance
from dsquant.weights.experts import expert_name, require_understood
from dsquant.weights.layers import holders_of, mark_model, packed_slots, packing_of, replace_weight
from dsquant.weights.ranges import ObserverLike, RangeChooser
from dsquant.weights.selection import Patterns, announce_out_of_reach, distinct, select_weights
from dsquant.weights.slots import Slot, is_sharded

Model = TypeVar("Model", bound=nn.Module)


def quantize_weights(
    model: Model,
    format: str = "int4",
    group_size: int | None = None,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    experts: bool | None = None,
    observer: ObserverLike | None = None,
    calibration: Iterable[Any] | None = None,
    **options: Any,
) -> Model:
    """Quantize and freeze Linear, Conv1D and Embedding weights and stacked experts, in place.

    If anything fails, the model is left as it was.

    Args:
        model: any module that is not sharded yet. It is returned.
        format: the name of a weight format, such as "int4", "int8", "nvfp4" or "mxfp4".
        group_size: how many values share a scale; by default the format's own number, or
            less in a layer whose width needs that.
        include: globs over whole components of the layers' names. By default every layer is
            taken but embeddings and the output head; "*" takes those too.
        exclude: globs of the layers to leave alone.
        experts: False leaves a mixture's stacked experts as they are. By default they are taken,
            and a log line says so if they were trainable; True takes them without that line.
        observer: one of `dsquant.observers`, or its class, to choose each group's range.
        calibration: batches to run the model on, so that the ranges favour the inputs that matter.
        options: the format's own: `group_dim` and `symmetric` for the integers, and `activations`
            for FP4.
    """
    slots, packings = plan_weights(
        model, (), format, group_size, include, exclude, experts, **options
    )
    choose = RangeChooser(packings.values(), observer, calibration is not None)
    if calibration is not None:
        choose.importance = input_importance(model, slots, calibration)
    packed = {
        name: quantize_chosen(name, slots[name].parameter, packing, choose)
        for name, packing in packings.items()
    }
    holders = holders_of(model)
    for name, new in packed.items():
        replace_weight(model, slots[name].parameter, new, holders)
    mark_model(model)
    announce_out_of_reach(model)
    return model


def plan_weights(
    model: nn.Module,
    packed: Container[str],
    format: str,
    group_size: int | None,
    include: Patterns,
    exclude: Patterns,
    /,
    experts: bool | None = None,
    **options: Any,
) -> tuple[dict[str, Slot], dict[str, Packing]]:
    """The chosen slots, and each distinct weight's packing under its first slot's name.

    The layers named in `packed` will arrive packed, and so get no packing.
    """
    if experts is not None and type(experts) is not bool:
        raise ConfigError(f"experts={experts!r}: should be true or false")
    slots = select_weights(model, include, exclude, experts=experts)
    if not slots:
        raise ConfigError(
            "found no layer to quantize. Embeddings and the output head, and what is tied to "
            "them, are taken only when `include` names them."
        )

    def packing(name: str, slot: Slot) -> Packing:
        _require_plain(name, slot)
        return slot_packing(name, slot, format, group_size, **options)

    plain = {name: slot for name, slot in distinct(slots).items() if name not in packed}
    by_default = (group_size, include) == (None, None)
    packings = fitting_packings(plain, packing, len(distinct(slots)) - 1 if by_default else 0)
    slots = {name: slot for name, slot in slots.items() if name in packings or name not in plain}
    if not packings:  # the settings are checked all the same
        packing_for(format, (0, 0), torch.float32, group_size=group_size, **options)
    trainable = (slots[name].is_stack and slots[name].parameter.requires_grad for name in packings)
    if experts is None and any(trainable):
        announce(
            "the experts are quantized too, which freezes them. To train them, pass experts=False."
        )
    return slots, packings


def fitting_packings(
    slots: Mapping[str, Slot], packing: Callable[[str, Slot], Packing], most_left_out: int
) -> dict[str, Packing]:
    """Without the layers that no group fits, if those are few enough."""
    packings, misfits = {}, []
    for name, slot in slots.items():
        try:
            packings[name] = packing(name, slot)
        except WidthError as error:
            misfits.append(error)
    if len(misfits) > most_left_out:
        raise misfits[0]
    if misfits:
        announce(f"{len(misfits)} layer(s) stay unquantized, such as {misfits[0]}")
    return packings


def dequantize_weights(model: Model) -> Model:
    """Replace every quantized weight by its decoded values, frozen, in place.

    Args:
        model: any module that is not sharded. It is returned.
    """
    slots = packed_slots(model)
    for name, slot in slots.items():
        _refuse_sharded(name, slot, "Load its state dict into a whole model.")
    holders = holders_of(model)
    for slot in distinct(slots).values():
        decode: Any = getattr(slot.module, "_dequantized_weight", getattr(*slot).dequantize)
        replace_weight(model, slot.parameter, decode(), holders)
    for module, _ in slots.values():
        if restore := getattr(module, "_on_dequantized", None):  # FPQuantLinear becomes a Linear
            restore()
    mark_model(model)
    return model


def slot_packing(
    name: str,
    slot: Slot,
    format: str = "int4",
    group_size: int | None = None,
    dtype: torch.dtype | None = None,
    /,
    **options: Any,
) -> Packing:
    """How to store the slot's weight, cast to `dtype`. It may be partitioned, or have no values."""
    layer, weight = slot.module, slot.parameter
    shape, dtype = whole_shape(weight), dtype or weight.dtype
    with naming(name):
        if options.get("activations") and isinstance(layer, NonDynamicallyQuantizableLinear):
            raise UnsupportedError(
                "nn.MultiheadAttention multiplies by this weight itself, so activations=True would "
                'be ignored. Pass exclude="out_proj".'
            )
        if hasattr(layer, "_dequantized_weight"):
            raise ConfigError("it is an FPQuantLinear. Exclude it, or pack it with to_fp_quant.")
        if slot.is_stack:
            require_understood(layer)
        return packing_along(slot.input_dim, format, shape, dtype, group_size=group_size, **options)


def packing_along(
    input_dim: int, format: str, shape: Sequence[int], dtype: torch.dtype, /, **options: Any
) -> Packing:
    """As `packing_for`, and a shape of three dimensions is a stack of experts."""
    if len(shape) != 3:
        return packing_for(format, shape, dtype, input_dim=input_dim, **options)
    matrix = packing_for(format, (shape[3 - input_dim], shape[input_dim]), dtype, **options)
    return StackPacking.create(matrix, shape[0], transposed=input_dim == 1)


def quantize_chosen(
    name: str, values: torch.Tensor, packing: Packing, choose: RangeChooser
) -> QuantizedWeight:
    if isinstance(packing, StackPacking):
        return quantize_experts(name, values.detach(), packing, choose)
    with naming(name):
        return QuantizedWeight(
            packing, weight_kernels.quantize(packing, values, choose(name, values, packing))
        )


def quantize_experts(
    name: str, matrices: Iterable[torch.Tensor], packing: StackPacking, choose: RangeChooser
) -> QuantizedWeight:
    """`matrices` are the slices of the parameter, which need not be in memory together."""

    def quantized(index: int, values: torch.Tensor) -> QuantizedWeight:
        values = (values.T if packing.transposed else values).to(packing.dtype).contiguous()
        return quantize_chosen(expert_name(name, index), values, packing.matrix, choose)

    each = itertools.starmap(quantized, enumerate(matrices))
    return stack(each, packing.shape[0], packing.transposed)


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Start the message of any error of ours with the layer's name."""
    try:
        yield
    except DSQuantError as error:
        raise type(error)(f"{name or 'the layer'}: {error}") from None


def _require_plain(name: str, slot: Slot) -> None:
    if packing := packing_of(*slot):
        raise ConfigError(f"{name or 'the layer'} is {packing.format} already. Exclude it.")
    _refuse_sharded(
        name,
        slot,
        'Quantize before sharding or, under ZeRO-3, use the "dsquant": {"weights": ...} block.',
    )
    if (kind := type(slot.parameter)) is not nn.Parameter:
        raise UnsupportedError(f"{name}: cannot quantize a {kind.__name__}. Exclude it.")


def _refuse_sharded(name: str, slot: Slot, cure: str) -> None:
    if is_sharded(slot.parameter):
        raise UnsupportedError(f"{name or 'the layer'} is sharded. {cure}")
