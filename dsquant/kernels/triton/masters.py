"""A tile's weights, between float32 and what is stored: a float32, a 16-bit float that is rounded
stochastically, or one with a correction. See kernels/reference/masters.py.
"""

import triton
import triton.language as tl

from dsquant.kernels.triton.primitives import (
    MAGNITUDE,
    NAN,
    NVIDIA,
    SIGN,
    high_bits,
    to_bits,
    to_float,
    to_word,
)
from dsquant.kernels.triton.tiles import unpack

REBIAS = tl.constexpr((127 - 15) << 23)
FIRST_NORMAL = tl.constexpr(0x0400 << 16)
INFINITY = tl.constexpr(0x7C00 << 16)


@triton.jit
def widen(words: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Floats of TYPE, as `tiles.load` gives them, in float32."""
    stored = unpack(words, TYPE.primitive_bitwidth)
    if TYPE == tl.float16:
        values = (stored >> 16).to(tl.uint16).to(TYPE, bitcast=True).to(tl.float32)
    else:
        values = to_float(stored & 0xFFFF0000 if TYPE == tl.bfloat16 else stored)
    return values


@triton.jit
def round_weight(values: tl.tensor, random: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if TYPE == tl.float32:
        stored = values
    elif TYPE == tl.bfloat16:
        bits = to_word(tl.minimum(to_bits(values), NAN))  # a NaN's payload could carry
        if not NVIDIA:  # whose arithmetic yields no negative NaN
            bits = tl.minimum(bits, NAN - SIGN)
        stored = ((bits + (random >> 16)) >> 16).to(tl.int16)
    else:
        bits = tl.minimum(to_bits(values) & MAGNITUDE, NAN)
        subnormal = bits < (113 << 23)
        lifted = to_bits(to_float(bits) + tl.where(subnormal, 2.0**-14, 0.0))
        half = (lifted - REBIAS + high_bits(random, 13)) >> 13
        half = tl.minimum(half - tl.where(subnormal, 1 << 10, 0), 0x7C00)
        half = tl.where(bits > 0x7F800000, 0x7E00, half)
        stored = (half | ((to_bits(values) >> 16) & 0x8000)).to(tl.int16)
    return stored


@triton.jit
def join(
    words: tl.tensor, correction_words: tl.tensor, TYPE: tl.constexpr, CORRECTION: tl.constexpr
) -> tl.tensor:
    BITS: tl.constexpr = CORRECTION.primitive_bitwidth
    half = to_bits(unpack(words, 16) & 0xFFFF0000)
    further = to_bits(unpack(correction_words, BITS)) >> (32 - BITS) << (16 - BITS)
    wide = tl.maximum((half & MAGNITUDE) + further, 0)
    if TYPE == tl.float16:
        normal = (wide >> 3) + tl.where(wide >= INFINITY, 2 * REBIAS, REBIAS)
        wide = tl.where(wide < FIRST_NORMAL, to_bits(wide.to(tl.float32) * 2.0**-40), normal)
    return to_float(wide | (half & SIGN))


@triton.jit
def split(
    values: tl.tensor, random: tl.tensor, TYPE: tl.constexpr, CORRECTION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    magnitude = to_bits(values) & MAGNITUDE
    wide = tl.minimum(magnitude, NAN)
    if TYPE == tl.float16:
        normal = tl.minimum(tl.maximum(wide - REBIAS, 0), INFINITY >> 3) << 3
        wide = tl.where(normal < FIRST_NORMAL, (to_float(wide) * 2.0**40).to(tl.int32), normal)
        wide = tl.where(magnitude > 0x7F800000, 0x7E00 << 16, wide)
    if CORRECTION == tl.int8:
        wide += high_bits(random, 8)
    stored = (((wide + 0x8000) | (to_bits(values) & SIGN)) >> 16).to(tl.int16)
    return stored, (wide >> (16 - CORRECTION.primitive_bitwidth)).to(CORRECTION)
