"""How the blocks of quantized state fall on the shards of a DTensor parameter.

No block may span two shards, so that resharding moves bytes and changes none.
"""

import itertools
import math
from typing import Any

import torch

from dsquant.errors import UnsupportedError
from dsquant.formats.state import SMALLEST_BLOCK, Layout
from dsquant.kernels.jobs import Run

Runs = tuple[Run, ...]


def locate(spec: Any, whole: Layout, quantized: bool) -> tuple[Layout, Layout, int, Runs]:
    """This rank's layout, the whole one, and the shard's global origin and runs of rows.

    Args:
        spec: The parameter's `DTensorSpec`.
        whole: Its layout if it were not sharded. Blocks shrink where shards cut the rows.
        quantized: Whether the state has blocks at all.
    """
    shape = whole.shape
    if any(placement.is_partial() for placement in spec.placements):
        raise UnsupportedError(f"a parameter of shape {shape} is placed as {spec.placements}")
    pieces = [1] * len(shape)
    for placement, ranks in zip(spec.placements, spec.mesh.shape, strict=True):
        if not placement.is_replicate():
            pieces[placement.dim] *= ranks
    cut = max((dim for dim, count in enumerate(pieces) if count > 1), default=-1)
    if cut >= len(whole.row_shape):
        block = whole.block_size
        if quantized:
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
        return layout, whole, 0, ()
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    origin = sum(int(own[0]) * stride for own, stride in zip(indices, strides, strict=True))
    runs = _runs(indices[: len(whole.row_shape)], whole, origin % whole.cols)
    return layout, whole, origin, runs if len(runs) > 1 else ()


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


def _runs(indices: list[torch.Tensor], whole: Layout, column: int) -> Runs:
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
