"""Collectives that move a `QuantizedWeight`'s bytes. Each waits for the collective inside it."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from dsquant.tensors import patching
from dsquant.tensors.collectives import _finish, c10d, functional
from dsquant.tensors.weight import QuantizedWeight
from dsquant.tensors.weight_ops import alias

implements = QuantizedWeight.implements


def _like(weight: QuantizedWeight, data: torch.Tensor) -> QuantizedWeight:
    return QuantizedWeight(weight.packing, weight.packing.unflatten(data), weight.dtype)


def _joined(weight: QuantizedWeight, gathered: torch.Tensor, ranks: int) -> torch.Tensor:
    return torch.cat([_like(weight, data) for data in gathered.view(ranks, -1)])


@implements(functional.all_gather_into_tensor.default)
def all_gather(op: OpOverload, weight: QuantizedWeight, ranks: int, group: Any) -> torch.Tensor:
    """`full_tensor()`, and the functional collectives."""
    gathered = functional.wait_tensor(op(weight.to_flat(torch.uint8), ranks, group))
    return _joined(weight, gathered, ranks)


# Our collectives have finished when they return, so there is nothing to wait for.
implements(functional.wait_tensor.default)(alias)
if hasattr(functional, "_wrap_tensor_autograd"):  # not in older PyTorch
    implements(functional._wrap_tensor_autograd.default)(alias)


@implements(c10d._allgather_base_.default)
def all_gather_into(op: OpOverload, out: torch.Tensor, weight: torch.Tensor, *rest: Any) -> Any:
    """`torch.distributed.all_gather_into_tensor`."""
    if not isinstance(weight, QuantizedWeight):
        return NotImplemented
    ranks = torch.distributed.ProcessGroup.unbox(rest[0]).size()
    data = weight.to_flat(torch.uint8)
    gathered = data.new_empty(ranks * len(data))
    work = _finish(op(gathered, data, *rest)[1])
    return out.copy_(_joined(weight, gathered, ranks).view(out.shape)), work


@implements(c10d.allgather_.default)
def all_gather_list(
    op: OpOverload, outs: Sequence[Sequence[torch.Tensor]], ins: Sequence[torch.Tensor], *rest: Any
) -> Any:
    """`torch.distributed.all_gather`."""
    (targets,), (weight,) = outs, ins
    if not isinstance(weight, QuantizedWeight):
        return NotImplemented
    data = weight.to_flat(torch.uint8)
    received = [torch.empty_like(data) for _ in targets]
    work = _finish(op([received], [data], *rest)[1])
    for target, shard in zip(targets, received, strict=True):
        target.copy_(_like(weight, shard))
    return outs, work


@implements(c10d.broadcast_.default)
def broadcast(op: OpOverload, weights: Sequence[QuantizedWeight], *rest: Any) -> Any:
    """`torch.distributed.broadcast`. It sends floats, as FSDP2's loaders receive into those."""
    (weight,) = weights
    if weight.is_whole:  # DDP sends flat views, of values that every rank holds already
        warnings.warn(
            "broadcasting a QuantizedWeight sends decoded floats, and a rank that does not hold "
            "those values already rounds them a second time. To be exact, load the weight on every "
            "rank or through a distributed checkpoint, or broadcast its to_flat().",
            RuntimeWarning,
            stacklevel=1,
        )
    values = weight.dequantize().contiguous()
    work = _finish(op([values], *rest)[1])
    weight.copy_(values)
    return weights, work


@implements(c10d.scatter_.default)
def scatter(
    op: OpOverload, outs: Sequence[torch.Tensor], ins: Sequence[Sequence[Any]], *rest: Any
) -> Any:
    """`distribute_tensor`."""
    (weight,) = outs
    if not isinstance(weight, QuantizedWeight):
        return NotImplemented
    data = weight.to_flat(torch.uint8)
    sent = [
        [weight.clone().copy_(shard).to_flat(torch.uint8) for shard in shards]  # type: ignore[attr-defined]
        for shards in ins
    ]
    work = _finish(op([data], sent, *rest)[1])
    weight.copy_(_like(weight, data))
    return outs, work


def _scatter_floats(original: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    """Wraps `torch.distributed.scatter`, to decode shards that go into a plain buffer.

    Dispatch cannot do it, because it does not look for subclasses inside a list of lists.
    """
    if not isinstance(args[0] if args else kwargs.get("tensor"), QuantizedWeight):
        args, kwargs = tree_map_only(QuantizedWeight, QuantizedWeight.dequantize, (args, kwargs))
    return original(*args, **kwargs)


patching.wrap(torch.distributed, "scatter", _scatter_floats, "it could not send quantized weights")
