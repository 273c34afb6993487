"""Group-wise INT8 and INT4. kernels/reference/integers.py explains the arithmetic.

A weight is [outer, SIZE, INNER], and a group is `[i, :, j]`. FORMAT is the constant
(bits, zero code, SIZE, INNER, ZERO_POINT). The zero code is 0 unless the weight is symmetric, and
then it has no offsets, which are otherwise its minimums or its zero points.
A tile of `encode` or `dequantize` is RUNS runs, and a run is RUN neighbours in one group, so that
a thread loads and inverts a scale once for all of them.
"""

import triton
import triton.language as tl

from dsquant.kernels.triton.floats import load_floats, store_floats, to_bfloat16, widen
from dsquant.kernels.triton.primitives import MAGNITUDE, ONE, SIGN, to_bits, to_float
from dsquant.kernels.triton.products import RUN as PRODUCT_RUN
from dsquant.kernels.triton.products import load_each, load_words

SHIFTER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
TWO_TO_23 = tl.constexpr(0x4B000000)


@triton.jit
def rounded(values: tl.tensor, like_ptr: tl.tensor) -> tl.tensor:
    """To the nearest value of the weight's type, as each of PyTorch's operators rounds."""
    if like_ptr.dtype.element_ty == tl.int16:
        values = to_float(to_bfloat16(values).to(tl.int32) << 16)
    elif like_ptr.dtype.element_ty == tl.float16:
        values = values.to(tl.float16).to(tl.float32)
    return values


@triton.jit
def measure(
    values_ptr: tl.tensor,
    lows_ptr: tl.tensor,
    highs_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    groups: tl.tensor,
    FORMAT: tl.constexpr,
    LIMIT: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Scales, bounded by LIMIT, and offsets, from the ranges or else the groups' extremes."""
    SIZE: tl.constexpr = FORMAT[2]
    INNER: tl.constexpr = FORMAT[3]
    TOP: tl.constexpr = (1 << FORMAT[0]) - 1
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    exists = group < groups
    if lows_ptr is None:
        first_ptr = values_ptr + group // INNER * (SIZE * INNER) + group % INNER
        low = load_floats(first_ptr, exists)
        high = low
        for start in range(0, SIZE, WIDTH):
            at = start + tl.arange(0, WIDTH)[None, :].to(tl.int64)
            inside = exists[:, None] & (at < SIZE)
            values = load_floats(first_ptr[:, None] + at * INNER, inside)
            low = tl.minimum(low, tl.min(tl.where(inside, values, low[:, None]), 1))
            high = tl.maximum(high, tl.max(tl.where(inside, values, high[:, None]), 1))
    else:
        low, high = load_floats(lows_ptr + group, exists), load_floats(highs_ptr + group, exists)
    if FORMAT[4]:
        low, high = tl.minimum(low, 0.0), tl.maximum(high, 0.0)
    if offsets_ptr is None:
        extent, steps = tl.maximum(-low, high), TOP / 2
    else:
        extent, steps = high - low, TOP * 1.0
    extent = to_float(to_bits(extent) & MAGNITUDE)
    if FORMAT[4]:
        scale = rounded(tl.maximum(tl.div_rn(extent, steps), LIMIT), scales_ptr)
        offset = tl.minimum(tl.div_rn(-low, scale), TOP * 1.0) + SHIFTER - SHIFTER
    else:
        inverse = rounded(tl.div_rn(1.0, rounded(extent, scales_ptr)), scales_ptr)
        scale, offset = tl.minimum(inverse * steps, LIMIT), tl.where(low == 0, 0.0, low)
    store_floats(scales_ptr + group, scale, exists)
    if offsets_ptr is not None:
        store_floats(offsets_ptr + group, offset, exists)


@triton.jit
def find_runs(
    INNER: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr, ACROSS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The tile's runs, and their elements' indices. The last axis follows memory."""
    run, along = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS), tl.arange(0, RUN)
    if ACROSS:
        run, along = run[None, :], along[:, None].to(tl.int64)
    else:
        run, along = run[:, None], along[None, :]
    return run, run // INNER * (RUN * INNER) + run % INNER + along * INNER


@triton.jit
def locate(
    runs: tl.tensor, FORMAT: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Indices of the tile's groups, elements and bytes, and masks for the elements and bytes."""
    INNER: tl.constexpr = FORMAT[3]
    ACROSS: tl.constexpr = INNER > 1 or RUN == 1
    run, element = find_runs(INNER, RUNS, RUN, ACROSS)
    group, exists = run // (FORMAT[2] // RUN * INNER) * INNER + run % INNER, run < runs
    if FORMAT[0] == 8:
        byte, byte_exists = element, exists
    elif ACROSS:
        pair, byte = find_runs((INNER + 1) // 2, RUNS // 2, RUN, ACROSS)
        byte_exists = pair < runs // 2
    else:
        byte, byte_exists = find_runs(1, RUNS, RUN // 2, ACROSS)[1], exists
    return group, element, byte, exists, byte_exists


@triton.jit
def load_grid(
    scales_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    group: tl.tensor,
    exists: tl.tensor,
    FORMAT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each run's scale, minimum and zero code. Adding a negative zero compiles away."""
    scale = tl.where(exists, load_floats(scales_ptr + group, exists), 1.0)
    low = to_float(tl.full(scale.shape, SIGN, tl.int32))
    zero = tl.full(scale.shape, FORMAT[1], tl.float32)
    if offsets_ptr is not None:
        if FORMAT[4]:
            zero = load_floats(offsets_ptr + group, exists)
        else:
            low = load_floats(offsets_ptr + group, exists)
    return scale, low, zero


@triton.jit
def decode(
    levels: tl.tensor, scale: tl.tensor, low: tl.tensor, like_ptr: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """What `levels`, the codes less the zero code, stand for before the last rounding."""
    if FORMAT[4]:
        values = levels * scale
    elif like_ptr.dtype.element_ty == tl.float32:
        values = tl.div_rn(levels, scale) + low
    else:  # in 16 bits this rounds as the quotient does, for every code and every scale
        values = rounded(levels * tl.div_rn(1.0, scale), like_ptr) + low
    return values


@triton.jit
def load_codes(
    codes_ptr: tl.tensor, byte: tl.tensor, exists: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    codes = tl.load(codes_ptr + byte, exists, other=0).to(tl.int32)
    if BITS == 4:
        codes = tl.interleave(codes >> 4, codes & 15)
    return codes


@triton.jit
def encode(
    values_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    runs: tl.int64,
    FORMAT: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
    NEAREST: tl.constexpr,
) -> None:
    group, element, byte, exists, byte_exists = locate(runs, FORMAT, RUNS, RUN)
    values = load_floats(values_ptr + element, exists)
    scale, low, zero = load_grid(scales_ptr, offsets_ptr, group, exists, FORMAT)
    least, most = -zero, (1 << FORMAT[0]) - 1.0 - zero
    if FORMAT[4]:
        scaled = tl.div_rn(values, scale.broadcast_to(values.shape))
    elif NEAREST:
        scaled = (values - low) * scale
    else:
        scaled = rounded(rounded(values - low, scales_ptr) * scale, scales_ptr)
    best = tl.minimum(tl.maximum(scaled, least), most)
    if NEAREST:
        first = best + SHIFTER - SHIFTER
        best = first
        decoded = rounded(decode(first, scale, low, scales_ptr, FORMAT), scales_ptr)
        least_error = tl.abs(decoded - values)
        for offset in tl.static_range(-1, 2, 2):
            candidate = tl.minimum(tl.maximum(first + offset, least), most)
            decoded = rounded(decode(candidate, scale, low, scales_ptr, FORMAT), scales_ptr)
            error = tl.abs(decoded - values)
            best = tl.where(error < least_error, candidate, best)
            least_error = tl.where(error < least_error, error, least_error)
    codes = to_bits(best + SHIFTER) + zero.to(tl.int32)
    if FORMAT[0] == 4:
        even, odd = tl.split(tl.reshape(codes & 15, (byte.shape[0], byte.shape[1], 2)))
        codes = even << 4 | odd
    tl.store(codes_ptr + byte, codes.to(tl.uint8), byte_exists)


@triton.jit
def dequantize(
    values_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    runs: tl.int64,
    FORMAT: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    group, element, byte, exists, byte_exists = locate(runs, FORMAT, RUNS, RUN)
    codes = load_codes(codes_ptr, byte, byte_exists, FORMAT[0])
    scale, low, zero = load_grid(scales_ptr, offsets_ptr, group, exists, FORMAT)
    levels = to_float(codes | TWO_TO_23) - (2.0**23 + zero)
    store_floats(values_ptr + element, decode(levels, scale, low, scales_ptr, FORMAT), exists)


@triton.jit
def look_up(
    values_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    table_ptr: tl.tensor,
    runs: tl.int64,
    FORMAT: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Decodes a table format: x = table[code] * scale."""
    group, element, byte, exists, byte_exists = locate(runs, FORMAT, RUNS, RUN)
    levels = tl.load(table_ptr + load_codes(codes_ptr, byte, byte_exists, FORMAT[0]))
    store_floats(values_ptr + element, levels * load_floats(scales_ptr + group, exists), exists)


@triton.jit
def decode_runs(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    first: tl.tensor,
    run: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tuple:
    """For `products`, and not rounded to the weight's dtype.

    Moved to the top of a mantissa, a code reads as 1 + code / 2^bits, which is cheaper than
    converting it. One multiply-add takes that to the weight.
    """
    BITS: tl.constexpr = FORMAT[0]
    PER_GROUP: tl.constexpr = FORMAT[2] // PRODUCT_RUN
    WORDS: tl.constexpr = PRODUCT_RUN * BITS // 32
    # One shift for both halves of a byte costs 4 bits of precision, which only float32 would miss.
    SHARES_SHIFTS: tl.constexpr = BITS == 4 and scales_ptr.dtype.element_ty != tl.float32
    words = load_words(codes_ptr + first * (WORDS * 4), run, None, WORDS)
    first_group, group = first // PER_GROUP, (run.to(tl.uint32) // PER_GROUP).to(tl.int32)
    scale = widen(load_each(scales_ptr + first_group, group))
    span = (1 << BITS) * scale if FORMAT[4] else (1 << BITS) / scale
    if offsets_ptr is None:
        offset = span * -1.5
    elif FORMAT[4]:
        offset = -scale * widen(load_each(offsets_ptr + first_group, group)) - span
    else:
        offset = widen(load_each(offsets_ptr + first_group, group)) - span
    # The compiler cannot know that this is ONE, so it masks and merges in one instruction.
    one = ONE | (first >> 63).to(tl.int32)
    weights: tl.tuple = ()
    for at in tl.static_range(PRODUCT_RUN):
        word = words[at * BITS // 32]
        if SHARES_SHIFTS and at % 2:  # the low half of a byte, read as 16 + code / 16
            moved = shifted(word, 15 - at // 2 % 4 * 8)
            weight = to_float(moved & (15 << 15) | one + (4 << 23)) * span + (offset - 15 * span)
        else:
            moved = shifted(word, 23 - BITS - (at ^ (BITS == 4)) * BITS % 32)
            weight = to_float(moved & ((1 << BITS) - 1 << 23 - BITS) | one) * span + offset
        weights += (weight,)
    return weights


@triton.jit
def shifted(words: tl.tensor, LEFT: tl.constexpr) -> tl.tensor:
    return words << LEFT if LEFT >= 0 else words >> -LEFT
