"""The moments' codecs. Values and codes are [rows, blocks, block_size], and scales
[rows, blocks, 1 or 2].
"""

import torch
from torch import Tensor

from dsquant.formats.state import (
    LOWER_OCTAVES,
    SAVED_PER_SPOILED,
    SMALLEST_SIGNED_SCALE,
    SMALLEST_UNSIGNED,
    UPPER_OCTAVES,
    Codec,
)
from dsquant.kernels.reference.floats import ONE, divide, high_bits, to_bits, to_float

NEAREST = 2**31  # as noise, rounds to the nearest level
OCTAVE = 1 << 23  # in a float's bits
_SPLIT_STEPS = LOWER_OCTAVES + 1 + UPPER_OCTAVES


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
    if codec.splits:
        start = torch.where(codes - 1 > LOWER_OCTAVES, high - _SPLIT_STEPS * OCTAVE, low)
        is_split = high - low > codec.octaves * OCTAVE
        point = torch.where(is_split, start + (codes - 1) * OCTAVE, point)
    return torch.where(codes == 0, 0, to_float(point))


def encode_unsigned(codec: Codec, values: Tensor, random: Tensor) -> tuple[Tensor, Tensor]:
    """Round without bias in value. What is positive but below the grid rises to its low end."""
    bits = to_bits(values.abs())
    floor = int(to_bits(torch.tensor(SMALLEST_UNSIGNED, dtype=torch.float32, device="cpu")))
    largest = bits.amax(-1, keepdim=True)
    smallest = torch.where(bits == 0, largest, bits).amin(-1, keepdim=True)
    high = torch.where(largest == 0, 0, largest.clamp(min=floor))
    smallest = smallest.clamp(min=floor)
    low = torch.maximum(smallest, high - codec.octaves * OCTAVE).minimum(high)
    step = _grid_step(codec, low, high)

    raised = torch.maximum(bits, low)
    # Slightly too small, so that float error never picks a grid point above the value.
    index = ((raised - low).float() * divide(1 - 2**-22, step.float())).int()
    below = low + index * step
    gap = to_float(torch.minimum(below + step, high)) - to_float(below)
    uniform = high_bits(random, 23).float() * 2.0**-23
    up = to_float(raised) - to_float(below) > uniform * gap
    codes = index + 1 + up
    if codec.splits and (smallest < low).any():
        is_split, split_low, split_codes = _split(codec, bits, uniform, smallest, high)
        codes, low = (
            torch.where(is_split, split_codes, codes),
            torch.where(is_split, split_low, low),
        )
    return torch.where(bits == 0, 0, codes), to_float(torch.cat([low, high], -1))


def _split(
    codec: Codec, bits: Tensor, uniform: Tensor, smallest: Tensor, high: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Whether each block is better off with two ranges, and its low end and its codes if it is.

    After a spike, one range would raise all the other values, and so stall their weights. Two are
    chosen if they hold far more of the values that one cannot than they raise of those that it can.
    """
    is_upper = bits > high - (codec.octaves - LOWER_OCTAVES) * OCTAVE
    largest_lower = torch.where(is_upper, 0, bits).amax(-1, keepdim=True)
    low = torch.maximum(smallest, largest_lower - LOWER_OCTAVES * OCTAVE)
    upper_low = high - UPPER_OCTAVES * OCTAVE
    saved = (bits >= low) & (bits < high - codec.octaves * OCTAVE)
    spoiled = is_upper & (bits < upper_low)
    is_split = saved.sum(-1, keepdim=True) > SAVED_PER_SPOILED * spoiled.sum(-1, keepdim=True)

    raised = torch.maximum(bits, torch.where(is_upper, upper_low, low))
    start = torch.where(is_upper, high - _SPLIT_STEPS * OCTAVE, low)
    index = (raised - start) >> 23
    below = to_float(start + index * OCTAVE)  # which is also the gap to the next point
    return is_split, low, index + 1 + (to_float(raised) - below > uniform * below)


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
