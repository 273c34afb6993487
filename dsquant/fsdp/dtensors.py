"""Getting at a DTensor's local shard, and back. Every function also takes a plain tensor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from dsquant.errors import CheckpointError


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard. Unlike `to_local()`, this bypasses autograd."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    """The whole tensor. For a DTensor this is a collective."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def cut_dimensions(tensor: torch.Tensor) -> list[int]:
    """The dimensions along which `tensor` is sharded."""
    placements: Any = tensor.placements if isinstance(tensor, DTensor) else ()
    return [placement.dim for placement in placements if not placement.is_replicate()]


def local_shape(shape: Sequence[int], like: torch.Tensor | None) -> tuple[int, ...]:
    """This rank's part of `shape`, if it were sharded as `like` is."""
    if not isinstance(like, DTensor):
        return tuple(shape)
    return compute_local_shape_and_global_offset(tuple(shape), like.device_mesh, like.placements)[0]


def local_gradient(param: torch.Tensor) -> torch.Tensor:
    """The part of `param.grad` that belongs to this rank's shard of `param`."""
    grad: Any = param.grad
    if isinstance(grad, DTensor) and isinstance(param, DTensor):
        if grad.placements != param.placements:  # a partial sum, under sequence parallelism
            grad = grad.redistribute(placements=param.placements)
        grad = grad._local_tensor
        grad = grad.wait() if hasattr(grad, "wait") else grad
    return grad  # type: ignore[no-any-return]


def distribute_like(param: torch.Tensor, shard: torch.Tensor, shape: Sequence[int]) -> Any:
    """`shard` as this rank's part of a tensor of `shape` that is sharded as `param` is."""
    if not isinstance(param, DTensor):
        return shard
    # DTensor.from_local would move offloaded or paged state to the mesh's device.
    meta = TensorMeta(torch.Size(shape), torch.empty(shape, device="meta").stride(), shard.dtype)
    spec = DTensorSpec(param.device_mesh, param.placements, meta)
    return DTensor(shard, spec, requires_grad=False)


def shard_like(tensor: torch.Tensor, param: torch.Tensor, name: str) -> torch.Tensor:
    """This rank's part of a saved tensor, which is whole or sharded just as `param` is."""
    if not isinstance(tensor, DTensor):
        if isinstance(param, DTensor):  # a full state dict, which every rank holds
            tensor = distribute_tensor(
                tensor, param.device_mesh, param.placements, src_data_rank=None
            )
        return local(tensor)
    saved = (tensor.device_mesh.shape, tensor.placements)
    here = (param.device_mesh.shape, param.placements) if isinstance(param, DTensor) else "whole"
    if saved != here or tensor.device_mesh.get_coordinate() != param.device_mesh.get_coordinate():  # type: ignore[attr-defined]
        raise CheckpointError(
            f"{name} is another shard: it was saved as {saved}, and the parameter is {here}. "
            "torch.distributed.checkpoint can reshard it."
        )
    return local(tensor)
