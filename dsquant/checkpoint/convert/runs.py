"""A flat tensor as runs of elements that lie in other tensors, read a bounded piece at a time."""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from dsquant import kernels
from dsquant.checkpoint.convert.building import Allocate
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


class Run(NamedTuple):
    """Elements from `start` on are those of `vector` from `offset` on. Gaps are zero."""

    start: int
    length: int
    vector: Vector
    offset: int


def check_values(values: torch.Tensor, signed: bool, name: str) -> None:
    try:
        kernels.check_encodable(values, signed)
    except ConfigError as error:
        raise CheckpointError(f"{name}: {error}") from error


def cut(runs: Sequence[Run], start: int, length: int, to: int = 0) -> Iterator[Run]:
    """The runs of `length` elements from `start` on, moved so that `start` lands at `to`."""
    first = max(bisect.bisect_right(runs, start, key=lambda run: run.start) - 1, 0)
    for run in runs[first:]:
        if run.start >= start + length:
            return
        low, high = max(run.start, start), min(run.start + run.length, start + length)
        if low < high:
            yield Run(low - start + to, high - low, run.vector, run.offset + low - run.start)


def gather(
    runs: Sequence[Run], shape: Sequence[int], dtype: torch.dtype, allocate: Allocate
) -> torch.Tensor:
    out = allocate(shape, dtype)
    for start, length in _chunks(out, out.numel()):
        _copy(runs, start, out.view(-1).narrow(0, start, length))
    return out


def encode(runs: Sequence[Run], codec: Codec, layout: Layout, allocate: Allocate) -> Encoded:
    """One long row, quantized."""
    codes = allocate(layout.codes_shape(codec), torch.uint8)
    out = Encoded(codec, layout, codes, allocate(layout.scales_shape(codec), torch.float32))
    for start, length in _chunks(codes, layout.cols):
        values, part = torch.zeros(length, dtype=torch.float32), out.narrow(0, start, length)
        _copy(runs, start, values)
        encoded = kernels.quantize(values, codec, part.layout)
        part.codes.copy_(encoded.codes)
        part.scales.copy_(encoded.scales)
    return out


def _chunks(out: torch.Tensor, size: int) -> Iterator[tuple[int, int]]:
    for start in range(0, 0 if out.is_meta else size, _CHUNK_ELEMENTS):
        yield start, min(_CHUNK_ELEMENTS, size - start)


def _copy(runs: Sequence[Run], start: int, out: torch.Tensor) -> None:
    for run in cut(runs, start, len(out)):
        out.narrow(0, run.start, run.length).copy_(run.vector.read(run.offset, run.length))
