"""Collectives that move a `QuantizedState`'s codes and scales rather than floats.

Each waits for its inner collectives, so no asynchronous wrapper can end up inside a state.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed._functional_collectives
from torch._ops import OpOverload

from dsquant.formats.state import Encoded, Layout
from dsquant.tensors.state import QuantizedState

c10d = torch.ops.c10d
functional = torch.ops._c10d_functional
implements = QuantizedState.implements


def _gathered(
    state: QuantizedState, ranks: int, gather: Callable[[torch.Tensor], torch.Tensor]
) -> QuantizedState:
    """Every rank's state, joined along dimension 0."""
    codec, layout, codes, scales = state.require_whole("all-gather")
    shape = (ranks * state.shape[0], *state.shape[1:])
    joined = layout.resized(0, shape[0])
    if not joined.can_cut(0, state.shape[0]):
        # Flat shards that end inside a block stay separate rows, shown as one.
        joined = Layout((ranks, layout.cols), layout.block_size)
    codes = gather(codes.contiguous()).view(joined.codes_shape(codec))
    scales = gather(scales.contiguous()).view(joined.scales_shape(codec))
    return QuantizedState(Encoded(codec, joined, codes, scales), 0, shape, state.dtype)


@implements(functional.all_gather_into_tensor.default)
def all_gather(op: OpOverload, state: QuantizedState, ranks: int, group: Any) -> QuantizedState:
    """`full_tensor()`, and the functional collectives."""
    return _gathered(state, ranks, lambda part: functional.wait_tensor(op(part, ranks, group)))


@implements(functional.wait_tensor.default)
def already_waited(op: OpOverload, state: QuantizedState) -> QuantizedState:
    return state._map(torch.detach)


if hasattr(functional, "_wrap_tensor_autograd"):  # not in older PyTorch
    implements(functional._wrap_tensor_autograd.default)(already_waited)


@implements(c10d._allgather_base_.default)
def all_gather_into(op: OpOverload, out: torch.Tensor, state: torch.Tensor, *rest: Any) -> Any:
    """`torch.distributed.all_gather_into_tensor`."""
    if not isinstance(state, QuantizedState):
        return NotImplemented
    ranks, works = torch.distributed.ProcessGroup.unbox(rest[0]).size(), []

    def gather(part: torch.Tensor) -> torch.Tensor:
        buffer: torch.Tensor = part.new_empty(ranks * part.numel())
        works.append(_finish(op(buffer, part.view(-1), *rest)[1]))
        return buffer

    return out.copy_(_gathered(state, ranks, gather).view(out.shape)), works[-1]


@implements(c10d.allgather_.default)
def all_gather_list(
    op: OpOverload, outs: Sequence[Sequence[torch.Tensor]], ins: Sequence[torch.Tensor], *rest: Any
) -> Any:
    """`torch.distributed.all_gather`."""
    (targets,), (state,) = outs, ins
    if not isinstance(state, QuantizedState):
        return NotImplemented
    received = [state._map(lambda part: part.new_empty(part.shape)) for _ in targets]
    state.require_whole("all-gather")
    for name in ("codes", "scales"):
        buffers = [getattr(shard, name) for shard in received]
        work = _finish(op([buffers], [getattr(state, name).contiguous()], *rest)[1])
    for target, shard in zip(targets, received, strict=True):
        target.copy_(shard)
    return outs, work


@implements(c10d.broadcast_.default)
def broadcast(op: OpOverload, states: Sequence[QuantizedState], *rest: Any) -> Any:
    """`torch.distributed.broadcast`."""
    (state,) = states
    _, _, *parts = state.require_whole("broadcast")
    for part in parts:
        buffer = part.contiguous()
        work = _finish(op([buffer], *rest)[1])
        part.copy_(buffer)
    return states, work


def _finish(work: Any) -> Any:
    if work is not None:  # NCCL returns none from a call that is not asynchronous
        work.wait()
    return work
