"""How a parameter's state is stored on this rank: its precision, its blocks, its global position.

Everything follows from the whole parameter and never from the local shard, so that results and
checkpoints do not depend on the world size.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from dsquant.config import SMALLEST_QUANTIZED
from dsquant.errors import UnsupportedError
from dsquant.formats.state import BLOCK_SIZES, LARGEST_BLOCK, SMALLEST_BLOCK, Codec, Layout
from dsquant.fsdp import flat_parameters
from dsquant.kernels import pinned
from dsquant.kernels.jobs import Run
from dsquant.kernels.rules import Moment


class Placement(NamedTuple):
    codecs: tuple[Codec, ...]
    layout: Layout  # of the local shard
    whole: Layout
    origin: int  # global index of the shard's first element
    row_stride: int
    runs: tuple[Run, ...] = ()  # where one origin and stride cannot describe all rows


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


def cut_dimensions(tensor: torch.Tensor) -> list[int]:
    placements: Any = tensor.placements if isinstance(tensor, DTensor) else ()
    return [placement.dim for placement in placements if not placement.is_replicate()]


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
    flat = flat_parameters.is_flattened(param)
    if (flat_parameters.whole_size(param) if flat else param.numel() * partitions) < smallest:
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
    codecs, _, whole, *_ = _place_whole(spec.shape, moments, bits)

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

    indices = [_own_indices(spec, dim) for dim in range(len(shape))]
    layout = Layout(tuple(map(len, indices)), whole.block_size, whole.row_dims)
    if not layout.blocks:
        return Placement(codecs, layout, whole, 0, whole.cols)
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    origin = sum(int(own[0]) * stride for own, stride in zip(indices, strides, strict=True))
    runs = _runs(indices[: len(whole.row_shape)], whole, origin % whole.cols)
    return Placement(codecs, layout, whole, origin, whole.cols, runs if len(runs) > 1 else ())


def _own_indices(spec: Any, dim: int) -> torch.Tensor:
    """The global indices that this rank has of `dim`. A strided shard's may have gaps."""
    coordinate = spec.mesh.get_coordinate()
    indices = torch.arange(spec.shape[dim] if coordinate is not None else 0, device="cpu")
    for placement, ranks, rank in zip(
        spec.placements, spec.mesh.shape, coordinate or (), strict=False
    ):
        if not placement.is_replicate() and placement.dim == dim:
            along = indices.view(*[1] * dim, len(indices))
            indices = placement._split_tensor(along, ranks, with_padding=False)[0][rank].flatten()
    return indices


def _runs(indices: list[torch.Tensor], whole: Layout, column: int) -> tuple[Run, ...]:
    """The shard's rows, in stretches that are consecutive in the whole parameter too."""
    rows = torch.zeros(1, dtype=torch.int64, device="cpu")
    for own, size in zip(indices, whole.row_shape, strict=True):
        rows = (rows[:, None] * size + own).flatten()
    jumps = ((rows.diff() != 1).nonzero().flatten() + 1).tolist()
    # Each also stays inside one index of the dimensions before the last cut, and so is one view.
    last = max((dim for dim, own in enumerate(indices) if len(own) < whole.shape[dim]), default=0)
    starts = sorted({*jumps, *range(0, len(rows), math.prod(map(len, indices[last:])))})
    origins = (rows[starts] * whole.cols + column).tolist()
    spans = itertools.pairwise([*starts, len(rows)])
    return tuple(Run(a, b - a, origin) for (a, b), origin in zip(spans, origins, strict=True))
