"""How a parameter's state is stored on this rank: its precision, its blocks, its global position.

Everything follows from the whole parameter and never from the local shard, so that results and
checkpoints do not depend on the world size.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from dsquant.config import SMALLEST_QUANTIZED
from dsquant.formats.state import BLOCK_SIZES, LARGEST_BLOCK, Codec, Layout
from dsquant.fsdp import flat_parameters, shard_layout
from dsquant.kernels.jobs import Run
from dsquant.kernels.rules import Moment


class Placement(NamedTuple):
    codecs: tuple[Codec, ...]
    layout: Layout  # of the local shard
    whole: Layout
    origin: int = 0  # global index of the shard's first element
    runs: tuple[Run, ...] = ()  # only if the shard's rows are not consecutive in the whole


def place(
    param: torch.Tensor,
    moments: tuple[Moment, ...],
    bits: int,
    partitions: int = 1,
    smallest: int = SMALLEST_QUANTIZED,
) -> Placement:
    """Choose the precision and the blocks of a parameter's moments.

    Args:
        param: Only its shape and sharding count, so it may be on the meta device.
        moments: What the optimizer keeps for it.
        bits: What its group asks for.
        partitions: The number of ranks over which ZeRO has cut it, if it is a flat partition.
        smallest: A parameter of fewer elements, on all ranks together, keeps float32 state.
    """
    flat = flat_parameters.is_flattened(param)
    if (flat_parameters.whole_size(param) if flat else param.numel() * partitions) < smallest:
        bits = 32
    if isinstance(param, DTensor):
        return _place_shard(param._spec, moments, bits)
    return _place_whole(param.shape, moments, bits)


@functools.lru_cache(maxsize=4096)
def _place_whole(shape: torch.Size, moments: tuple[Moment, ...], bits: int) -> Placement:
    codecs = tuple(moment.codec(bits) for moment in moments)
    fewest = min((codec.bits for codec in codecs), default=bits)
    layout = Layout.of(tuple(shape), BLOCK_SIZES.get(fewest, LARGEST_BLOCK))
    # Each row has scales of its own, which in the shortest rows cost all that the codes save.
    if fewest != 32 and 0 < 4 * shape.numel() * len(codecs) <= sum(map(layout.nbytes, codecs)):
        return _place_whole(shape, moments, 32)
    return Placement(codecs, layout, layout)


@functools.lru_cache(maxsize=4096)
def _place_shard(spec: Any, moments: tuple[Moment, ...], bits: int) -> Placement:
    bits = bits if len(spec.shape) > 1 else 32  # the shards of a vector would cut blocks
    codecs, _, whole, *_ = _place_whole(spec.shape, moments, bits)
    return Placement(codecs, *shard_layout.locate(spec, whole, codecs[0].quantized))
