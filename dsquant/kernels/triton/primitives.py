"""A float32's bits, and the operations that a GPU and the interpreter spell differently."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

ONE = tl.constexpr(0x3F800000)
NAN = tl.constexpr(0x7FC00000)
MAGNITUDE = tl.constexpr(0x7FFFFFFF)
SIGN = tl.constexpr(-(2**31))
WHOLE_NUMBERS = tl.constexpr(0x4B000000)  # the bits of 2.0**23, from where floats count in ones

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
NVIDIA = tl.constexpr(not INTERPRETED.value and not torch.version.hip)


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
def fused(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c where the product must not be rounded, which the interpreter's tl.fma does."""
    return (a.to(tl.float64) * b + c).to(tl.float32) if INTERPRETED else tl.fma(a, b, c)


@triton.jit
def quotient(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    """Within two units in the last place. `/` spends five more instructions on the range's ends."""
    return (
        numerator / denominator if INTERPRETED else libdevice.fast_dividef(numerator, denominator)
    )


@triton.jit
def divide(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    """The quotient after one Newton step: tl.div_rn, without its branch for the range's ends."""
    reciprocal = quotient(tl.full(denominator.shape, 1.0, tl.float32), denominator)
    estimate = numerator * reciprocal
    return fused(fused(-estimate, denominator, numerator), reciprocal, estimate)


@triton.jit
def floor_of_product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """WHOLE_NUMBERS + floor(a * b), for products from 0 to 2**23."""
    if NVIDIA:
        whole = to_bits(libdevice.fma_rz(a, b, 2.0**23))
    else:
        whole = (a * b).to(tl.int32) + WHOLE_NUMBERS
    return whole


@triton.jit
def move_byte(words: tl.tensor, source: tl.tensor, TARGET: tl.constexpr) -> tl.tensor:
    """Byte `source` of each word as byte TARGET, among zeros."""
    if NVIDIA:  # one instruction, where the compiler would choose two
        selector = (0x4444 - (4 << 4 * TARGET)) + (source << 4 * TARGET)
        moved = libdevice.byte_perm(to_bits(words), 0, selector)
    else:
        moved = (to_bits(words) >> 8 * source & 255) << 8 * TARGET
    return moved


@triton.jit
def any_has_bit(words: tl.tensor, BIT: tl.constexpr) -> tl.tensor:
    """For a tile's [16, threads] words. The interpreter's reduce_or is a loop in Python."""
    own = tl.max(words & 1 << BIT, 0) if INTERPRETED else tl.reduce_or(words, 0) & 1 << BIT
    return tl.max(own, 0) != 0
