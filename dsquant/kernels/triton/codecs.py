"""Decoding and encoding a tile's moments. kernels/reference/codecs.py explains the arithmetic.

A codec is the constant (bits, signed, mantissa bits, top level, octaves). The step of 16-bit
weights is bound by the instructions here, so count them with benchmarks/step_instructions.py after
any change.
"""

import triton
import triton.language as tl

from dsquant.formats import state
from dsquant.formats.state import Codec
from dsquant.kernels.triton.primitives import (
    ONE,
    SIGN,
    WHOLE_NUMBERS,
    divide,
    floor_of_product,
    fused,
    high_bits,
    move_byte,
    to_bits,
    to_float,
    to_word,
)
from dsquant.kernels.triton.tiles import PER_THREAD, Tile, block_extreme, block_sum, unpack

SMALLEST_SIGNED_SCALE = tl.constexpr(state.SMALLEST_SIGNED_SCALE)
SMALLEST_UNSIGNED = tl.constexpr(state.SMALLEST_UNSIGNED)
OCTAVE = tl.constexpr(1 << 23)
LOWER_OCTAVES = tl.constexpr(state.LOWER_OCTAVES)
UPPER_OCTAVES = tl.constexpr(state.UPPER_OCTAVES)
SAVED_PER_SPOILED = tl.constexpr(state.SAVED_PER_SPOILED)
SPLIT_STEPS = tl.constexpr(state.LOWER_OCTAVES + 1 + state.UPPER_OCTAVES)

CodecConstant = tuple[int, bool, int, float, int]


def constant(codec: Codec) -> CodecConstant:
    if not codec.quantized:
        return (32, codec.signed, 0, 0.0, 0)
    return (codec.bits, codec.signed, codec.mantissa_bits, codec.top_level, codec.octaves)


@triton.jit
def _scales_ptr(address: tl.tensor, tile: Tile, CODEC: tl.constexpr) -> tl.tensor:
    return address.to(tl.pointer_type(tl.float32)) + tile.block.to(tl.int64) * (2 - CODEC[1])


@triton.jit
def load_scales(address: tl.tensor, tile: Tile, CODEC: tl.constexpr) -> tl.tuple:
    scales: tl.tuple = ()
    if CODEC[0] != 32:
        for k in tl.static_range(2 - CODEC[1]):
            scales += (tl.load(_scales_ptr(address, tile, CODEC) + k),)
    return scales


@triton.jit
def store_scales(address: tl.tensor, tile: Tile, scales: tl.tuple, CODEC: tl.constexpr) -> None:
    """Needs no barrier: a new scale depends on every thread having read the old one."""
    for k in tl.static_range(len(scales)):
        tl.store(_scales_ptr(address, tile, CODEC) + k, scales[k], tile.leader)


@triton.jit
def _unpack_codes(words: tl.tensor, CODEC: tl.constexpr) -> tl.tensor:
    """Each code alone in a word: in the high bits if it is signed, and else in the low ones."""
    BYTES: tl.constexpr = PER_THREAD * CODEC[0] // 8 // (words.shape[0] * words.shape[1])
    words = words[:, :, None, None, :]
    if CODEC[0] == 4:
        odd = tl.arange(0, 2).to(tl.uint32)[:, None]
        words = words << 4 - 4 * odd & 0xF0F0F0F0 if CODEC[1] else words >> 4 * odd & 0x0F0F0F0F
    codes = move_byte(words, tl.arange(0, BYTES)[:, None, None], 3 if CODEC[1] else 0)
    return tl.reshape(codes, (PER_THREAD, words.shape[4]))


@triton.jit
def _pack_codes(codes: tl.tensor, CODEC: tl.constexpr) -> tl.tensor:
    """As bytes. Only the low bits of a signed code count."""
    if CODEC[0] == 4:
        pairs = tl.reshape(codes, (PER_THREAD // 2, 2, codes.shape[1]))
        even, odd = tl.split(tl.permute(pairs, (0, 2, 1)))
        codes = (even & 15 if CODEC[1] else even) + odd * 16
    return codes.to(tl.uint8)


@triton.jit
def _grid_step(low: tl.tensor, high: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    STEPS: tl.constexpr = (1 << BITS) - 2
    return to_bits(to_word(high - low + STEPS) // STEPS)


@triton.jit
def decode(words: tl.tensor, scales: tl.tuple, CODEC: tl.constexpr) -> tl.tensor:
    BITS: tl.constexpr = CODEC[0]
    if BITS == 32:
        values = to_float(unpack(words, BITS))
    elif CODEC[1]:
        codes = _unpack_codes(words, CODEC)
        level = to_float((to_word(tl.abs(codes)) >> (9 + CODEC[2] - BITS)) + ONE)
        values = to_float(to_bits(fused(level, scales[0], -scales[0])) | (codes & SIGN))
    else:
        codes, low, high = _unpack_codes(words, CODEC), to_bits(scales[0]), to_bits(scales[1])
        step = _grid_step(low, high, BITS)
        point = to_word(codes * step + (low - step))
        if BITS == 4:  # noqa: SIM102
            if tl.max(high - low, 0) > CODEC[4] * OCTAVE:  # which few tiles do
                start = tl.where(codes > LOWER_OCTAVES + 1, high - SPLIT_STEPS * OCTAVE, low)
                split_point = to_word(start + (codes - 1) * OCTAVE)
                point = tl.where(high - low > CODEC[4] * OCTAVE, split_point, point)
        # Gives 0 for code 0. Any other code, negated and read as unsigned, exceeds every point.
        values = to_float(tl.minimum(tl.minimum(point, to_word(-codes)), to_word(high)))
    return values


@triton.jit
def _encode_signed(
    tile: Tile,
    values: tl.tensor,
    random: tl.tensor,
    error_scale: tl.tensor,
    tolerance: tl.tensor,
    CODEC: tl.constexpr,
) -> tl.tuple:
    """Levels start at 2.0, not 1.0: its shifted bits end in zeros, which saves a subtraction."""
    DROPPED: tl.constexpr = 23 - CODEC[2]
    TOP: tl.constexpr = 0x40000000 + ((1 << (CODEC[0] - 1)) - 1 << DROPPED)
    largest = block_extreme(tl.abs(values), tile, True)
    alive = largest >= SMALLEST_SIGNED_SCALE
    scale = divide(largest, tl.full(largest.shape, CODEC[3], tl.float32))
    inverse = tl.where(alive, divide(tl.full(largest.shape, 2 + 2**-20, tl.float32), scale), 0.0)
    level = tl.fma(tl.abs(values), inverse, 2.0)
    rounded = to_word(level) + (random >> (32 - DROPPED))
    # Compared as unsigned, so that a NaN of either sign sets no limit.
    ceiling = to_word(tl.fma(error_scale, inverse * tolerance, level))
    chosen = tl.minimum(tl.minimum(rounded, ceiling), TOP)
    magnitude = to_bits(chosen >> DROPPED)
    negative = to_bits(values) >> 31
    codes = (magnitude + negative) ^ negative
    scale = tl.where(alive, scale, 0.0)
    stored = fused(to_float(chosen & (1 << 32) - (1 << DROPPED)), 0.5 * scale, -scale)
    return _pack_codes(codes, CODEC), (scale,), stored


@triton.jit
def _split(
    tile: Tile,
    bits: tl.tensor,
    random: tl.tensor,
    smallest: tl.tensor,
    high: tl.tensor,
    OCTAVES: tl.constexpr,
) -> tl.tuple:
    """Whether each block is better off with two ranges, and its low end and its codes if it is."""
    is_upper = bits > high - (OCTAVES - LOWER_OCTAVES) * OCTAVE
    largest_lower = block_extreme(tl.where(is_upper, 0, bits), tile, True)
    low = tl.maximum(smallest, largest_lower - LOWER_OCTAVES * OCTAVE)
    upper_low = high - UPPER_OCTAVES * OCTAVE
    saved = (bits >= low) & (bits < high - OCTAVES * OCTAVE)
    spoiled = is_upper & (bits < upper_low)
    is_split = block_sum(tl.where(spoiled, -SAVED_PER_SPOILED, saved.to(tl.int32)), tile) > 0

    raised = tl.maximum(bits, tl.where(is_upper, upper_low, low))
    start = tl.where(is_upper, high - SPLIT_STEPS * OCTAVE, low)
    index = (raised - start) >> 23
    below = to_float(start + index * OCTAVE)
    up = to_float(raised) - below > _uniform(random) * below
    return is_split, low, index + 1 + up.to(tl.int32)


@triton.jit
def _uniform(random: tl.tensor) -> tl.tensor:
    return to_float(high_bits(random, 23) + ONE) - 1.0


@triton.jit
def _encode_unsigned(
    tile: Tile, values: tl.tensor, random: tl.tensor, CODEC: tl.constexpr
) -> tl.tuple:
    """Assumes no negative zeros: the rules produce none, and quantize removes them."""
    bits = to_bits(values)
    largest = block_extreme(bits, tile, True)
    smallest = to_bits(block_extreme(to_word(bits - 1), tile, False)) + 1  # nonzero
    floor = to_bits(tl.full(largest.shape, SMALLEST_UNSIGNED, tl.float32))
    high = tl.where(largest == 0, 0, tl.maximum(largest, floor))
    smallest = tl.maximum(smallest, floor)
    low = tl.minimum(tl.maximum(smallest, high - CODEC[4] * OCTAVE), high)
    step = _grid_step(low, high, CODEC[0])
    inverse = divide(tl.full(step.shape, 1 - 2**-22, tl.float32), step.to(tl.float32))

    index = floor_of_product(tl.maximum(bits - low, 0).to(tl.float32), inverse)
    below = index * step + (low - WHOLE_NUMBERS * step)
    gap = to_float(tl.minimum(below + step, high)) - to_float(below)
    up = to_bits(to_word(tl.fma(_uniform(random), gap, to_float(below) - values)) >> 31)
    codes = tl.minimum(index + up + (1 - WHOLE_NUMBERS), bits)
    if CODEC[0] == 4:  # noqa: SIM102
        if tl.max(low - smallest, 0) > 0:
            is_split, split_low, split_codes = _split(tile, bits, random, smallest, high, CODEC[4])
            codes = tl.where(is_split, tl.minimum(split_codes, bits), codes)
            low = tl.where(is_split, split_low, low)
    return _pack_codes(codes, CODEC), (to_float(low), to_float(high)), values


@triton.jit
def encode(
    tile: Tile,
    values: tl.tensor,
    random: tl.tensor,
    error_scale: tl.tensor,
    tolerance: tl.tensor,
    CODEC: tl.constexpr,
) -> tl.tuple:
    """The codes' bytes and the scales, or at 32 bits the values and no scales. Then, of signed
    codes, the magnitudes that they stand for."""
    if CODEC[0] == 32:
        encoded = values, (), values
    elif CODEC[1]:
        encoded = _encode_signed(tile, values, random, error_scale, tolerance, CODEC)
    else:
        encoded = _encode_unsigned(tile, values, random, CODEC)
    return encoded
