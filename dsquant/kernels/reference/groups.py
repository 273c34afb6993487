"""Walking a `GroupedPacking` in chunks, each of the shape (some, group_size, inner)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dsquant.formats.groups import GroupedPacking
from dsquant.formats.packing import Parts

_CHUNK_ELEMENTS = 1 << 20


def chunks(packing: GroupedPacking) -> Iterator[slice]:
    """Runs of the folded shape's first dimension, each a whole number of bytes."""
    outer, size, inner = packing.folded
    step = 2 * max(1, _CHUNK_ELEMENTS // (2 * size * inner))
    return (slice(start, min(start + step, outer)) for start in range(0, outer, step))


def per_group(packing: GroupedPacking, tensor: Tensor, chunk: slice) -> Tensor:
    return tensor.view(-1, 1, packing.folded[2])[chunk]


def extremes(
    packing: GroupedPacking, groups: Tensor, ranges: tuple[Tensor, Tensor] | None, chunk: slice
) -> tuple[Tensor, Tensor]:
    if ranges is None:
        return groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    return per_group(packing, ranges[0], chunk), per_group(packing, ranges[1], chunk)


def read_codes(packing: GroupedPacking, parts: Parts, chunk: slice) -> Tensor:
    codes = _bytes(packing, parts, chunk)
    codes = torch.stack((codes >> 4, codes & 15), 1) if packing.bits == 4 else codes
    return codes.view(-1, *packing.folded[1:])


def write_codes(packing: GroupedPacking, parts: Parts, chunk: slice, codes: Tensor) -> None:
    codes = codes.to(torch.uint8).view(-1)
    _bytes(packing, parts, chunk).copy_(
        codes[::2] << 4 | codes[1::2] if packing.bits == 4 else codes
    )


def _bytes(packing: GroupedPacking, parts: Parts, chunk: slice) -> Tensor:
    _, size, inner = packing.folded
    bits = size * inner * packing.bits
    return parts["codes"].view(-1)[chunk.start * bits // 8 : chunk.stop * bits // 8]
