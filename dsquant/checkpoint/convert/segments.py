"""Assembling a flat tensor from segments of saved tensors, in bounded memory."""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from dsquant import kernels
from dsquant.checkpoint.convert.large_files import Allocate
from dsquant.errors import CheckpointError, ConfigError
from dsquant.formats.state import Codec, Encoded, Layout
from dsquant.optim.state import master_weights
from dsquant.tensors import stored

_CHUNK_ELEMENTS = 2**20


class Vector(NamedTuple):
    """A saved 1-D tensor."""

    data: torch.Tensor | Encoded
    name: str
    signed: bool | None = None  # None for weights, which may hold anything
    correction: torch.Tensor | None = None  # of 16-bit weights, which then read as float32

    def read(self, start: int, length: int) -> torch.Tensor:
        if isinstance(self.data, Encoded):
            block, size = self.data.layout.block_size, self.data.layout.cols
            first, last = start // block * block, min(-(-(start + length) // block) * block, size)
            blocks = self.data.narrow(0, first, last - first)
            stored.check_scales(blocks, self.name)
            return kernels.dequantize(blocks).narrow(0, start - first, length)
        values = self.data.detach().narrow(0, start, length)
        if self.correction is not None:
            return master_weights.join(values, self.correction.narrow(0, start, length))
        if self.signed is not None:
            check_values(values, self.signed, self.name)
        return values


class Segment(NamedTuple):
    """result[start:][:length] is vector[offset:][:length]. Gaps between segments are zero."""

    start: int
    length: int
    vector: Vector
    offset: int


def check_values(values: torch.Tensor, signed: bool, name: str) -> None:
    try:
        kernels.check_encodable(values, signed)
    except ConfigError as error:
        raise CheckpointError(f"{name}: {error}") from error


def cut(segments: Sequence[Segment], start: int, length: int, to: int = 0) -> Iterator[Segment]:
    """Slice out `length` elements from `start` on, and shift them to begin at `to`."""
    first = max(bisect.bisect_right(segments, start, key=lambda segment: segment.start) - 1, 0)
    for segment in segments[first:]:
        if segment.start >= start + length:
            return
        low, high = max(segment.start, start), min(segment.start + segment.length, start + length)
        if low < high:
            yield Segment(
                low - start + to, high - low, segment.vector, segment.offset + low - segment.start
            )


def gather(
    segments: Sequence[Segment], shape: Sequence[int], dtype: torch.dtype, allocate: Allocate
) -> torch.Tensor:
    out = allocate(shape, dtype)
    for start, length in _chunks(out, out.numel()):
        _copy(segments, start, out.view(-1).narrow(0, start, length))
    return out


def encode(
    segments: Sequence[Segment], codec: Codec, layout: Layout, allocate: Allocate
) -> Encoded:
    """Like `gather`, and quantize the result as one long row."""
    codes = allocate(layout.codes_shape(codec), torch.uint8)
    out = Encoded(codec, layout, codes, allocate(layout.scales_shape(codec), torch.float32))
    for start, length in _chunks(codes, layout.cols):
        values, part = torch.zeros(length, dtype=torch.float32), out.narrow(0, start, length)
        _copy(segments, start, values)
        encoded = kernels.quantize(values, codec, part.layout)
        part.codes.copy_(encoded.codes)
        part.scales.copy_(encoded.scales)
    return out


def _chunks(out: torch.Tensor, size: int) -> Iterator[tuple[int, int]]:
    for start in range(0, 0 if out.is_meta else size, _CHUNK_ELEMENTS):
        yield start, min(_CHUNK_ELEMENTS, size - start)


def _copy(segments: Sequence[Segment], start: int, out: torch.Tensor) -> None:
    for segment in cut(segments, start, len(out)):
        out.narrow(0, segment.start, segment.length).copy_(
            segment.vector.read(segment.offset, segment.length)
        )
