"""What quantized state consists of: codecs, block layouts, and the tensors that hold them.

`reference/` has the arithmetic; docs/developers/state-format.md has the reasons.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from dsquant.errors import ConfigError

BLOCK_SIZES = {8: 256, 4: 128}
SMALLEST_BLOCK = 16
LARGEST_BLOCK = 256

# What a 16-bit weight needs beside it, by the bits of the master weight.
CORRECTION_DTYPES = {24: torch.int8, 32: torch.int16}

# Floors that keep subnormal floats, which are slow or flushed on some hardware, out of the codecs.
SMALLEST_SIGNED_SCALE = 2.0**-100
SMALLEST_UNSIGNED = 2.0**-112

# A 4-bit unsigned block that spans more than `Codec.octaves` has two ranges, with a code for each
# octave: this many upward from its low end, and this many downward from its high end.
LOWER_OCTAVES, UPPER_OCTAVES = 11, 2
# A split saves small values that one range would round far up, and spoils those between its two
# ranges, whose gradients are larger and matter more. It must save over this many for each spoiled.
SAVED_PER_SPOILED = 32


@dataclass(frozen=True)
class Codec:
    """How one moment is stored. At 32 bits it is plain float32, without scales."""

    bits: int
    signed: bool

    @property
    def quantized(self) -> bool:
        return self.bits != 32

    @property
    def scales_per_block(self) -> int:
        return 1 if self.signed else 2

    @property
    def mantissa_bits(self) -> int:
        """Signed codes: the levels double in spacing every 2**mantissa_bits codes."""
        return {8: 4, 4: 1}[self.bits]

    @property
    def top_level(self) -> float:
        """Signed codes: the largest level, in units of the block's scale."""
        octave, mantissa = divmod(2 ** (self.bits - 1) - 1, 2**self.mantissa_bits)
        return float(2**octave * (1 + mantissa / 2**self.mantissa_bits) - 1)

    @property
    def octaves(self) -> int:
        """Unsigned codes: how far one range may reach below the block's largest value."""
        return {8: 72, 4: 21}[self.bits]

    @property
    def splits(self) -> bool:
        """Whether a block may have two ranges. At 8 bits one reaches far enough."""
        return self.bits == 4 and not self.signed


@dataclass(frozen=True)
class Layout:
    """A tensor seen as rows by columns, each row cut into blocks; the last block may be short."""

    shape: tuple[int, ...]
    block_size: int
    row_dims: int = 1  # trailing dimensions that make up one row

    def __post_init__(self) -> None:
        block = self.block_size
        if not SMALLEST_BLOCK <= block <= LARGEST_BLOCK or block & (block - 1):
            raise ConfigError(
                f"block_size must be a power of two from {SMALLEST_BLOCK} to {LARGEST_BLOCK}, "
                f"not {block}"
            )

    @classmethod
    def of(cls, shape: tuple[int, ...], block_size: int) -> "Layout":
        """Fold trailing dimensions, never dimension 0, until a row holds a block."""
        row_dims = min(1, len(shape))
        while row_dims < len(shape) - 1 and math.prod(shape[-row_dims:]) < block_size:
            row_dims += 1
        return cls(tuple(shape), block_size, row_dims)

    @cached_property
    def row_shape(self) -> tuple[int, ...]:
        """The leading dimensions, which codes and scales keep."""
        return self.shape[: len(self.shape) - self.row_dims]

    @cached_property
    def rows(self) -> int:
        return math.prod(self.row_shape)

    @cached_property
    def cols(self) -> int:
        return math.prod(self.shape[len(self.row_shape) :])

    @cached_property
    def blocks_per_row(self) -> int:
        return -(-self.cols // self.block_size)

    @cached_property
    def blocks(self) -> int:
        return self.rows * self.blocks_per_row

    def resized(self, dim: int, size: int) -> "Layout":
        shape = (*self.shape[:dim], size, *self.shape[dim + 1 :])
        return Layout(shape, self.block_size, self.row_dims)

    def can_cut(self, dim: int, index: int) -> bool:
        """Whether a cut before `index` of `dim` leaves every block whole."""
        if dim < len(self.row_shape):
            return True
        elements = index * math.prod(self.shape[dim + 1 :])
        between_blocks = index == self.shape[dim] or elements % self.block_size == 0
        return dim == len(self.row_shape) and between_blocks

    def codes_shape(self, codec: Codec) -> tuple[int, ...]:
        return (*self.row_shape, -(-self.cols * codec.bits // 8))

    def scales_shape(self, codec: Codec) -> tuple[int, ...]:
        return (*self.row_shape, self.blocks_per_row, codec.scales_per_block)

    def nbytes(self, codec: Codec) -> int:
        scales = 4 * math.prod(self.scales_shape(codec)) if codec.quantized else 0
        return math.prod(self.codes_shape(codec)) + scales


class Region(NamedTuple):
    """Whole rows, or whole blocks of one row: a run of elements that is contiguous everywhere."""

    row: int
    rows: int
    col: int
    cols: int

    def span_in(self, layout: Layout) -> tuple[int, int]:
        start = self.row * layout.cols + self.col
        return start, start + self.rows * self.cols


class Encoded(NamedTuple):
    """One moment as plain tensors. At 32 bits `codes` holds the floats and `scales` is unused."""

    codec: Codec
    layout: Layout
    codes: torch.Tensor
    scales: torch.Tensor

    @classmethod
    def zeros(cls, codec: Codec, layout: Layout, device: torch.device | str) -> "Encoded":
        codes = torch.zeros(layout.codes_shape(codec), dtype=torch.uint8, device=device)
        scales = torch.zeros(layout.scales_shape(codec), dtype=torch.float32, device=device)
        return cls(codec, layout, codes, scales)

    @classmethod
    def plain(cls, values: torch.Tensor, signed: bool, layout: Layout) -> "Encoded":
        return cls(FLOAT32[signed], layout, values, values)

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Encoded":
        codes = change(self.codes)
        scales = change(self.scales) if self.codec.quantized else codes
        return Encoded(self.codec, self.layout, codes, scales)

    def narrow(self, dim: int, start: int, length: int) -> "Encoded":
        """A slice that shares memory. The layout must allow both cuts."""
        codec, layout, part = self.codec, self.layout, self.layout.resized(dim, length)
        if not codec.quantized:
            return Encoded.plain(self.codes.narrow(dim, start, length), codec.signed, part)
        code_start = scale_start = start
        if dim == len(layout.row_shape):
            before = layout.resized(dim, start)
            code_start, scale_start = before.codes_shape(codec)[dim], before.blocks_per_row
        codes = self.codes.narrow(dim, code_start, part.codes_shape(codec)[dim])
        scales = self.scales.narrow(dim, scale_start, part.scales_shape(codec)[dim])
        return Encoded(codec, part, codes, scales)

    def region(self, region: Region) -> "Encoded":
        """The part that holds `region`, as a matrix that shares memory."""
        codec = self.codec
        layout = Layout((self.layout.rows, self.layout.cols), self.layout.block_size)
        if codec.quantized:
            codes = self.codes.view(layout.codes_shape(codec))
            matrix = Encoded(codec, layout, codes, self.scales.view(layout.scales_shape(codec)))
        else:
            matrix = Encoded.plain(self.codes.view(layout.shape), codec.signed, layout)
        return matrix.narrow(0, region.row, region.rows).narrow(1, region.col, region.cols)


FLOAT32 = {signed: Codec(32, signed) for signed in (False, True)}
