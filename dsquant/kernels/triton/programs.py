"""The Triton programs. Each takes one tile: BLOCKS consecutive blocks of one tensor.

Sizes and addresses come from a table in memory, since Triton would compile again for arguments
of another divisibility or width.
"""

import triton
import triton.language as tl

from dsquant.kernels import noise
from dsquant.kernels.triton.codecs import (
    load_floats,
    load_moment,
    store_floats,
    store_moment,
    to_bits,
    to_float,
)
from dsquant.kernels.triton.masters import load_master, store_master
from dsquant.kernels.triton.tiles import ALIGNED_COLS, PIECE, count_pieces, pieces, whole_blocks

INDEX_MULTIPLIER = tl.constexpr(noise.INDEX_MULTIPLIER)
SEED_MULTIPLIER = tl.constexpr(noise.SEED_MULTIPLIER)
STREAM_MULTIPLIERS = tl.constexpr(noise.STREAM_MULTIPLIERS)

HINTS = tl.constexpr(256)
PARTS = tl.constexpr(8)  # narrow tiles to a wide one


@triton.jit
def quantize(
    table_ptr: tl.tensor, CODEC: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """The table holds rows, columns, and the addresses of values, codes and scales."""
    tile = whole_blocks(tl.program_id(0), tl.load(table_ptr), tl.load(table_ptr + 1), BLOCKS, BLOCK)
    values = load_floats(tl.load(table_ptr + 2), tile, tl.float32) + 0.0  # without negative zeros
    nearest = tl.full(values.shape, 1 << 31, tl.uint32)
    codes, scales = tl.load(table_ptr + 3), tl.load(table_ptr + 4)
    store_moment(codes, scales, tile, values, nearest, values * 0 + 1, float("inf"), CODEC)


@triton.jit
def dequantize(
    table_ptr: tl.tensor, CODEC: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    tile = whole_blocks(tl.program_id(0), tl.load(table_ptr), tl.load(table_ptr + 1), BLOCKS, BLOCK)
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

    # A scale is read by many threads and written by one, which must not be ahead of the others.
    # This also keeps the compiler from putting off some of the loads.
    tl.debug_barrier()
    grad, weight, moments, yardsticks = RULE(s, weight, grad, moments)
    finite = to_bits(tl.abs(grad) - 2.0**64) >> 31  # a mask: its square is finite

    lane, row, col = tile[2][1], tile[4], tile[5]
    seed = (step_seed.to(tl.uint32) ^ tl.load(job_ptr + 2).to(tl.uint32)) * SEED_MULTIPLIER
    first = (tl.load(job_ptr + 3) + row * tl.load(job_ptr + 4) + col).to(tl.uint32)
    words = (seed + first * INDEX_MULTIPLIER) + lane.to(tl.uint32) * INDEX_MULTIPLIER
    words ^= words >> 15

    weight = to_float(to_bits(weight) | ~finite)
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
            to_float(to_bits(moments[k]) & finite),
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
    """The table holds a shift and the job of every 2**shift-th tile, which shorten the search. Then
    each job's first tile, and a row per job that ends in an alignment flag."""
    FIELDS: tl.constexpr = 9 + 2 * len(CODECS)
    program = tl.program_id(0)
    hint_ptr = table_ptr + 1 + (program >> tl.load(table_ptr).to(tl.int32))
    job, beyond = tl.load(hint_ptr).to(tl.int32), tl.load(hint_ptr + 1).to(tl.int32) + 1
    table_ptr += HINTS + 2
    while beyond - job > 1:
        middle = (job + beyond) >> 1
        reached = tl.load(table_ptr + middle) <= program
        job, beyond = tl.where(reached, middle, job), tl.where(reached, beyond, middle)
    job_ptr = table_ptr + jobs + job * FIELDS
    number = program - tl.load(table_ptr + job).to(tl.int32)
    rows, cols = tl.load(job_ptr), tl.load(job_ptr + 1)

    # Both forms are in one program, so that no shape causes a compile or a second launch. A single
    # row of any length takes the wide loads up to its last tile.
    before_the_end = (rows == 1) & ((number + 1).to(tl.int64) * (BLOCKS * BLOCK) <= cols)
    aligned = (cols % ALIGNED_COLS == 0) & (cols > PIECE) | before_the_end
    if (tl.load(job_ptr + FIELDS - 1) != 0) & aligned:
        wide = whole_blocks(number, rows, cols, BLOCKS, BLOCK, True)
        update_tile(job_ptr, wide, s, step_seed, RULE, WEIGHT, GRAD, CORRECTION, CODECS, True)
    else:
        # Narrow loads need an address each. In parts they fit the wide form's registers.
        PIECES: tl.constexpr = BLOCKS * BLOCK // (PARTS * min(BLOCK, PIECE))
        part = number.to(tl.int64) * PARTS
        last = tl.minimum(part + PARTS, tl.cdiv(count_pieces(rows, cols, BLOCK), PIECES))
        while part < last:
            tile = pieces(part, rows, cols, PIECES, BLOCK)
            update_tile(job_ptr, tile, s, step_seed, RULE, WEIGHT, GRAD, CORRECTION, CODECS, False)
            part += 1
