"""The definition of all arithmetic, in plain PyTorch. It runs on any device, a chunk at a time.

The other backends perform the same float32 operations in the same order.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from dsquant.formats.state import Encoded, Layout
from dsquant.kernels import noise
from dsquant.kernels.jobs import Job, Variant, regions
from dsquant.kernels.reference import masters
from dsquant.kernels.reference.codecs import (
    NEAREST,
    decode_signed,
    decode_unsigned,
    encode_signed,
    encode_unsigned,
    round_weight,
)
from dsquant.kernels.reference.rules import RULES, settle
from dsquant.kernels.rules import Scalars

NAME = "reference"


def _to_blocks(matrix: Tensor, layout: Layout) -> Tensor:
    padding = layout.blocks_per_row * layout.block_size - matrix.shape[1]
    return pad(matrix, (0, padding)).view(layout.rows, -1, layout.block_size)


def _load(encoded: Encoded) -> Tensor:
    """The values, as [rows, cols]."""
    codec, layout, codes, scales = encoded
    if not codec.quantized:
        return codes
    if codec.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
    decode = decode_signed if codec.signed else decode_unsigned
    return decode(codec, _to_blocks(codes.int(), layout), scales).flatten(1)[:, : layout.cols]


def _store(
    values: Tensor, random: Tensor, error_scale: Tensor, tolerance: float, out: Encoded
) -> None:
    codec, layout = out.codec, out.layout
    if not codec.quantized:
        out.codes.copy_(values)
        return
    values, random = _to_blocks(values, layout), _to_blocks(random, layout)
    if codec.signed:
        error_scale = _to_blocks(error_scale, layout)
        codes, scales = encode_signed(codec, values, random, error_scale, tolerance)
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
    grad, weight, moments, error_scales = RULES[variant.rule.name](
        scalars,
        job.weight.float() if job.correction is None else masters.join(job.weight, job.correction),
        job.grad.float() * scalars.grad_sign,
        [_load(moment) for moment in job.moments],
    )
    # A gradient that is not finite makes its weight NaN. If its square is not finite, its moments
    # store zero, so that the block's scale stays usable.
    kept = (grad * grad).isfinite()
    weight_noise, *moment_noise = noise_streams(job, step_seed)
    moments = [torch.where(kept, moment, 0) for moment in moments]
    tolerances = (scalars.first_tolerance, scalars.second_tolerance, scalars.third_tolerance)
    for k, out in enumerate(job.moments):
        _store(moments[k], moment_noise[k], error_scales[k], tolerances[k], out)
    if variant.settles:
        weight = settle(scalars, weight, moments[0], _load(job.moments[0]), error_scales[0])
    weight = torch.where(grad.isfinite(), weight, torch.nan)
    if job.correction is None:
        job.weight.copy_(round_weight(weight, variant.weight_dtype, weight_noise))
    else:
        parts = masters.split(weight, variant.weight_dtype, variant.master_bits, weight_noise)
        job.weight.copy_(parts[0])
        job.correction.copy_(parts[1])
    if job.copy is not None:
        job.copy.copy_(job.weight)
