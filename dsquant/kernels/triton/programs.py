"""The Triton programs of optimizer state. Each is one warp.

Sizes and addresses come from a table in memory, since Triton would compile again for arguments
of another divisibility or width.
"""

import triton
import triton.language as tl

from dsquant.kernels import noise
from dsquant.kernels.triton import codecs, masters, rules, tiles
from dsquant.kernels.triton.primitives import any_has_bit, to_float, to_word
from dsquant.kernels.triton.tiles import GRID_FIELDS, Tile

INDEX_MULTIPLIER = tl.constexpr(noise.INDEX_MULTIPLIER)
SEED_MULTIPLIER = tl.constexpr(noise.SEED_MULTIPLIER)
STREAM_MULTIPLIERS = tl.constexpr(noise.STREAM_MULTIPLIERS)

HINTS = tl.constexpr(256)
TILES = tl.constexpr(16)  # per program, which spreads the cost of finding the job
# A job's row of the table, after its grid. The addresses are the gradient's, the weight's, any
# correction's, each moment's codes', and then each moment's scales'.
ALIGNED_TILES, KEY, ORIGIN, ROW_STRIDE, ADDRESSES = (
    tl.constexpr(GRID_FIELDS.value + column) for column in range(5)
)


@triton.jit
def quantize(
    table_ptr: tl.tensor, CODEC: tl.constexpr, THREADS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """The table holds the addresses of values, codes and scales, and then the grid."""
    number = tl.program_id(0)
    tile = tiles.make_tile(tiles.read_grid(table_ptr + 3), number, number, THREADS, BLOCK, 2)
    words = tiles.load(tl.load(table_ptr), tile, 32, False, False)
    values = to_float(tiles.unpack(words, 32)) + 0.0  # without negative zeros
    nearest, ones = tl.full(values.shape, 1 << 31, tl.uint32), tl.full(values.shape, 1, tl.float32)
    codes, scales, _ = codecs.encode(tile, values, nearest, ones, float("inf"), CODEC)
    tiles.store(tl.load(table_ptr + 1), tile, codes, tl.constexpr(CODEC[0]), False)
    codecs.store_scales(tl.load(table_ptr + 2), tile, scales, CODEC)


@triton.jit
def dequantize(
    table_ptr: tl.tensor, CODEC: tl.constexpr, THREADS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    number = tl.program_id(0)
    tile = tiles.make_tile(tiles.read_grid(table_ptr + 3), number, number, THREADS, BLOCK, 2)
    words = tiles.load(tl.load(table_ptr + 1), tile, tl.constexpr(CODEC[0]), False, False)
    values = codecs.decode(words, codecs.load_scales(tl.load(table_ptr + 2), tile, CODEC), CODEC)
    tiles.store(tl.load(table_ptr), tile, values, 32, False)


@triton.jit
def _find_job(table_ptr: tl.tensor, jobs: tl.tensor, FIELDS: tl.constexpr) -> tl.tuple:
    """This program's row of the table, and its number among the programs of that job.

    The table holds a shift and the job of every 2**shift-th program, which shorten the search. Then
    each job's first program, and the rows.
    """
    program = tl.program_id(0)
    hint_ptr = table_ptr + 1 + (program >> tl.load(table_ptr).to(tl.int32))
    job, beyond = tl.load(hint_ptr).to(tl.int32), tl.load(hint_ptr + 1).to(tl.int32) + 1
    table_ptr += HINTS + 2
    while beyond - job > 1:
        middle = (job + beyond) >> 1
        reached = tl.load(table_ptr + middle) <= program
        job, beyond = tl.where(reached, middle, job), tl.where(reached, beyond, middle)
    return table_ptr + jobs + job * FIELDS, program - tl.load(table_ptr + job).to(tl.int32)


@triton.jit
def _load_inputs(
    addresses: tl.tuple,
    tile: Tile,
    BITS: tl.constexpr,
    ALIGNED: tl.constexpr,
    GRAD_ALIGNED: tl.constexpr,
) -> tl.tuple:
    """Uses none of the loaded values, so that all the loads are in flight together."""
    grad = tiles.load(addresses[0], tile, tl.constexpr(BITS[0]), ALIGNED, GRAD_ALIGNED)
    words: tl.tuple = (grad,)
    for k in tl.static_range(1, len(BITS)):
        words += (tiles.load(addresses[k], tile, tl.constexpr(BITS[k]), ALIGNED, ALIGNED),)
    return words


@triton.jit
def _store_outputs(
    addresses: tl.tuple, tile: Tile, outputs: tl.tuple, BITS: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    for k in tl.static_range(1, len(BITS)):
        tiles.store(addresses[k], tile, outputs[k - 1], tl.constexpr(BITS[k]), ALIGNED)


@triton.jit
def _noise(tile: Tile, first: tl.tensor, row_stride: tl.tensor) -> tl.tensor:
    """Each element's `word ^ word >> 15` of kernels/noise.py. `first` is element 0's word."""
    BLOCK: tl.constexpr = tile.whole_block.numel
    VECTOR: tl.constexpr = tiles.PER_THREAD // tile.columns.shape[0]
    index = tile.block * BLOCK + tile.row * (row_stride - tile.grid.per_row * BLOCK) + tile.columns
    words = (first + index * INDEX_MULTIPLIER)[:, None, :]
    words += (tl.arange(0, VECTOR).to(tl.uint32) * INDEX_MULTIPLIER)[:, None]
    words = tl.reshape(words, (tiles.PER_THREAD, words.shape[2]))
    return words ^ (words >> 15)


@triton.jit
def _without_overflows(moments: tl.tuple, grad: tl.tensor) -> tl.tuple:
    """Zero where the gradient's square is not finite, so that no neighbour's scale is harmed."""
    if any_has_bit(to_word(grad), 30):  # set only if |grad| >= 2, so most tiles skip this
        kept: tl.tuple = ()
        for k in tl.static_range(len(moments)):
            kept += (tl.where(tl.abs(grad) < 2.0**64, moments[k], 0.0),)
        moments = kept
    return moments


@triton.jit
def _stored_weight(
    weight: tl.tensor, words: tl.tensor, WEIGHT: tl.constexpr, CORRECTION: tl.constexpr
) -> tl.tuple:
    random = words * STREAM_MULTIPLIERS[0]
    if CORRECTION is None:
        stored: tl.tuple = (masters.round_weight(weight, random, WEIGHT),)
    else:
        stored = masters.split(weight, random, WEIGHT, CORRECTION)
    return stored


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
    BITS: tl.constexpr,
    THREADS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
    SETTLES: tl.constexpr,
    SCALES_GRAD: tl.constexpr,
) -> None:
    """Decode, update and encode up to TILES tiles of one job.

    BITS has an element's bits for each address but the scales', and VECTOR is the number of
    elements in one access.
    """
    MOMENTS: tl.constexpr = len(CODECS)
    job_ptr, program = _find_job(table_ptr, jobs, ADDRESSES + len(BITS) + MOMENTS)
    grid = tiles.read_grid(job_ptr)
    addresses: tl.tuple = ()
    for k in tl.static_range(len(BITS) + MOMENTS):
        addresses += (tl.load(job_ptr + ADDRESSES + k),)
    aligned_tiles = tl.load(job_ptr + ALIGNED_TILES).to(tl.int32)
    # FSDP2 packs gradients without padding, so a gradient alone is often off its alignment.
    all_aligned_tiles = tl.where((addresses[0] & VECTOR * BITS[0] // 8 - 1) == 0, aligned_tiles, 0)
    seed = (step_seed.to(tl.uint32) ^ tl.load(job_ptr + KEY).to(tl.uint32)) * SEED_MULTIPLIER
    seed += tl.load(job_ptr + ORIGIN).to(tl.uint32) * INDEX_MULTIPLIER
    row_stride = tl.load(job_ptr + ROW_STRIDE).to(tl.uint32)
    tolerances = (s.first_tolerance, s.second_tolerance, s.third_tolerance)

    number = program * TILES
    last = tl.minimum(number + TILES, tl.cdiv(grid.blocks, THREADS >> grid.team_bits).to(tl.int32))
    while number < last:
        tile = tiles.make_tile(grid, number, program * TILES, THREADS, BLOCK, VECTOR)
        scales: tl.tuple = ()
        for k in tl.static_range(MOMENTS):
            scales += (codecs.load_scales(addresses[k - MOMENTS], tile, tl.constexpr(CODECS[k])),)
        # Alignment is a run-time branch, so it never causes another compile or launch.
        if number < all_aligned_tiles:
            inputs = _load_inputs(addresses, tile, BITS, True, True)
        elif number < aligned_tiles:
            inputs = _load_inputs(addresses, tile, BITS, True, False)
        else:
            inputs = _load_inputs(addresses, tile, BITS, False, False)

        grad = masters.widen(inputs[0], GRAD)
        if SCALES_GRAD:
            grad *= s.grad_sign
        if CORRECTION is None:
            weight = masters.widen(inputs[1], WEIGHT)
        else:
            weight = masters.join(inputs[1], inputs[2], WEIGHT, CORRECTION)
        moments: tl.tuple = ()
        for k in tl.static_range(MOMENTS):
            moments += (codecs.decode(inputs[k - MOMENTS], scales[k], tl.constexpr(CODECS[k])),)

        grad, weight, moments, error_scales = RULE(s, weight, grad, moments)
        moments = _without_overflows(moments, grad)

        words = _noise(tile, seed, row_stride)
        outputs: tl.tuple = ()
        for k in tl.static_range(MOMENTS):
            random = words * STREAM_MULTIPLIERS[k + 1]
            codes, new_scales, stored = codecs.encode(
                tile, moments[k], random, error_scales[k], tolerances[k], tl.constexpr(CODECS[k])
            )
            codecs.store_scales(addresses[k - MOMENTS], tile, new_scales, tl.constexpr(CODECS[k]))
            if k == 0:  # before the others, whose registers the weight then no longer takes
                if SETTLES:
                    weight = rules.settle(s, weight, moments[0], stored, error_scales[0])
                outputs += _stored_weight(weight, words, WEIGHT, CORRECTION)
            outputs += (codes,)
        if MOMENTS == 0:
            outputs = _stored_weight(weight, words, WEIGHT, CORRECTION)
        if number < aligned_tiles:
            _store_outputs(addresses, tile, outputs, BITS, True)
        else:
            _store_outputs(addresses, tile, outputs, BITS, False)
        number += 1
