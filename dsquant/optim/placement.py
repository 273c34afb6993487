"""How a parameter's state is stored on this rank: its precision, its blocks, its global position.

Everything follows from the whole parameter and never from the local shard, so that results and
checkpoints do not depend on the world size.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from dsquant.config import SMALLEST_QUANTIZED
from dsquant.errors import UnsupportedError
from dsquant.kernels import pinned
from dsquant.kernels.formats import BLOCK_SIZES, LARGEST_BLOCK, SMALLEST_BLOCK, Codec, Layout
from dsquant.kernels.rules import Moment
from dsquant.optim import flattened


class Placement(NamedTuple):
    codecs: tuple[Codec, ...]
    layout: Layout  # of the local shard
    whole: Layout
    origin: int  # global index of the shard's first element
    row_stride: int


class Home(NamedTuple):
    """Where a parameter's state lives."""

    device: torch.device
    pinned: bool = False

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if self.pinned:
            return pinned.zeros(shape, dtype)
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self.device and tensor.is_contiguous()


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def distribute_like(param: torch.Tensor, shard: torch.Tensor, shape: tuple[int, ...]) -> Any:
    """`shard` as this rank's part of a tensor of `shape` that is sharded as `param` is."""
    if not isinstance(param, DTensor):
        return shard
    # DTensor.from_local would move offloaded or paged state to the mesh's device.
    meta = TensorMeta(torch.Size(shape), torch.empty(shape, device="meta").stride(), shard.dtype)
    spec = DTensorSpec(param.device_mesh, param.placements, meta)
    return DTensor(shard, spec, requires_grad=False)


def place(
    param: torch.Tensor,
    moments: tuple[Moment, ...],
    bits: int,
    partitions: int = 1,
    smallest: int = SMALLEST_QUANTIZED,
) -> Placement:
    """`partitions` is the number of ranks over which an engine has cut a flat parameter."""
    flat = flattened.is_flattened(param)
    if (flattened.whole_size(param) if flat else param.numel() * partitions) < smallest:
        bits = 32
    if isinstance(param, DTensor):
        return _place_shard(param._spec, moments, bits)
    return _place_whole(param.shape, moments, bits)


@functools.lru_cache(maxsize=4096)
def _place_whole(shape: torch.Size, moments: tuple[Moment, ...], bits: int) -> Placement:
    layout = Layout.of(tuple(shape), BLOCK_SIZES.get(bits, LARGEST_BLOCK))
    return Placement(tuple(m.codec(bits) for m in moments), layout, layout, 0, layout.cols)


@functools.lru_cache(maxsize=4096)
def _place_shard(spec: Any, moments: tuple[Moment, ...], bits: int) -> Placement:
    shape = tuple(spec.shape)
    if any(placement.is_partial() for placement in spec.placements):
        raise UnsupportedError(f"a parameter of shape {shape} is placed as {spec.placements}")
    # The shards of a vector would cut blocks.
    bits = bits if len(shape) > 1 else 32
    codecs, _, whole, _, _ = _place_whole(spec.shape, moments, bits)

    pieces = [1] * len(shape)
    for placement, ranks in zip(spec.placements, spec.mesh.shape, strict=True):
        if not placement.is_replicate():
            pieces[placement.dim] *= ranks
    cut = max((dim for dim, count in enumerate(pieces) if count > 1), default=-1)
    if cut >= len(whole.row_shape):
        block = whole.block_size
        if codecs[0].quantized:
            width = shape[cut] // pieces[cut] * math.prod(shape[cut + 1 :])
            block = math.gcd(block, width)
            if block < SMALLEST_BLOCK or shape[cut] % pieces[cut]:
                raise UnsupportedError(
                    f"a parameter of shape {shape} is cut into {pieces[cut]} along dimension "
                    f"{cut}, and quantized state needs equal parts of a multiple of "
                    f"{SMALLEST_BLOCK} elements there. Give this parameter a group with bits=32."
                )
        whole = Layout(shape, block, len(shape) - cut)

    local_shape, offset = compute_local_shape_and_global_offset(shape, spec.mesh, spec.placements)
    layout = Layout(tuple(local_shape), whole.block_size, whole.row_dims)
    origin = sum(index * math.prod(shape[dim + 1 :]) for dim, index in enumerate(offset))
    # An index of dimension 0 keeps its noise wherever that dimension is cut.
    row_stride = math.prod(shape[1:]) // max(math.prod(layout.row_shape[1:]), 1)
    return Placement(codecs, layout, whole, origin, row_stride)
