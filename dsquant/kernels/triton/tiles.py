"""Where a tile's elements are.

A tile has lines, chunks and lanes. A line is a span of consecutive elements, cut into chunks. Each
thread gets 4 lanes of every chunk of one line, so accesses are coalesced, and a block's own
arithmetic, which each of its threads repeats, serves 16 elements.

A wide tile's lines are whole blocks. A narrow tile's are pieces of 32 elements, so that one piece
of code serves both rows that no vector fits and rows that would leave most of a block empty.
"""

import triton
import triton.language as tl
from packaging.version import Version

# Threads are spread over the lanes, then over the axis that this Triton takes next.
CHUNK_AXIS = tl.constexpr(int(Version(triton.__version__).release < (3, 7)))
LINE_AXIS = tl.constexpr(1 - CHUNK_AXIS.value)

ALIGNED_COLS = tl.constexpr(4)  # rows of a multiple of this take vector accesses
CHUNKS = tl.constexpr(4)  # of a wide tile
PIECE = tl.constexpr(32)


@triton.jit
def _count(SIZE: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(tl.arange(0, SIZE)[:, None], 1 - AXIS)


@triton.jit
def _spans(
    row: tl.tensor,
    col: tl.tensor,
    present: tl.tensor,
    length: tl.tensor,
    SIZE: tl.constexpr,
    PARTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where each line starts in rows of `length`, its lanes, and which of them exist."""
    WIDTH: tl.constexpr = SIZE // PARTS
    lane = _count(PARTS, CHUNK_AXIS) * WIDTH + tl.arange(0, WIDTH)[None, None, :]
    count = tl.minimum(length - col, SIZE).to(tl.int32) * present.to(tl.int32)
    return row * length + col, lane, lane < count


@triton.jit
def _tile(
    block: tl.tensor,
    offset: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    pairs: tl.tensor,
    joined: tl.tensor,
    BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tuple:
    """Per line: its block's index, whether that exists, its spans of elements and of pairs, and its
    row and first column. Then whether lines join into blocks, and how many do."""
    # Counts of blocks fit 32 bits, which divide much faster; offsets take 64.
    per_row = ((cols + BLOCK - 1) // BLOCK).to(tl.uint32)
    block = block.to(tl.uint32)
    present, row = block < rows.to(tl.uint32) * per_row, block // per_row
    col = (block - row * per_row).to(tl.int64) * BLOCK + offset
    row = row.to(tl.int64)
    return (
        block.to(tl.int64),
        present,
        _spans(row, col, present, cols, SIZE, PARTS),
        _spans(row, col >> 1, present, pairs, SIZE // 2, PARTS),
        row,
        col,
        (joined, tl.arange(0, BLOCK // SIZE)),
    )


@triton.jit
def whole_blocks(
    number: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGNED: tl.constexpr = False,
) -> tl.tuple:
    if ALIGNED:  # spelt so that the compiler sees the divisibility
        pairs = cols // ALIGNED_COLS * (ALIGNED_COLS // 2)
        cols = 2 * pairs
    else:
        pairs = (cols + 1) // 2
    block = number * BLOCKS + _count(BLOCKS, LINE_AXIS)
    return _tile(block, 0, rows, cols, pairs, 0, BLOCK, BLOCK, CHUNKS)


@triton.jit
def pieces(
    number: tl.tensor, rows: tl.tensor, cols: tl.tensor, PIECES: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    SIZE: tl.constexpr = min(BLOCK, PIECE)
    piece, joined = number * PIECES + _count(PIECES, LINE_AXIS), cols > SIZE
    block = tl.where(joined, piece // (BLOCK // SIZE), piece)
    offset = tl.where(joined, piece % (BLOCK // SIZE) * SIZE, 0)
    return _tile(block, offset, rows, cols, (cols + 1) // 2, joined, BLOCK, SIZE, 1)


@triton.jit
def count_pieces(rows: tl.tensor, cols: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    SIZE: tl.constexpr = min(BLOCK, PIECE)
    return rows * tl.where(cols > SIZE, tl.cdiv(cols, BLOCK) * (BLOCK // SIZE), 1)


@triton.jit
def block_max(values: tl.tensor, tile: tl.tuple) -> tl.tensor:
    """Per line, the largest value of its block."""
    largest = tl.max(tl.max(values, CHUNK_AXIS, keep_dims=True), 2, keep_dims=True)
    LINES: tl.constexpr = tile[6][1].shape[0]
    if LINES > 1:
        blocks = tl.reshape(largest, (largest.numel // LINES, LINES))
        joined = tl.broadcast_to(tl.max(blocks, 1, keep_dims=True), blocks.shape)
        largest = tl.where(tile[6][0], tl.reshape(joined, largest.shape), largest)
    return largest


@triton.jit
def locate(
    address: tl.tensor, tile: tl.tuple, TYPE: tl.constexpr, PAIRS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to a tile's elements, or to its pairs of elements, and which of them exist."""
    start, lane, mask = tile[2 + PAIRS]
    return address.to(tl.pointer_type(TYPE)) + start + lane, mask
