"""A 16-bit weight and its correction, which together make a master weight of 24 or 32 bits.

Both are parts of one "wide" magnitude: the 16-bit float's bits, followed by 16 more bits of
fraction. For bfloat16 that is the float32 itself. The weight is the nearest 16-bit float, so the
correction is signed.
"""

import torch
from torch import Tensor

from dsquant.formats.state import CORRECTION_DTYPES
from dsquant.kernels.reference.floats import high_bits, to_bits, to_float

_NAN = 0x7FC00000
_SIGN = -(2**31)
# Float16: the distance between the exponents' biases, and landmarks as wide magnitudes.
_REBIAS = (127 - 15) << 23
_FIRST_NORMAL, _INFINITY, _HALF_NAN = 0x0400 << 16, 0x7C00 << 16, 0x7E00 << 16


def join(weight: Tensor, correction: Tensor) -> Tensor:
    half = weight.view(torch.int16).int() << 16
    wide = (half & ~_SIGN) + (correction.int() << (16 - 8 * correction.element_size()))
    wide = wide.clamp(min=0)  # the weight may have been set to zero since
    if weight.dtype == torch.float16:
        normal = (wide >> 3) + _REBIAS + (wide >= _INFINITY).int() * _REBIAS
        wide = torch.where(wide < _FIRST_NORMAL, to_bits(wide.float() * 2.0**-40), normal)
    return to_float(wide | (half & _SIGN))


def split(values: Tensor, dtype: torch.dtype, bits: int, random: Tensor) -> tuple[Tensor, Tensor]:
    """At 24 bits, what is cut off rounds the correction stochastically."""
    wide = torch.where(values.isnan(), _NAN, to_bits(values) & ~_SIGN)
    if dtype == torch.float16:
        normal = (wide - _REBIAS).clamp(0, _INFINITY >> 3) << 3
        subnormal = (to_float(wide) * 2.0**40).int()
        wide = torch.where(normal < _FIRST_NORMAL, subnormal, normal)
        wide = torch.where(values.isnan(), _HALF_NAN, wide)
    if bits == 24:
        wide = wide + high_bits(random, 8)
    half = ((wide + 0x8000) | (to_bits(values) & _SIGN)) >> 16
    correction = (wide << 16) >> (48 - bits)
    return half.short().view(dtype), correction.to(CORRECTION_DTYPES[bits])
