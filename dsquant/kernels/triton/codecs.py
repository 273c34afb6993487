"""Loading and storing a tile of blocks. kernels/reference/ explains the arithmetic.

Values have a tile's shape. A codec is the constant (bits, signed, mantissa bits, top level,
octaves). 16-bit floats are converted by hand, since rounding them is stochastic. Elements choose by
masks and minima rather than by tl.where, since a thread has 16 of them and 7 predicate registers.
"""

import triton
import triton.language as tl

from dsquant.kernels import formats
from dsquant.kernels.formats import Codec
from dsquant.kernels.triton.tiles import block_max, locate

ONE = tl.constexpr(0x3F800000)
NAN = tl.constexpr(0x7FC00000)
MAGNITUDE = tl.constexpr(0x7FFFFFFF)
SIGN = tl.constexpr(-(2**31))
SMALLEST_SIGNED_SCALE = tl.constexpr(formats.SMALLEST_SIGNED_SCALE)
SMALLEST_UNSIGNED = tl.constexpr(formats.SMALLEST_UNSIGNED)

CodecConstant = tuple[int, bool, int, float, int]


def constant(codec: Codec) -> CodecConstant:
    if not codec.quantized:
        return (32, codec.signed, 0, 0.0, 0)
    return (codec.bits, codec.signed, codec.mantissa_bits, codec.top_level, codec.octaves)


@triton.jit
def to_bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def to_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def to_word(values: tl.tensor) -> tl.tensor:
    return values.to(tl.uint32, bitcast=True)


@triton.jit
def high_bits(random: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return (random >> (32 - COUNT)).to(tl.int32)


@triton.jit
def load_floats(address: tl.tensor, tile: tl.tuple, TYPE: tl.constexpr) -> tl.tensor:
    if TYPE == tl.bfloat16:
        pointers, mask = locate(address, tile, tl.int16, False)
        values = to_float(tl.load(pointers, mask, other=0).to(tl.int32) << 16)
    else:
        pointers, mask = locate(address, tile, TYPE, False)
        values = tl.load(pointers, mask, other=0).to(tl.float32)
    return values


@triton.jit
def store_floats(
    address: tl.tensor, tile: tl.tuple, values: tl.tensor, random: tl.tensor, TYPE: tl.constexpr
) -> None:
    if TYPE == tl.float32:
        pointers, mask = locate(address, tile, tl.float32, False)
        tl.store(pointers, values, mask)
    else:
        bits = tl.minimum(to_bits(values) & MAGNITUDE, NAN)  # a NaN's payload could carry
        if TYPE == tl.bfloat16:
            half = (bits + high_bits(random, 16)) >> 16
        else:
            subnormal = bits < (113 << 23)
            lifted = to_bits(to_float(bits) + tl.where(subnormal, 2.0**-14, 0.0))
            half = (lifted - (112 << 23) + high_bits(random, 13)) >> 13
            half = tl.minimum(half - tl.where(subnormal, 1 << 10, 0), 0x7C00)
            half = tl.where(bits > 0x7F800000, 0x7E00, half)
        pointers, mask = locate(address, tile, tl.int16, False)
        tl.store(pointers, (half | ((to_bits(values) >> 16) & 0x8000)).to(tl.int16), mask)


@triton.jit
def grid_step(low: tl.tensor, high: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return (to_word(high - low) // ((1 << BITS) - 2)).to(tl.int32) + 1


@triton.jit
def load_moment(
    codes_address: tl.tensor, scales_address: tl.tensor, tile: tl.tuple, CODEC: tl.constexpr
) -> tl.tensor:
    BITS: tl.constexpr = CODEC[0]
    if BITS == 32:
        values = load_floats(codes_address, tile, tl.float32)
    else:
        block, present = tile[0], tile[1]
        scales_ptr = scales_address.to(tl.pointer_type(tl.float32))
        pointers, mask = locate(codes_address, tile, tl.int8 if CODEC[1] else tl.uint8, BITS == 4)
        codes = tl.load(pointers, mask, other=0).to(tl.int32)
        if BITS == 4:
            codes = tl.interleave((codes << 28) >> 28 if CODEC[1] else codes & 15, codes >> 4)
        if CODEC[1]:
            scale = tl.load(scales_ptr + block, present, other=0)
            level = to_float(tl.abs(codes) * (1 << (23 - CODEC[2])) + ONE) - 1.0
            values = to_float(to_bits(level * scale) | (codes & SIGN))
        else:
            low = to_bits(tl.load(scales_ptr + 2 * block, present, other=0))
            high = to_bits(tl.load(scales_ptr + 2 * block + 1, present, other=0))
            step = grid_step(low, high, BITS)
            point = tl.minimum(codes * step + (low - step), high)
            values = to_float(tl.minimum(to_word(point), to_word(-codes)))  # code 0 is zero
    return values


@triton.jit
def encode_signed(
    tile: tl.tuple,
    values: tl.tensor,
    random: tl.tensor,
    yardstick: tl.tensor,
    slack: tl.tensor,
    CODEC: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    BITS: tl.constexpr = CODEC[0]
    DROPPED: tl.constexpr = 23 - CODEC[2]
    largest = block_max(tl.abs(values), tile)
    alive = largest >= SMALLEST_SIGNED_SCALE
    scale = tl.div_rn(tl.where(alive, largest, 1.0), tl.full(largest.shape, CODEC[3], tl.float32))
    inverse = tl.div_rn(tl.full(largest.shape, 1 + 2**-21, tl.float32), scale)
    inverse = tl.where(alive, inverse, 0.0)
    level = tl.fma(tl.abs(values), inverse, 1.0)
    rounded = to_word(level) + (random >> (32 - DROPPED))
    # Compared as unsigned, so that a NaN of either sign sets no limit.
    ceiling = to_word(tl.fma(yardstick, inverse * slack, level))
    chosen = (tl.minimum(rounded, ceiling) >> DROPPED).to(tl.int32)
    magnitude = tl.minimum(chosen - (ONE >> DROPPED), (1 << (BITS - 1)) - 1)
    codes = magnitude * ((to_bits(values) >> 31) | 1)
    return codes, tl.where(alive, scale, 0.0)


@triton.jit
def encode_unsigned(
    tile: tl.tuple, values: tl.tensor, random: tl.tensor, CODEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Takes no negative zero: a rule yields none, and quantize removes them."""
    bits = to_bits(values)
    largest = block_max(bits, tile)
    smallest = -block_max(to_word(-bits), tile).to(tl.int32)  # of those that are not zero
    floor = to_bits(tl.full(largest.shape, SMALLEST_UNSIGNED, tl.float32))
    high = tl.where(largest == 0, 0, tl.maximum(largest, floor))
    low = tl.minimum(tl.maximum(tl.maximum(smallest, high - (CODEC[4] << 23)), floor), high)
    step = grid_step(low, high, CODEC[0])
    inverse = tl.div_rn(tl.full(step.shape, 1 - 2**-22, tl.float32), step.to(tl.float32))

    raised = tl.maximum(bits, low)
    index = ((raised - low).to(tl.float32) * inverse).to(tl.int32)
    below = low + index * step
    gap = to_float(tl.minimum(below + step, high)) - to_float(below)
    uniform = to_float(high_bits(random, 23) + ONE) - 1.0
    minus_up = to_bits(uniform * gap - (to_float(raised) - to_float(below))) >> 31
    return tl.minimum(index + 1 - minus_up, bits), to_float(low), to_float(high)


@triton.jit
def store_moment(
    codes_address: tl.tensor,
    scales_address: tl.tensor,
    tile: tl.tuple,
    values: tl.tensor,
    random: tl.tensor,
    yardstick: tl.tensor,
    slack: tl.tensor,
    CODEC: tl.constexpr,
) -> None:
    BITS: tl.constexpr = CODEC[0]
    if BITS == 32:
        store_floats(codes_address, tile, values, random, tl.float32)
    else:
        block, present = tile[0], tile[1]
        scales_ptr = scales_address.to(tl.pointer_type(tl.float32))
        if CODEC[1]:
            codes, scale = encode_signed(tile, values, random, yardstick, slack, CODEC)
            tl.store(scales_ptr + block, scale, present)
        else:
            codes, low, high = encode_unsigned(tile, values, random, CODEC)
            tl.store(scales_ptr + 2 * block, low, present)
            tl.store(scales_ptr + 2 * block + 1, high, present)
        if BITS == 4:
            even, odd = tl.split(
                tl.reshape(codes, (codes.shape[0], codes.shape[1], codes.shape[2] // 2, 2))
            )
            codes = (even & 15 if CODEC[1] else even) + odd * 16
        pointers, mask = locate(codes_address, tile, tl.uint8, BITS == 4)
        tl.store(pointers, codes.to(tl.uint8), mask)
