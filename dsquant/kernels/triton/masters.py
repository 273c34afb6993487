"""A tile of 16-bit weights with their corrections. See kernels/reference/masters.py."""

import triton
import triton.language as tl

from dsquant.kernels.triton.codecs import MAGNITUDE, NAN, SIGN, high_bits, to_bits, to_float
from dsquant.kernels.triton.tiles import locate

REBIAS = tl.constexpr((127 - 15) << 23)
FIRST_NORMAL = tl.constexpr(0x0400 << 16)
INFINITY = tl.constexpr(0x7C00 << 16)


@triton.jit
def load_master(
    addresses: tl.tuple, tile: tl.tuple, TYPE: tl.constexpr, CORRECTION: tl.constexpr
) -> tl.tensor:
    pointers, mask = locate(addresses[0], tile, tl.int16, False)
    half = tl.load(pointers, mask, other=0).to(tl.int32) << 16
    correction = tl.load(locate(addresses[1], tile, CORRECTION, False)[0], mask, other=0)
    wide = (half & MAGNITUDE) + (correction.to(tl.int32) << (16 - CORRECTION.primitive_bitwidth))
    wide = tl.maximum(wide, 0)
    if TYPE == tl.float16:
        normal = (wide >> 3) + tl.where(wide >= INFINITY, 2 * REBIAS, REBIAS)
        wide = tl.where(wide < FIRST_NORMAL, to_bits(wide.to(tl.float32) * 2.0**-40), normal)
    return to_float(wide | (half & SIGN))


@triton.jit
def store_master(
    addresses: tl.tuple,
    tile: tl.tuple,
    values: tl.tensor,
    random: tl.tensor,
    TYPE: tl.constexpr,
    CORRECTION: tl.constexpr,
) -> None:
    magnitude = to_bits(values) & MAGNITUDE
    wide = tl.minimum(magnitude, NAN)
    if TYPE == tl.float16:
        normal = tl.minimum(tl.maximum(wide - REBIAS, 0), INFINITY >> 3) << 3
        wide = tl.where(normal < FIRST_NORMAL, (to_float(wide) * 2.0**40).to(tl.int32), normal)
        wide = tl.where(magnitude > 0x7F800000, 0x7E00 << 16, wide)
    if CORRECTION == tl.int8:
        wide += high_bits(random, 8)
    pointers, mask = locate(addresses[0], tile, tl.int16, False)
    tl.store(pointers, (((wide + 0x8000) | (to_bits(values) & SIGN)) >> 16).to(tl.int16), mask)
    correction = (wide >> (16 - CORRECTION.primitive_bitwidth)).to(CORRECTION)
    tl.store(locate(addresses[1], tile, CORRECTION, False)[0], correction, mask)
