"""Which elements of a tensor each thread takes, and moving them to and from memory.

A thread holds 16 elements of one block, as a few vectors. The threads of a block are a team, whose
vectors alternate in memory, so that accesses coalesce. A team is as large as the rows need: 16
threads for a block of 256, and one for rows of 16. Its size is a run-time number, so that no shape
causes a compile.

Values have the shape [16, threads], and a block's own numbers [threads]. Triton spreads threads
over the last dimension unless it has a reason not to, so no value leaves its thread.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl

from dsquant.formats.state import Layout

PER_THREAD = tl.constexpr(16)
WARP = tl.constexpr(32)


class Grid(NamedTuple):
    """A tensor's blocks, as the 32-bit numbers that a program reads from its table."""

    blocks: int
    team_bits: int  # log2 of the threads to a block
    per_row: int
    padding: int  # what a row's last block lacks
    # For any block below 2**31, block // per_row == 2 * block * multiplier >> 32 >> shift.
    multiplier: int
    shift: int


GRID_FIELDS = tl.constexpr(len(Grid._fields))


@functools.lru_cache(maxsize=4096)
def grid_of(layout: Layout) -> Grid:
    per_row, widest = layout.blocks_per_row, min(layout.cols, layout.block_size)
    team_bits, shift = ((widest - 1) // PER_THREAD.value).bit_length(), (per_row - 1).bit_length()
    padding, multiplier = per_row * layout.block_size - layout.cols, -(-(2**31 << shift) // per_row)
    return Grid(layout.blocks, team_bits, per_row, padding, multiplier, shift)


class Tile(NamedTuple):
    """Each thread's place. Threads past the tensor's end read its last block and store nothing."""

    block: tl.tensor
    row: tl.tensor
    count: tl.tensor  # of the elements in its block
    present: tl.tensor  # whether it is before the tensor's end
    leader: tl.tensor  # whether it stores its block's scales
    columns: tl.tensor  # [vectors, threads]: where each vector starts in its block
    grid: Grid
    base: tl.tuple  # the program's first block and its row, from where offsets fit 32 bits
    whole_block: tl.tensor  # only its size is used: a tuple cannot hold a compile-time number


@triton.jit
def read_grid(fields_ptr: tl.tensor) -> Grid:
    fields: tl.tuple = ()
    for k in tl.static_range(GRID_FIELDS):
        fields += (tl.load(fields_ptr + k).to(tl.uint32),)
    return Grid(*fields)


@triton.jit
def _row_of(block: tl.tensor, grid: Grid) -> tl.tensor:
    return tl.umulhi(2 * block, grid.multiplier) >> grid.shift


@triton.jit
def make_tile(
    grid: Grid,
    number: tl.tensor,
    first_number: tl.tensor,
    THREADS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> Tile:
    """Tile `number` of the tensor, in a program that starts at tile `first_number`."""
    first_block = first_number.to(tl.uint32) * (THREADS >> grid.team_bits)
    thread = tl.arange(0, THREADS).to(tl.uint32)
    team = thread >> grid.team_bits
    member = thread - (team << grid.team_bits)
    block = number.to(tl.uint32) * (THREADS >> grid.team_bits) + team
    present, block = block < grid.blocks, tl.minimum(block, grid.blocks - 1)
    row = _row_of(block, grid)
    count = tl.where(block - row * grid.per_row == grid.per_row - 1, BLOCK - grid.padding, BLOCK)
    vectors = tl.arange(0, PER_THREAD // VECTOR).to(tl.uint32)[:, None]
    columns = ((vectors << grid.team_bits) + member) * VECTOR
    leader, base = present & (member == 0), (first_block, _row_of(first_block, grid))
    return Tile(block, row, count, present, leader, columns, grid, base, tl.arange(0, BLOCK))


@triton.constexpr_function
def _unsigned(bits: int) -> tl.dtype:
    return tl.uint8 if bits <= 8 else tl.uint16 if bits == 16 else tl.uint32


@triton.jit
def _vector_pointers(
    address: tl.tensor, tile: Tile, BITS: tl.constexpr, WHOLE: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """With WHOLE, a vector past its block's end is the block's last one again. A repeated value
    changes no maximum or minimum, so such loads need no mask."""
    PAIRS: tl.constexpr = 1 if BITS == 4 else 0  # two codes share a byte, and an odd row is padded
    columns = tile.columns
    if WHOLE:
        columns = tl.minimum(columns, tile.count - PER_THREAD // columns.shape[0])
    size, padding = tile.whole_block.numel >> PAIRS, tile.grid.padding >> PAIRS
    base = tile.base[0].to(tl.int64) * size - tile.base[1].to(tl.int64) * padding
    offset = tile.block * size - tile.row * padding - base.to(tl.uint32) + (columns >> PAIRS)
    first = (address + base * max(BITS // 8, 1)).to(tl.pointer_type(_unsigned(BITS))) + offset
    return first.to(tl.pointer_type(TYPE))


@triton.jit
def _side_by_side(first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """[vectors * threads, COUNT] pointers, which the compiler turns into vector accesses."""
    first = tl.reshape(first, (first.numel,))
    first = tl.multiple_of(first, COUNT * first.dtype.element_ty.primitive_bitwidth // 8)
    return first[:, None] + tl.arange(0, COUNT)


@triton.jit
def _one_by_one(first: tl.tensor, tile: Tile, COUNT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """[vectors * COUNT * threads] pointers, and which of them exist. They are flat, since the
    compiler would give neighbouring addresses to different threads."""
    STEP: tl.constexpr = PER_THREAD // first.shape[0] // COUNT
    lanes = tl.arange(0, COUNT)[None, :, None]
    left = (tl.where(tile.present, tile.count, 0) - tile.columns).to(tl.int32)
    return tl.ravel(first[:, None, :] + lanes), tl.ravel(lanes * STEP < left[:, None, :])


@triton.jit
def load(
    address: tl.tensor, tile: Tile, BITS: tl.constexpr, WHOLE: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """Elements of BITS bits, as [vectors, words, threads] of uint32, for `unpack`.

    WHOLE promises that no vector crosses a row's end, and ALIGNED that each is also aligned to its
    own size.
    """
    VECTORS: tl.constexpr = tile.columns.shape[0]
    THREADS: tl.constexpr = tile.columns.shape[1]
    SIZE: tl.constexpr = PER_THREAD // VECTORS * BITS
    WORDS: tl.constexpr = max(SIZE // 32, 1)
    if ALIGNED:
        first = _vector_pointers(address, tile, BITS, WHOLE, _unsigned(SIZE))
        words = tl.reshape(tl.load(_side_by_side(first, WORDS)), (VECTORS, THREADS, WORDS))
        words = tl.permute(words, (0, 2, 1)).to(tl.uint32)
    else:
        UNIT: tl.constexpr = max(BITS, 8)
        PER_WORD: tl.constexpr = SIZE // UNIT // WORDS
        first = _vector_pointers(address, tile, BITS, WHOLE, _unsigned(BITS))
        pointers, exists = _one_by_one(first, tile, SIZE // UNIT)
        units = tl.load(pointers) if WHOLE else tl.load(pointers, exists, other=0)
        units = tl.reshape(units.to(tl.uint32), (VECTORS, WORDS, PER_WORD, THREADS))
        words = tl.sum(units << (tl.arange(0, PER_WORD).to(tl.uint32) * UNIT)[:, None], 2)
    return words


@triton.jit
def unpack(words: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Each element in the high bits of a word of its own, with its neighbours below it."""
    PER_WORD: tl.constexpr = PER_THREAD // (words.shape[0] * words.shape[1])
    shifts = 32 - BITS - BITS * tl.arange(0, PER_WORD).to(tl.uint32)
    return tl.reshape(words[:, :, None, :] << shifts[:, None], (PER_THREAD, words.shape[2]))


@triton.jit
def store(
    address: tl.tensor, tile: Tile, units: tl.tensor, BITS: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    """`units` are the elements in their stored type, or at 4 bits their bytes."""
    VECTORS: tl.constexpr = tile.columns.shape[0]
    COUNT: tl.constexpr = units.shape[0] // VECTORS
    first = _vector_pointers(address, tile, BITS, False, units.dtype)
    if ALIGNED:
        pointers = _side_by_side(first, COUNT)
        exists = tl.ravel(tile.present & (tile.columns < tile.count))[:, None]
        units = tl.permute(tl.reshape(units, (VECTORS, COUNT, units.shape[1])), (0, 2, 1))
    else:
        pointers, exists = _one_by_one(first, tile, COUNT)
    tl.store(pointers, tl.reshape(units, pointers.shape), exists)


@triton.constexpr_function
def _log2(number: int) -> int:
    return number.bit_length() - 1


@triton.jit
def block_extreme(values: tl.tensor, tile: Tile, LARGEST: tl.constexpr) -> tl.tensor:
    """Per thread, the largest or the smallest value of its block."""
    own = tl.max(values, 0) if LARGEST else tl.min(values, 0)
    own = tl.reshape(own, (own.numel // WARP, WARP))  # so that the gathers are warp shuffles
    lane = tl.broadcast_to(tl.arange(0, WARP)[None, :], own.shape)
    for bit in tl.static_range(_log2(tile.whole_block.numel // PER_THREAD)):
        partner = lane ^ ((bit < tile.grid.team_bits).to(tl.int32) << bit)  # or itself
        other = tl.gather(own, partner, 1)
        own = tl.maximum(own, other) if LARGEST else tl.minimum(own, other)
    return tl.ravel(own)


@triton.jit
def block_sum(values: tl.tensor, tile: Tile) -> tl.tensor:
    """Per thread, the sum over its block, without what `load` repeats past the block's end."""
    VECTORS: tl.constexpr = tile.columns.shape[0]
    own = tl.sum(tl.reshape(values, (VECTORS, PER_THREAD // VECTORS, values.shape[1])), 1)
    own = tl.sum(tl.where(tile.columns < tile.count, own, 0), 0)
    own = tl.reshape(own, (own.numel // WARP, WARP))
    lane = tl.broadcast_to(tl.arange(0, WARP)[None, :], own.shape)
    for bit in tl.static_range(_log2(tile.whole_block.numel // PER_THREAD)):
        own += tl.where(bit < tile.grid.team_bits, tl.gather(own, lane ^ (1 << bit), 1), 0)
    return tl.ravel(own)
