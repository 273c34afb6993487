"""The Triton programs. Each takes one tile: BLOCKS consecutive blocks of one tensor.

Sizes and addresses come from a table in memory, since Triton would compile again for arguments
of another divisibility or width.
"""

import triton
import triton.language as tl

from dsquant.kernels import noise
from dsquant.kernels.triton.codecs import load_floats, load_moment, store_floats, store_moment
from dsquant.kernels.triton.masters import load_master, store_master

INDEX_MULTIPLIER = tl.constexpr(noise.INDEX_MULTIPLIER)
SEED_MULTIPLIER = tl.constexpr(noise.SEED_MULTIPLIER)
STREAM_MULTIPLIERS = tl.constexpr(noise.STREAM_MULTIPLIERS)

# Rows this long keep every access 16-byte aligned, down to 4-bit codes.
ALIGNED_COLS = tl.constexpr(32)


@triton.jit
def find_spans(
    row: tl.tensor, in_row: tl.tensor, present: tl.tensor, length: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where each block starts and how long it is, in rows of `length` cut into blocks of SIZE."""
    col = in_row.to(tl.int64) * SIZE
    return row * length + col, tl.minimum(length - col, SIZE).to(tl.int32) * present.to(tl.int32)


@triton.jit
def find_tile(
    number: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGNED: tl.constexpr = False,
) -> tl.tuple:
    """Per block: its index, whether it exists, and its spans of elements and of pairs. Then the
    lanes of a block, and each block's row and first column."""
    # Counts of blocks fit 32 bits, which divide much faster; offsets take 64.
    per_row = ((cols + BLOCK - 1) // BLOCK).to(tl.int32)
    block = number * BLOCKS + tl.arange(0, BLOCKS)
    row, in_row = (block // per_row).to(tl.int64), block % per_row
    present = row < rows
    if ALIGNED:  # spelt so that the compiler sees the divisibility
        pairs = cols // ALIGNED_COLS * (ALIGNED_COLS // 2)
        cols = 2 * pairs
    else:
        pairs = (cols + 1) // 2
    return (
        block.to(tl.int64),
        present,
        find_spans(row, in_row, present, cols, BLOCK),
        find_spans(row, in_row, present, pairs, BLOCK // 2),
        tl.arange(0, BLOCK),
        row,
        in_row.to(tl.int64) * BLOCK,
    )


@triton.jit
def quantize(
    table_ptr: tl.tensor, CODEC: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """The table holds rows, columns, and the addresses of values, codes and scales."""
    tile = find_tile(tl.program_id(0), tl.load(table_ptr), tl.load(table_ptr + 1), BLOCKS, BLOCK)
    values = load_floats(tl.load(table_ptr + 2), tile, tl.float32)
    nearest = tl.full(values.shape, 1 << 31, tl.uint32)
    codes, scales = tl.load(table_ptr + 3), tl.load(table_ptr + 4)
    store_moment(codes, scales, tile, values, nearest, 1.0, float("inf"), CODEC)


@triton.jit
def dequantize(
    table_ptr: tl.tensor, CODEC: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    tile = find_tile(tl.program_id(0), tl.load(table_ptr), tl.load(table_ptr + 1), BLOCKS, BLOCK)
    values = load_moment(tl.load(table_ptr + 3), tl.load(table_ptr + 4), tile, CODEC)
    store_floats(tl.load(table_ptr + 2), tile, values, values, tl.float32)


@triton.jit
def address(job_ptr: tl.tensor, FIELD: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(job_ptr + FIELD).to(tl.pointer_type(tl.uint8))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def update_tile(
    job_ptr: tl.tensor,
    tile: tl.tuple,
    s: tl.tuple,
    step_seed: tl.tensor,
    RULE: tl.constexpr,
    WEIGHT: tl.constexpr,
    GRAD: tl.constexpr,
    CORRECTION: tl.constexpr,
    CODECS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """The fields at `job_ptr` are those of Job.table_row()."""
    master = address(job_ptr, 5, ALIGNED), address(job_ptr, 7, ALIGNED)
    if CORRECTION is None:
        weight = load_floats(master[0], tile, WEIGHT)
    else:
        weight = load_master(master, tile, WEIGHT, CORRECTION)
    grad = load_floats(address(job_ptr, 6, ALIGNED), tile, GRAD) * s.grad_sign
    moments: tl.tuple = ()
    for k in tl.static_range(len(CODECS)):
        codes, scales = address(job_ptr, 8 + 2 * k, ALIGNED), tl.load(job_ptr + 9 + 2 * k)
        moments += (load_moment(codes, scales, tile, tl.constexpr(CODECS[k])),)

    grad, weight, moments, yardsticks = RULE(s, weight, grad, moments)
    finite = tl.abs(grad) < 2.0**64  # so is its square

    lane, row, col = tile[4], tile[5], tile[6]
    seed = (step_seed.to(tl.uint32) ^ tl.load(job_ptr + 2).to(tl.uint32)) * SEED_MULTIPLIER
    first = (tl.load(job_ptr + 3) + row * tl.load(job_ptr + 4) + col).to(tl.uint32)
    words = (seed + first * INDEX_MULTIPLIER)[:, None] + (lane.to(tl.uint32) * INDEX_MULTIPLIER)[
        None, :
    ]
    words ^= words >> 15

    # A scale is read by many threads and written by one, which must not be ahead of the others.
    tl.debug_barrier()
    weight = tl.where(finite, weight, float("nan"))
    if CORRECTION is None:
        store_floats(master[0], tile, weight, words * STREAM_MULTIPLIERS[0], WEIGHT)
    else:
        store_master(master, tile, weight, words * STREAM_MULTIPLIERS[0], WEIGHT, CORRECTION)
    slacks = (s.slack1, s.slack2, s.slack3)
    for k in tl.static_range(len(CODECS)):
        store_moment(
            address(job_ptr, 8 + 2 * k, ALIGNED),
            tl.load(job_ptr + 9 + 2 * k),
            tile,
            tl.where(finite, moments[k], 0.0),
            words * STREAM_MULTIPLIERS[k + 1],
            yardsticks[k],
            slacks[k],
            tl.constexpr(CODECS[k]),
        )


@triton.jit(do_not_specialize=["jobs", "step_seed"])
def update(
    table_ptr: tl.tensor,
    jobs: tl.tensor,
    s: tl.tuple,
    step_seed: tl.tensor,
    RULE: tl.constexpr,
    WEIGHT: tl.constexpr,
    GRAD: tl.constexpr,
    CORRECTION: tl.constexpr,
    CODECS: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The table holds each job's first tile, then a row per job that ends in an alignment flag."""
    FIELDS: tl.constexpr = 9 + 2 * len(CODECS)
    program = tl.program_id(0)
    job, beyond = program * 0, jobs
    while beyond - job > 1:
        middle = (job + beyond) // 2
        reached = tl.load(table_ptr + middle) <= program
        job, beyond = tl.where(reached, middle, job), tl.where(reached, beyond, middle)
    job_ptr = table_ptr + jobs + job * FIELDS
    number = program - tl.load(table_ptr + job).to(tl.int32)
    rows, cols = tl.load(job_ptr), tl.load(job_ptr + 1)

    # Both forms are in one program, so that no shape causes a compile or a second launch. A single
    # row of any length takes the wide loads up to its last tile.
    before_the_end = (rows == 1) & ((number + 1).to(tl.int64) * (BLOCKS * BLOCK) <= cols)
    if (tl.load(job_ptr + FIELDS - 1) != 0) & ((cols % ALIGNED_COLS == 0) | before_the_end):
        wide = find_tile(number, rows, cols, BLOCKS, BLOCK, True)
        update_tile(job_ptr, wide, s, step_seed, RULE, WEIGHT, GRAD, CORRECTION, CODECS, True)
    else:
        # Narrow loads need an address each. In quarters they fit the wide form's registers.
        for quarter in range(4):
            narrow = find_tile(4 * number + quarter, rows, cols, BLOCKS // 4, BLOCK)
            update_tile(
                job_ptr, narrow, s, step_seed, RULE, WEIGHT, GRAD, CORRECTION, CODECS, False
            )
