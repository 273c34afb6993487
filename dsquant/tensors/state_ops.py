"""The operators that work on a `QuantizedState`'s codes. All others go through floats."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from dsquant.formats.state import Encoded, Layout
from dsquant.tensors.state import QuantizedState

aten = torch.ops.aten
implements = QuantizedState.implements


@implements(aten.dequantize.self)
def dequantize(op: OpOverload, state: QuantizedState) -> torch.Tensor:
    return state.dequantize()


@implements(aten.copy_.default)
def copy(
    op: OpOverload, target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False
) -> Any:
    """DeepSpeed's safe_get and safe_set functions; loading in place."""
    if not isinstance(target, QuantizedState):
        return target.copy_(source.dequantize(), non_blocking)
    target._write(source, non_blocking)
    return target


@implements(aten.detach.default, aten.alias.default)
def alias(op: OpOverload, state: QuantizedState) -> QuantizedState:
    """`.data`, and DTensor's wrapping."""
    return state._map(op)


@implements(aten.clone.default)
def clone(op: OpOverload, state: QuantizedState, **options: Any) -> QuantizedState:
    return state._map(lambda part: part.clone(memory_format=torch.contiguous_format))


@implements(aten._to_copy.default, aten.zeros_like.default, aten.empty_like.default)
def copy_or_zeros(op: OpOverload, state: QuantizedState, **options: Any) -> Any:
    """Offloading, and its staging buffers. A float dtype only relabels, so state never inflates."""
    dtype = options.pop("dtype", None) or state.dtype
    if not dtype.is_floating_point:
        return NotImplemented
    if op is aten.empty_like.default:  # uninitialized scales could decode to NaN
        op = aten.zeros_like.default
    options["memory_format"] = torch.contiguous_format
    return state._map(lambda part: op(part, **options), dtype)


@implements(aten._pin_memory.default)
def pin_memory(op: OpOverload, state: QuantizedState, *device: Any) -> QuantizedState:
    return state._map(lambda part: op(part, *device))


@implements(aten.is_pinned.default)
def is_pinned(op: OpOverload, state: QuantizedState, *device: Any) -> bool:
    return bool(op(state.codes, *device) and op(state.scales, *device))


@implements(aten.view.default, aten._unsafe_view.default)
def view(op: OpOverload, state: QuantizedState, shape: Sequence[int]) -> QuantizedState:
    """`DTensor.from_local`, reshape and flatten."""
    return state._window(0, torch.empty(state.shape, device="meta").view(shape).shape)


@implements(aten.slice.Tensor)
def slice_(
    op: OpOverload,
    state: QuantizedState,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Any:
    """ZeRO narrows its flat state at every parameter's boundary, and keeps the views."""
    dim = range(state.dim())[dim]
    span = range(state.shape[dim])[start:end]
    shape = (*state.shape[:dim], len(span), *state.shape[dim + 1 :])
    if step != 1:
        return NotImplemented
    if len(span) == state.shape[dim] or math.prod(state.shape[:dim]) == 1:
        return state._window(span.start * math.prod(shape[dim + 1 :]), shape)
    layout = state.block_layout
    if state.is_whole and layout.can_cut(dim, span.start) and layout.can_cut(dim, span.stop):
        return QuantizedState(state.encoded.narrow(dim, span.start, len(span)), dtype=state.dtype)
    return NotImplemented


@implements(aten.select.int)
def select(op: OpOverload, state: QuantizedState, dim: int, index: int) -> Any:
    """Indexing, as in `state[3] = 0`."""
    if range(state.dim())[dim] != 0:
        return NotImplemented
    shape = state.shape[1:]
    return state._window(range(state.shape[0])[index] * math.prod(shape), shape)


@implements(aten.split.Tensor)
def split(op: OpOverload, state: QuantizedState, size: int, dim: int = 0) -> list[torch.Tensor]:
    """`chunk`, with which DTensor shards and gathers."""
    starts = range(0, state.shape[dim], size) if state.shape[dim] else [0]
    return [aten.slice.Tensor(state, dim, start, start + size) for start in starts]


@implements(aten.cat.default)
def cat(op: OpOverload, parts: Sequence[torch.Tensor], dim: int = 0) -> Any:
    """`full_tensor()` along any dimension but the first."""
    states = [part for part in parts if isinstance(part, QuantizedState) and part.is_whole]
    if len(states) != len(parts) or not states[0].dim():
        return NotImplemented
    first, dim = states[0], range(states[0].dim())[dim]
    layout = first.block_layout.resized(dim, sum(state.size(dim) for state in states))
    end = 0
    for state in states:
        end += state.size(dim)
        alike = (state.codec, state.dtype) == (first.codec, first.dtype)
        fits = state.block_layout == layout.resized(dim, state.size(dim))
        if not (alike and fits and layout.can_cut(dim, end)):
            return NotImplemented
    codes = torch.cat([state.codes for state in states], dim)
    scales = torch.cat([state.scales for state in states], dim)
    return QuantizedState(Encoded(first.codec, layout, codes, scales), dtype=first.dtype)


@implements(aten.constant_pad_nd.default)
def pad(op: OpOverload, state: QuantizedState, widths: Sequence[int], value: float = 0) -> Any:
    """`full_tensor()` pads short shards with rows of zeros."""
    layout = state.block_layout
    in_rows, before_rows = widths[: 2 * layout.row_dims], widths[2 * layout.row_dims :]
    if value or any(in_rows) or not state.is_whole:
        return NotImplemented
    codes = op(state.codes, [0] * 2 + [*before_rows])
    scales = op(state.scales, [0] * 4 + [*before_rows])
    shape = (*codes.shape[:-1], *layout.shape[len(layout.row_shape) :])
    padded = Layout(shape, layout.block_size, layout.row_dims)
    return QuantizedState(Encoded(state.codec, padded, codes, scales), dtype=state.dtype)
