"""The moments' codecs. Values and codes are [rows, blocks, block_size], and scales
[rows, blocks, 1 or 2].
"""

import torch
from torch import Tensor

from dsquant.formats.state import SMALLEST_SIGNED_SCALE, SMALLEST_UNSIGNED, Codec
from dsquant.kernels.reference.floats import ONE, divide, high_bits, to_bits, to_float

NEAREST = 2**31  # as noise, rounds to the nearest level


def decode_signed(codec: Codec, codes: Tensor, scales: Tensor) -> Tensor:
    """A code's magnitude is the leading bits of the float 1 + |value| / scale: a mu-law curve."""
    codes = codes << (32 - codec.bits) >> (32 - codec.bits)  # two's complement
    level = to_float(ONE + (codes.abs() << (23 - codec.mantissa_bits))) - 1
    return level * codes.sign() * scales


def encode_signed(
    codec: Codec, values: Tensor, random: Tensor, error_scale: Tensor, tolerance: float
) -> tuple[Tensor, Tensor]:
    """Round without bias, but never add more than `tolerance * error_scale` to a magnitude.

    Without that limit a tiny moment beside a large one would now and then round up to many times
    its own gradients, and make its weight jump.
    """
    dropped = 23 - codec.mantissa_bits
    largest = values.abs().amax(-1, keepdim=True)
    alive = largest >= SMALLEST_SIGNED_SCALE
    scales = torch.where(alive, divide(largest, codec.top_level), 0)
    # Slightly too large, so that float error never drops a value on a level to the one below.
    inverse = torch.where(alive, divide(1 + 2**-21, scales), 0)
    level = values.abs() * inverse + 1
    rounded = to_bits(level) + high_bits(random, dropped)
    ceiling = to_bits((level + error_scale * (inverse * tolerance)).abs())
    magnitude = (torch.minimum(rounded, ceiling) - ONE) >> dropped
    codes = magnitude.clamp(max=(1 << (codec.bits - 1)) - 1) * values.sign().int()
    return codes & ((1 << codec.bits) - 1), scales


def _grid_step(codec: Codec, low: Tensor, high: Tensor) -> Tensor:
    return (high - low) // ((1 << codec.bits) - 2) + 1


def decode_unsigned(codec: Codec, codes: Tensor, scales: Tensor) -> Tensor:
    """Code 0 is zero. The rest step evenly through the floats' bits, nearly their logarithm."""
    low, high = to_bits(scales).split(1, -1)
    point = torch.minimum(low + (codes - 1) * _grid_step(codec, low, high), high)
    return torch.where(codes == 0, 0, to_float(point))


def encode_unsigned(codec: Codec, values: Tensor, random: Tensor) -> tuple[Tensor, Tensor]:
    """Round without bias in value. What is positive but below the grid rises to its low end."""
    bits = to_bits(values.abs())
    floor = int(to_bits(torch.tensor(SMALLEST_UNSIGNED, dtype=torch.float32, device="cpu")))
    largest = bits.amax(-1, keepdim=True)
    smallest = torch.where(bits == 0, largest, bits).amin(-1, keepdim=True)
    high = torch.where(largest == 0, 0, largest.clamp(min=floor))
    low = torch.maximum(smallest, high - (codec.octaves << 23)).clamp(min=floor).minimum(high)
    step = _grid_step(codec, low, high)

    raised = torch.maximum(bits, low)
    # Slightly too small, so that float error never picks a grid point above the value.
    index = ((raised - low).float() * divide(1 - 2**-22, step.float())).int()
    below = low + index * step
    gap = to_float(torch.minimum(below + step, high)) - to_float(below)
    uniform = high_bits(random, 23).float() * 2.0**-23
    up = to_float(raised) - to_float(below) > uniform * gap
    return torch.where(bits == 0, 0, index + 1 + up), to_float(torch.cat([low, high], -1))


def round_weight(values: Tensor, dtype: torch.dtype, random: Tensor) -> Tensor:
    """Round stochastically to a 16-bit float, so that small updates survive on average."""
    if dtype == torch.float32:
        return values
    dropped = 16 if dtype == torch.bfloat16 else 13
    magnitude = values.abs()
    # Float16's subnormals are spaced like its first normal octave, so round them there.
    offset = (magnitude < 2.0**-14) * 2.0**-14 if dtype == torch.float16 else 0.0
    bits = to_bits(magnitude + offset) + high_bits(random, dropped)
    rounded = to_float(bits >> dropped << dropped) - offset
    return torch.where(values.isnan(), values, rounded.copysign(values)).to(dtype)
