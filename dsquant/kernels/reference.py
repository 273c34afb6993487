"""The definition of all arithmetic, in plain PyTorch. It runs on any device, a chunk at a time.

The other backends perform the same float32 operations in the same order.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from dsquant.kernels import noise
from dsquant.kernels.formats import SMALLEST_SIGNED_SCALE, SMALLEST_UNSIGNED, Codec, Encoded, Layout
from dsquant.kernels.jobs import Job, Variant, regions
from dsquant.kernels.rules import Scalars

NAME = "reference"

ONE = 0x3F800000  # the bits of 1.0
NEAREST = 2**31  # as noise, rounds to the nearest level


def _bits(values: Tensor) -> Tensor:
    return values.view(torch.int32)


def _floats(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def _high_bits(random: Tensor, count: int) -> Tensor:
    return (random >> (32 - count)).int()


def _divide(a: Tensor | float, b: Tensor | float) -> Tensor:
    """One correctly rounded division. With a plain number PyTorch may use a reciprocal."""
    if not isinstance(a, Tensor):
        return torch.full_like(torch.as_tensor(b), a) / b
    return a / torch.full_like(a, float(b))


def _square_root(values: Tensor) -> Tensor:
    """Correctly rounded, which PyTorch's float32 root on a CPU is not."""
    return values.double().sqrt().float() if values.is_cpu else values.sqrt()


# Codecs. Values and codes are [rows, blocks, block_size], scales [rows, blocks, 1 or 2].


def decode_signed(codec: Codec, codes: Tensor, scales: Tensor) -> Tensor:
    """A code's magnitude is the leading bits of the float 1 + |value| / scale: a mu-law curve."""
    codes = codes << (32 - codec.bits) >> (32 - codec.bits)  # two's complement
    level = _floats(ONE + (codes.abs() << (23 - codec.mantissa_bits))) - 1
    return level * codes.sign() * scales


def encode_signed(
    codec: Codec, values: Tensor, random: Tensor, yardstick: Tensor, slack: float
) -> tuple[Tensor, Tensor]:
    """Round without bias, but never add more than `slack * yardstick` to a magnitude.

    Without that limit a tiny moment beside a large one would now and then round up to many times
    its own gradients, and kick its weight.
    """
    dropped = 23 - codec.mantissa_bits
    largest = values.abs().amax(-1, keepdim=True)
    alive = largest >= SMALLEST_SIGNED_SCALE
    scales = torch.where(alive, _divide(largest, codec.top_level), 0)
    # A little too large, so that a value on a level never drops to the one below.
    inverse = torch.where(alive, _divide(1 + 2**-21, scales), 0)
    level = values.abs() * inverse + 1
    rounded = _bits(level) + _high_bits(random, dropped)
    ceiling = _bits((level + yardstick * (inverse * slack)).abs())
    magnitude = (torch.minimum(rounded, ceiling) - ONE) >> dropped
    codes = magnitude.clamp(max=(1 << (codec.bits - 1)) - 1) * values.sign().int()
    return codes & ((1 << codec.bits) - 1), scales


def _grid_step(codec: Codec, low: Tensor, high: Tensor) -> Tensor:
    return (high - low) // ((1 << codec.bits) - 2) + 1


def decode_unsigned(codec: Codec, codes: Tensor, scales: Tensor) -> Tensor:
    """Code 0 is zero. The rest step evenly through the floats' bits, nearly their logarithm."""
    low, high = _bits(scales).split(1, -1)
    point = torch.minimum(low + (codes - 1) * _grid_step(codec, low, high), high)
    return torch.where(codes == 0, 0, _floats(point))


def encode_unsigned(codec: Codec, values: Tensor, random: Tensor) -> tuple[Tensor, Tensor]:
    """Round without bias in value. What is positive but below the grid rises to its low end."""
    bits = _bits(values.abs())
    floor = int(_bits(torch.tensor(SMALLEST_UNSIGNED, dtype=torch.float32, device="cpu")))
    largest = bits.amax(-1, keepdim=True)
    smallest = torch.where(bits == 0, largest, bits).amin(-1, keepdim=True)
    high = torch.where(largest == 0, 0, largest.clamp(min=floor))
    low = torch.maximum(smallest, high - (codec.octaves << 23)).clamp(min=floor).minimum(high)
    step = _grid_step(codec, low, high)

    raised = torch.maximum(bits, low)
    # A little too small, so that the index never passes the value.
    index = ((raised - low).float() * _divide(1 - 2**-22, step.float())).int()
    below = low + index * step
    gap = _floats(torch.minimum(below + step, high)) - _floats(below)
    uniform = _high_bits(random, 23).float() * 2.0**-23
    up = _floats(raised) - _floats(below) > uniform * gap
    return torch.where(bits == 0, 0, index + 1 + up), _floats(torch.cat([low, high], -1))


def round_weight(values: Tensor, dtype: torch.dtype, random: Tensor) -> Tensor:
    """Round stochastically to a 16-bit float, so that small updates survive on average."""
    if dtype == torch.float32:
        return values
    dropped = 16 if dtype == torch.bfloat16 else 13
    magnitude = values.abs()
    # Float16's subnormals are spaced like its first normal octave, so round them there.
    offset = (magnitude < 2.0**-14) * 2.0**-14 if dtype == torch.float16 else 0.0
    bits = _bits(magnitude + offset) + _high_bits(random, dropped)
    rounded = _floats(bits >> dropped << dropped) - offset
    return torch.where(values.isnan(), values, rounded.copysign(values)).to(dtype)


# Rules. Each returns the gradient that it used, the new weight, the new moments, and for each
# moment the yardstick of its rounding slack.

RuleResult = tuple[Tensor, Tensor, list[Tensor], list[Tensor]]


def adamw(s: Scalars, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> RuleResult:
    mean = moments[0] + (grad - moments[0]) * s.rate1
    square = moments[1] * s.beta2 + grad * grad * s.rate2
    # A gradient whose square underflows must still leave a second moment beside the first.
    square = torch.maximum(square, grad.abs().clamp(max=SMALLEST_UNSIGNED))
    denominator = _square_root(square) * s.unbias2 + s.eps
    weight = weight * s.decay - mean * s.step1 / denominator
    return grad, weight, [mean, square], [denominator, denominator]


def adam(s: Scalars, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> RuleResult:
    return adamw(s, weight, grad + weight * s.l2, moments)


def ademamix(s: Scalars, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> RuleResult:
    grad, weight, (mean, square), (denominator, _) = adamw(s, weight, grad, moments)
    slow = moments[2] + (grad - moments[2]) * s.rate3
    weight = weight - slow * s.step3 / denominator
    # The slack is small, so a steady gradient's average, whose levels are wide, adds its own size.
    yardstick = denominator + slow.abs() * s.own_size3
    return grad, weight, [mean, square, slow], [denominator, denominator, yardstick]


RULES: dict[str, Callable[[Scalars, Tensor, Tensor, list[Tensor]], RuleResult]] = {
    rule.__name__: rule for rule in (adamw, adam, ademamix)
}


# Storage. A region's values are [rows, cols].


def _to_blocks(matrix: Tensor, layout: Layout) -> Tensor:
    padding = layout.blocks_per_row * layout.block_size - matrix.shape[1]
    return pad(matrix, (0, padding)).view(layout.rows, -1, layout.block_size)


def _load(encoded: Encoded) -> Tensor:
    codec, layout, codes, scales = encoded
    if not codec.quantized:
        return codes
    if codec.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
    decode = decode_signed if codec.signed else decode_unsigned
    return decode(codec, _to_blocks(codes.int(), layout), scales).flatten(1)[:, : layout.cols]


def _store(values: Tensor, random: Tensor, yardstick: Tensor, slack: float, out: Encoded) -> None:
    codec, layout = out.codec, out.layout
    if not codec.quantized:
        out.codes.copy_(values)
        return
    values, random = _to_blocks(values, layout), _to_blocks(random, layout)
    if codec.signed:
        codes, scales = encode_signed(codec, values, random, _to_blocks(yardstick, layout), slack)
    else:
        codes, scales = encode_unsigned(codec, values, random)
    codes = codes.flatten(1)
    if codec.bits == 4:
        codes = codes[:, 0::2] | (codes[:, 1::2] << 4)
    out.codes.copy_(codes[:, : out.codes.shape[1]])
    out.scales.copy_(scales)


def noise_streams(job: Job, step_seed: int) -> list[Tensor]:
    """32 random bits per element, as int64: one tensor for the weight, then one per moment."""
    device = job.weight.device
    rows = torch.arange(job.layout.rows, device=device)[:, None]
    index = job.origin + rows * job.row_stride + torch.arange(job.layout.cols, device=device)
    seed = (step_seed ^ job.key) * noise.SEED_MULTIPLIER & noise.MASK
    words = (seed + index * noise.INDEX_MULTIPLIER) & noise.MASK
    words ^= words >> 15
    return [words * factor & noise.MASK for factor in noise.STREAM_MULTIPLIERS]


def quantize(values: Tensor, out: Encoded) -> None:
    for region in regions(out.layout):
        start, stop = region.span_in(out.layout)
        part = values.view(-1)[start:stop].view(region.rows, region.cols)
        nearest = torch.full_like(part, NEAREST, dtype=torch.int64)
        _store(part, nearest, torch.ones_like(part), torch.inf, out.region(region))


def dequantize(encoded: Encoded, out: Tensor) -> None:
    for region in regions(encoded.layout):
        start, stop = region.span_in(encoded.layout)
        out.view(-1)[start:stop] = _load(encoded.region(region)).flatten()


def update(variant: Variant, scalars: Scalars, step_seed: int, jobs: Sequence[Job]) -> None:
    for job in jobs:
        for region in regions(job.layout):
            start, stop = region.span_in(job.layout)
            weight, grad = (
                tensor.view(-1)[start:stop].view(region.rows, region.cols)
                for tensor in (job.weight, job.grad)
            )
            _update_region(variant, scalars, step_seed, job.region(region, weight, grad))


def _update_region(variant: Variant, scalars: Scalars, step_seed: int, job: Job) -> None:
    grad, weight, moments, yardsticks = RULES[variant.rule.name](
        scalars,
        job.weight.float(),
        job.grad.float() * scalars.grad_sign,
        [_load(moment) for moment in job.moments],
    )
    # A gradient that is not finite shows in its own weight and harms no neighbour's scale.
    finite = (grad * grad).isfinite()
    weight_noise, *moment_noise = noise_streams(job, step_seed)
    weight = torch.where(finite, weight, torch.nan)
    job.weight.copy_(round_weight(weight, variant.weight_dtype, weight_noise))
    slacks = (scalars.slack1, scalars.slack2, scalars.slack3)
    for k, out in enumerate(job.moments):
        _store(torch.where(finite, moments[k], 0), moment_noise[k], yardsticks[k], slacks[k], out)
