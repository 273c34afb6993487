"""The operators that work on a `QuantizedWeight`'s parts. All others read through floats."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from dsquant.errors import UnsupportedError
from dsquant.formats.packing import Packing, Parts
from dsquant.tensors.weight import QuantizedWeight, Window

aten = torch.ops.aten
implements = QuantizedWeight.implements


class _Wanted(threading.local):
    packed = False  # whether `new_zeros` and the like give a packed tensor; see fsdp/weight_buffers


wanted = _Wanted()


@implements(aten.dequantize.self)
def dequantize(op: OpOverload, weight: QuantizedWeight) -> torch.Tensor:
    """`torch.dequantize`."""
    return weight.dequantize()


@implements(
    *(aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default),
    *(aten.mv.default, aten.addmv.default),
)
def multiply(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Matrix products use decoded values, so refuse a weight that should round their inputs."""
    for weight in args:
        if isinstance(weight, QuantizedWeight) and getattr(weight.packing, "activations", False):
            raise UnsupportedError(
                f"{weight!r} has activations=True, and {op} would not round its inputs. That needs "
                "torch.nn.functional.linear on the whole weight; exclude the layer."
            )
    return NotImplemented


@implements(aten.copy_.default)
def copy(
    op: OpOverload, target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False
) -> torch.Tensor:
    """Loading in place, and FSDP2's sharding."""
    if not isinstance(target, QuantizedWeight):
        return target.copy_(source.dequantize(), non_blocking)
    target._write(source, non_blocking)
    return target


@implements(aten.lerp_.Scalar, aten.lerp_.Tensor)
def lerp(op: OpOverload, weight: torch.Tensor, end: torch.Tensor, share: Any) -> Any:
    """`AveragedModel` averages a frozen weight with its own copy, which changes nothing."""
    if not (isinstance(weight, QuantizedWeight) and isinstance(end, QuantizedWeight)):
        return NotImplemented
    alike = (weight.packing, weight.window) == (end.packing, end.window)
    is_copy = alike and all(map(torch.equal, weight.parts.values(), end.parts.values()))
    return weight if is_copy else NotImplemented


@implements(aten._foreach_lerp_.Scalar)
def lerp_each(op: OpOverload, starts: list[Any], ends: list[Any], share: float) -> None:
    """One at a time, or all the weights would be decoded together."""
    for start, end in zip(starts, ends, strict=True):
        start.lerp_(end, share)


@implements(aten.clone.default)
def clone(op: OpOverload, weight: QuantizedWeight, **options: Any) -> Any:
    """Copies of a state dict, which stay packed."""
    if not weight.is_whole:
        return NotImplemented
    copied = weight._map(lambda part: part.clone(memory_format=torch.contiguous_format))
    copied.padded_rows = None
    return copied


@implements(aten._to_copy.default)
def to_copy(op: OpOverload, weight: QuantizedWeight, **options: Any) -> Any:
    """Moving, casting and autocast. A cast to other floats changes no stored byte."""
    dtype = options.pop("dtype", None) or weight.dtype
    reordered = options.get("memory_format") == torch.contiguous_format and not weight.is_whole
    if reordered or not dtype.is_floating_point:
        return NotImplemented
    options["memory_format"] = torch.contiguous_format
    moved = weight._map(lambda part: op(part, **options), dtype)
    moved.was_frozen = isinstance(weight, torch.nn.Parameter) and not weight.requires_grad
    return moved


@implements(aten._pin_memory.default)
def pin_memory(op: OpOverload, weight: QuantizedWeight, *device: Any) -> QuantizedWeight:
    """FSDP2's CPU offload."""
    return weight._map(lambda part: op(part, *device))


@implements(aten.is_pinned.default)
def is_pinned(op: OpOverload, weight: QuantizedWeight, *device: Any) -> bool:
    """FSDP2's CPU offload and distributed checkpoints ask this."""
    return all(op(part, *device) for part in weight.parts.values() if part.numel())


@implements(aten.record_stream.default)
def record_stream(op: OpOverload, weight: QuantizedWeight, stream: Any) -> None:
    """Offloading on a side stream, which must keep the parts' memory from being reused."""
    for part in weight.parts.values():
        op(part, stream)


def _zeros(weight: QuantizedWeight, packing: Packing, options: dict[str, Any]) -> QuantizedWeight:
    parts = packing.zeros(options.get("device") or weight.device, bool(options.get("pin_memory")))
    return QuantizedWeight(packing, parts, weight.dtype)


@implements(aten.zeros_like.default, aten.empty_like.default)
def zeros_like(op: OpOverload, weight: QuantizedWeight, **options: Any) -> Any:
    """Packed for `to_empty`, checkpoints and offloading, and plain for all else.

    Always zeros: uninitialized scales could decode to NaN.
    """
    if not weight.is_whole or options.get("dtype") not in (None, weight.dtype):
        return NotImplemented
    device = options.get("device") or weight.device
    moves = options.get("pin_memory") or device.type != weight.device.type
    if (moves and op is aten.empty_like.default) or wanted.packed:
        return _zeros(weight, weight.packing, options)
    options.pop("memory_format", None)
    return aten.zeros.default(weight.shape, **options | {"dtype": weight.dtype, "device": device})


@implements(aten.new_zeros.default, aten.new_empty.default)
def new_zeros(op: OpOverload, weight: QuantizedWeight, size: Sequence[int], **options: Any) -> Any:
    """FSDP2's buffers: for a chunk of this weight, or to pad this shard. Any other is plain."""
    packing, dtype = weight.packing, options.get("dtype") or weight.dtype
    same_rows, is_chunk = tuple(size[1:]) == packing.shape[1:], tuple(size) == weight.chunk_shape
    pads = same_rows and bool(size) and size[0] >= packing.shape[0]
    fits = (is_chunk or pads) and dtype == weight.dtype and weight.is_whole
    if not (fits and wanted.packed):
        options.update(dtype=dtype, device=options.get("device") or weight.device)
        return aten.zeros.default(size, **options)
    if not same_rows:
        raise UnsupportedError(f"FSDP2 can shard {weight!r} along dimension 0 only")
    if size[0] % packing.unit(0):
        raise UnsupportedError(
            f"a shard of {size[0]} rows would cut the groups of {packing}. Choose a group_size "
            f"that divides {size[0]}, or group_dim=1."
        )
    zeros = _zeros(weight, packing.resized(0, size[0]), options)
    zeros.padded_rows = size[0]
    return zeros


def _alias(
    weight: QuantizedWeight, packing: Packing, parts: Parts, window: Window | None
) -> QuantizedWeight:
    # Autograd gives a view its base's version counter, which an inference tensor cannot take.
    with torch.inference_mode(weight.is_inference()):
        return QuantizedWeight(packing, parts, weight.dtype, window)


@implements(aten.detach.default, aten.alias.default)
def alias(op: OpOverload, weight: QuantizedWeight) -> QuantizedWeight:
    """`.data`, `nn.Parameter` and DTensor's wrapping."""
    same = _alias(weight, weight.packing, weight.parts, weight.window)
    same.padded_rows, same.was_frozen = weight.padded_rows, weight.was_frozen
    same.dsquant_label = weight.dsquant_label
    return same


def _window(weight: QuantizedWeight, shown: torch.Tensor) -> QuantizedWeight:
    """The view with the geometry of `shown`, which keeps only the rows that it needs."""
    packing, offset = weight.packing, int(shown.storage_offset())
    unit = packing.unit(0)
    run = max(1, unit * math.prod(packing.shape[1:]))
    first = runs = 0
    if shown.numel():
        reach = sum((n - 1) * step for n, step in zip(shown.shape, shown.stride(), strict=True))
        first = offset // run
        runs = (offset + reach) // run + 1 - first
    window = shown.shape, shown.stride(), offset - first * run if runs else 0
    view = _alias(weight, *packing.narrow(weight.parts, 0, first * unit, runs * unit), window)
    view.padded_rows = None if offset else weight.padded_rows
    return view


@implements(
    *(aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default),
    *(aten.t.default, aten.transpose.int, aten.permute.default, aten.expand.default),
    *(aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
    *(aten.select.int, aten.unbind.int, aten.as_strided.default),
)
def view(op: OpOverload, weight: QuantizedWeight, *args: Any, **kwargs: Any) -> Any:
    """FSDP2's flat and unpadded views, and modules that use a child's weight themselves."""
    meta = torch.empty(weight.packing.shape, device="meta").as_strided(*weight.window)
    shown = op(meta, *args, **kwargs)
    if isinstance(shown, torch.Tensor):
        return _window(weight, shown)
    return [_window(weight, piece) for piece in shown]


@implements(aten.view.dtype)
def view_bytes(op: OpOverload, weight: QuantizedWeight, dtype: torch.dtype) -> Any:
    """safetensors and DeepSpeed reinterpret a tensor's bytes, which a wrapper does not have."""
    raise UnsupportedError(
        f"a quantized weight has no floats to view as {dtype}; to_flat() gives its bytes, and "
        "dsquant.save_model writes safetensors"
    )


@implements(aten.slice.Tensor)
def slice_(
    op: OpOverload,
    weight: QuantizedWeight,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Any:
    """Slicing, as distributed checkpoints do. A cut between groups gives a whole weight."""
    dim = range(weight.dim())[dim]
    if dim and step == 1 and weight.is_whole:
        span, unit = range(weight.shape[dim])[start:end], weight.packing.unit(dim)
        if span and not span.start % unit and not len(span) % unit:
            narrowed = weight.packing.narrow(weight.parts, dim, span.start, len(span))
            return _alias(weight, *narrowed, None)
    return view(op, weight, dim, start, end, step)


@implements(aten.split.Tensor, aten.split_with_sizes.default)
def split(op: OpOverload, weight: QuantizedWeight, sizes: Any, dim: int = 0) -> list[torch.Tensor]:
    """`chunk`, with which FSDP2 and DTensor shard."""
    pieces, start = [], 0
    for meta in op(torch.empty(weight.shape, device="meta"), sizes, dim):
        pieces.append(slice_(aten.slice.Tensor, weight, dim, start, start + meta.size(dim)))
        start += meta.size(dim)
    weight.chunk_shape = tuple(pieces[0].shape) if pieces else None
    return pieces


@implements(aten.cat.default)
def cat(op: OpOverload, pieces: Sequence[torch.Tensor], dim: int = 0) -> Any:
    """All-gathers, and fusing layers."""
    weights = [piece for piece in pieces if isinstance(piece, QuantizedWeight) and piece.is_whole]
    if len(weights) != len(pieces) or len({(w.dim(), w.dtype) for w in weights}) > 1:
        return NotImplemented
    first, dim = weights[0], range(weights[0].dim())[dim]
    if any(weight.packing.resized(dim, first.size(dim)) != first.packing for weight in weights):
        return NotImplemented
    packing = first.packing.resized(dim, sum(weight.size(dim) for weight in weights))
    if packing.unit(dim) != first.packing.unit(dim):  # a part that spans the whole dimension
        return NotImplemented
    parts = {name: torch.cat([w.parts[name] for w in weights], dim) for name in packing.parts}
    for name in (name for name, part in packing.parts.items() if part.is_shared):
        if not (first.is_meta or (parts[name] == first.parts[name]).all()):
            return NotImplemented
        parts[name] = first.parts[name].clone()
    return QuantizedWeight(packing, parts, first.dtype)


@implements(aten.constant_pad_nd.default)
def pad(op: OpOverload, weight: QuantizedWeight, widths: Sequence[int], value: float = 0) -> Any:
    """`full_tensor()` pads short shards with rows of zeros."""
    *others, rows = [*widths, *[0] * (2 * weight.dim() - len(widths))]
    if value or any(others) or rows < 0 or rows % weight.packing.unit(0) or not weight.is_whole:
        return NotImplemented
    packing = weight.packing.resized(0, len(weight) + rows)
    return QuantizedWeight(packing, weight._padded(packing), weight.dtype)
