"""Group-wise INT8 and INT4. kernels/reference/integers.py explains the arithmetic.

A weight is [outer, SIZE, INNER], and a group is `[i, :, j]`. FORMAT is the constant
(bits, zero code, SIZE, INNER). The zero code is 0 unless the weight is symmetric.
"""

import triton
import triton.language as tl

from dsquant.kernels.triton.codecs import MAGNITUDE, to_bits, to_float
from dsquant.kernels.triton.minifloats import load_floats, store_floats

SHIFTER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
TWO_TO_23 = tl.constexpr(0x4B000000)


@triton.jit
def rounded(values: tl.tensor, like_ptr: tl.tensor) -> tl.tensor:
    """To the nearest value of the weight's type, as each of PyTorch's operators rounds."""
    if like_ptr.dtype.element_ty == tl.int16:
        bits = to_bits(values)
        values = to_float((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000)
    elif like_ptr.dtype.element_ty == tl.float16:
        values = values.to(tl.float16).to(tl.float32)
    return values


@triton.jit
def group_of(index: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    SIZE: tl.constexpr = FORMAT[2]
    INNER: tl.constexpr = FORMAT[3]
    return index // SIZE if INNER == 1 else index // (SIZE * INNER) * INNER + index % INNER


@triton.jit
def measure(
    values_ptr: tl.tensor,
    lows_ptr: tl.tensor,
    highs_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    mins_ptr: tl.tensor,
    groups: tl.tensor,
    FORMAT: tl.constexpr,
    LARGEST: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Scales and mins, from the given ranges or else from each group's extremes."""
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
    if mins_ptr is None:
        extent, levels = tl.maximum(-low, high), TOP / 2
    else:
        extent, levels = rounded(high - low, scales_ptr), TOP
        store_floats(mins_ptr + group, tl.where(low == 0, 0.0, low), exists)
    inverse = rounded(tl.div_rn(1.0, to_float(to_bits(extent) & MAGNITUDE)), scales_ptr)
    store_floats(scales_ptr + group, tl.minimum(inverse * levels, LARGEST), exists)


@triton.jit
def encode(
    values_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    mins_ptr: tl.tensor,
    elements: tl.tensor,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    ZERO: tl.constexpr = FORMAT[1]
    TOP: tl.constexpr = (1 << FORMAT[0]) - 1
    tile = tl.program_id(0).to(tl.int64)
    index = tile * TILE + tl.arange(0, TILE)
    exists, group = index < elements, group_of(index, FORMAT)
    values = load_floats(values_ptr + index, exists)
    if mins_ptr is not None:
        values = rounded(values - load_floats(mins_ptr + group, exists), scales_ptr)
    scaled = rounded(values * load_floats(scales_ptr + group, exists), scales_ptr)
    clamped = tl.minimum(tl.maximum(scaled, -1.0 * ZERO), 1.0 * (TOP - ZERO))
    codes = to_bits(clamped + SHIFTER) + ZERO
    if FORMAT[0] == 8:
        tl.store(codes_ptr + index, codes.to(tl.uint8), exists)
    else:
        even, odd = tl.split(tl.reshape(codes & 15, (TILE // 2, 2)))
        pair = tile * (TILE // 2) + tl.arange(0, TILE // 2)
        tl.store(codes_ptr + pair, (even << 4 | odd).to(tl.uint8), pair < elements // 2)


@triton.jit
def decode(
    codes: tl.tensor,
    index: tl.tensor,
    exists: tl.tensor,
    scales_ptr: tl.tensor,
    mins_ptr: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    group = group_of(index, FORMAT)
    scale = tl.where(exists, load_floats(scales_ptr + group, exists), 1.0)
    level = to_float(codes.to(tl.int32) | TWO_TO_23) - (2.0**23 + FORMAT[1])
    values = rounded(tl.div_rn(level, scale), scales_ptr)
    if mins_ptr is not None:
        values += load_floats(mins_ptr + group, exists)
    return values


@triton.jit
def dequantize(
    values_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    mins_ptr: tl.tensor,
    elements: tl.tensor,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = tl.program_id(0).to(tl.int64)
    index = tile * TILE + tl.arange(0, TILE)
    exists = index < elements
    if FORMAT[0] == 8:
        codes = tl.load(codes_ptr + index, exists, other=0)
    else:
        pair = tile * (TILE // 2) + tl.arange(0, TILE // 2)
        pairs = tl.load(codes_ptr + pair, pair < elements // 2, other=0)
        codes = tl.interleave(pairs >> 4, pairs & 15)
    values = decode(codes, index, exists, scales_ptr, mins_ptr, FORMAT)
    store_floats(values_ptr + index, values, exists)


@triton.jit
def store_outputs(
    out_ptr: tl.tensor, bias_ptr: tl.tensor, totals: tl.tensor, output: tl.tensor, count: tl.tensor
) -> None:
    if bias_ptr is not None:
        totals += load_floats(bias_ptr + output, output < count)
    store_floats(out_ptr + output, totals, output < count)


@triton.jit(do_not_specialize=["tokens"])
def multiply_words(
    inputs_ptr: tl.tensor,
    out_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    mins_ptr: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    exponent: tl.tensor,
    FORMAT: tl.constexpr,
    WORDS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """out[token, row] = sum over groups of sum(x * code) / scale + sum(x) * min.

    A row is WORDS words of 32 bits. Inputs are float32 [token, code in its word, word]. A code
    becomes a float by being masked into the mantissa of 2^23, which is cheaper than converting it.
    `exponent` is TWO_TO_23: as an argument, it shares one instruction with the mask.
    A block's tokens are neighbouring programs, so that they find its codes in the cache.
    """
    BITS: tl.constexpr = FORMAT[0]
    PER_WORD: tl.constexpr = 32 // BITS
    GROUP_WORDS: tl.constexpr = FORMAT[2] // PER_WORD
    RUN: tl.constexpr = 1 if GROUP_WORDS % 2 else 2 if GROUP_WORDS % 4 else 4  # words of one scale
    token, block = tl.program_id(0) % tokens, tl.program_id(0) // tokens
    output = block.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row = tl.minimum(output, rows - 1)[:, None]
    inputs_ptr += token * (PER_WORD * WORDS)
    totals = tl.zeros((ROWS, WIDTH // RUN), tl.float32)
    for start in range(0, WORDS, WIDTH):
        word = start + tl.arange(0, WIDTH)[None, :]
        words = tl.load(words_ptr + row * WORDS + word, word < WORDS, other=0)
        sums, input_sums = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((1, WIDTH), tl.float32)
        for code in tl.static_range(PER_WORD):
            inputs = tl.load(inputs_ptr + code * WORDS + word, word < WORDS, other=0.0)
            input_sums += inputs
            sums += code_times(words, inputs, exponent, BITS * (code ^ (BITS == 4)), BITS)
        first = start + tl.arange(0, WIDTH // RUN)[None, :] * RUN
        group, exists = row * (WORDS // GROUP_WORDS) + first // GROUP_WORDS, first < WORDS
        step = 1.0 / tl.where(exists, load_floats(scales_ptr + group, exists), 1.0)
        low = step * -FORMAT[1] if mins_ptr is None else load_floats(mins_ptr + group, exists)
        totals += tl.sum(tl.reshape(sums, (ROWS, WIDTH // RUN, RUN)), 2) * step
        totals += tl.sum(tl.reshape(input_sums, (1, WIDTH // RUN, RUN)), 2) * low
    store_outputs(out_ptr + token * rows, bias_ptr, tl.sum(totals, 1), output, rows)


@triton.jit
def code_times(
    words: tl.tensor,
    inputs: tl.tensor,
    exponent: tl.tensor,
    FIRST: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """The code that starts at bit FIRST of each word, times its input."""
    PLACE: tl.constexpr = FIRST % 16
    masked = (words >> (FIRST - PLACE)) & (((1 << BITS) - 1) << PLACE)
    return (to_float(masked | exponent) - 2.0**23) * (inputs * (1.0 / (1 << PLACE)))


@triton.jit(do_not_specialize=["tokens"])
def multiply_decoded(
    inputs_ptr: tl.tensor,
    out_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    mins_ptr: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    FORMAT: tl.constexpr,
    INPUTS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The same for any layout, decoding in registers. TRANSPOSED weights are [inputs, outputs]."""
    token, block = tl.program_id(0) % tokens, tl.program_id(0) // tokens
    output = block.to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    totals = tl.zeros((OUTPUTS, WIDTH), tl.float32)
    for start in range(0, INPUTS, WIDTH):
        at = start + tl.arange(0, WIDTH)[None, :].to(tl.int64)
        exists = (output < outputs)[:, None] & (at < INPUTS)
        index = at * outputs + output[:, None] if TRANSPOSED else output[:, None] * INPUTS + at
        codes = tl.load(codes_ptr + index // (8 // FORMAT[0]), exists, other=0)
        if FORMAT[0] == 4:
            codes = tl.where(index % 2 == 0, codes >> 4, codes & 15)
        inputs = load_floats(inputs_ptr + token * INPUTS + at, at < INPUTS)
        totals += decode(codes, index, exists, scales_ptr, mins_ptr, FORMAT) * inputs
    store_outputs(out_ptr + token * outputs, bias_ptr, tl.sum(totals, 1), output, outputs)
