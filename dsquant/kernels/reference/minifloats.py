"""The definition of MXFP4, NVFP4 and MXFP8, a few rows at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dsquant.formats.minifloats import (
    E4M3,
    QUEST_FACTOR,
    SCALE_FLOOR,
    BlockCodec,
    Minifloat,
    Scaling,
)
from dsquant.kernels.minifloats import Operands
from dsquant.kernels.reference.floats import divide, square_root, to_bits, to_float

_CHUNK_ELEMENTS = 1 << 18
_MAGNITUDE = 0x7FFFFFFF


def encode(values: Tensor, kind: Minifloat, ties_to_even: bool) -> Tensor:
    """The nearest code, saturating."""
    magnitude = to_bits(values.abs().nan_to_num(kind.largest).clamp(max=kind.largest))
    octave = (magnitude >> 23) - (127 + kind.min_exponent)  # negative where the code is subnormal
    dropped = (23 - kind.mantissa_bits - octave.clamp(max=0)).clamp(max=25)
    significand = magnitude & 0x7FFFFF | 0x800000
    odd = significand >> dropped & 1 if ties_to_even else 0
    rounded = (significand + (1 << dropped - 1) - 1 + odd) >> dropped
    sign = (to_bits(values) >> 31 & 1) << kind.bits - 1
    return rounded + (octave.clamp(min=0) << kind.mantissa_bits) | sign


def decode(codes: Tensor, kind: Minifloat) -> Tensor:
    magnitude = codes & (1 << kind.bits - 1) - 1
    normal = to_float((magnitude << 23 - kind.mantissa_bits) + (126 + kind.min_exponent << 23))
    # A subnormal code has no leading one, and the exponent of the next octave.
    values = torch.minimum(normal, normal + normal - 2.0**kind.min_exponent)
    values = torch.where(values > kind.largest, torch.nan, values)
    return torch.where(codes != magnitude, -values, values)


def rotate(values: Tensor, rotation: Tensor) -> Tensor:
    """Term by term, since a matrix product sums in an order of its own."""
    groups = values.reshape(-1, len(rotation))
    total = groups[:, :1] * rotation[0]
    for index in range(1, len(rotation)):
        total += groups[:, index, None] * rotation[index]
    return total.view(values.shape)


def _sum(blocks: Tensor) -> Tensor:
    """The second half onto the first, until one is left."""
    while blocks.shape[-1] > 1:
        blocks = torch.add(*blocks.chunk(2, -1))
    return blocks


def _scale_bytes(blocks: Tensor, global_scale: Tensor, codec: BlockCodec) -> Tensor:
    size = to_float((to_bits(blocks) & _MAGNITUDE).amax(-1, keepdim=True))
    if codec.scaling == Scaling.QUEST:
        mean = _sum(blocks) * (1 / codec.block)
        variance = _sum(blocks * blocks) * (1 / codec.block) - mean * mean
        size = square_root(variance.clamp(min=0)) * QUEST_FACTOR
    least, _, nan = codec.scale_bytes
    if codec.scaling == Scaling.NV:
        found = encode(divide(global_scale * size, codec.element.largest), E4M3, True)
    elif codec.scaling == Scaling.MX:
        exponent = ((to_bits(size) >> 23) - codec.headroom).clamp(min=least)
        found = torch.where(size == 0, 127, exponent)
    else:
        found = to_bits(size + SCALE_FLOOR) >> 23
    return torch.where(size.isfinite(), found, nan)


def _scale(scale_bytes: Tensor, codec: BlockCodec) -> Tensor:
    if codec.scaling == Scaling.NV:
        return decode(scale_bytes, E4M3)
    power = to_float((scale_bytes << 23).clamp(min=1 << 22))  # 2^-127 is subnormal
    return torch.where(scale_bytes == 0xFF, torch.nan, power)


def _round(
    blocks: Tensor, scale_bytes: Tensor, global_scale: Tensor, codec: BlockCodec
) -> tuple[Tensor, Tensor, Tensor]:
    """The scaled values, their codes, and what those decode to."""
    scale = _scale(scale_bytes, codec)
    scaled = torch.where(scale > 0, blocks * (global_scale / scale), 0.0)
    codes = encode(scaled, codec.element, codec.ties_to_even)
    return scaled, codes, decode(codes, codec.element) * (scale / global_scale)


def _search(
    blocks: Tensor,
    first: Tensor,
    global_scale: Tensor,
    importance: Tensor | None,
    codec: BlockCodec,
) -> Tensor:
    """The scale of least error: `first` unless another is better, and then the smallest such."""

    def error(candidate: Tensor) -> Tensor:
        difference = _round(blocks, candidate, global_scale, codec)[2] - blocks
        squares = difference * difference
        return _sum(squares if importance is None else squares * importance.view(-1, codec.block))

    best, least_error = first, error(first)
    for offset in range(-codec.below, codec.above + 1):
        candidate = (first + offset).clamp(*codec.scale_bytes[:2])
        its_error = error(candidate)
        better = its_error < least_error
        best, least_error = candidate.where(better, best), its_error.where(better, least_error)
    return best


def _chunks(matrix: Tensor, global_scale: Tensor) -> Iterator[tuple[slice, Tensor]]:
    step = max(1, _CHUNK_ELEMENTS // matrix.shape[1])
    for start in range(0, len(matrix), step):
        rows = slice(start, start + step)
        yield rows, global_scale.expand(len(matrix))[rows, None, None]


def quantize(codec: BlockCodec, on: Operands) -> None:
    assert on.values is not None
    for rows, global_scale in _chunks(on.values, on.global_scale):
        values = on.values[rows].float()
        rotated = values if on.rotation is None else rotate(values, on.rotation)
        blocks = rotated.unflatten(1, (-1, codec.block))
        scale_bytes = _scale_bytes(blocks, global_scale, codec)
        if codec.below or codec.above:
            scale_bytes = _search(blocks, scale_bytes, global_scale, on.importance, codec)
        scaled, codes, decoded = (
            part.flatten(1) for part in _round(blocks, scale_bytes, global_scale, codec)
        )
        if on.codes is not None and on.scales is not None:
            four_bits = codec.element.bits == 4
            on.codes[rows] = codes[:, ::2] | codes[:, 1::2] << 4 if four_bits else codes
            on.scales[rows] = scale_bytes.flatten(1)
        if on.decoded is not None:
            on.decoded[rows] = decoded
        if on.unclipped is not None:
            on.unclipped[rows] = scaled.abs() < codec.element.largest


def dequantize(codec: BlockCodec, on: Operands) -> None:
    assert on.codes is not None
    assert on.scales is not None
    assert on.decoded is not None
    for rows, global_scale in _chunks(on.decoded, on.global_scale):
        codes = on.codes[rows].int()
        if codec.element.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
        blocks = decode(codes, codec.element).unflatten(1, (-1, codec.block))
        step = _scale(on.scales[rows, :, None].int(), codec) / global_scale
        on.decoded[rows] = (blocks * step).flatten(1)


def multiply(codec: BlockCodec, on: Operands, bias: Tensor | None) -> Tensor:
    """The other backends sum in orders of their own."""
    assert on.values is not None
    assert on.codes is not None
    assert on.scales is not None
    inputs = on.values.float()
    product = inputs.new_empty(len(inputs), len(on.codes))
    for rows, global_scale in _chunks(on.codes, on.global_scale):
        codes = on.codes[rows]
        decoded = inputs.new_empty(len(codes), inputs.shape[1])
        tile = Operands(global_scale.flatten(), codes=codes, scales=on.scales[rows])
        dequantize(codec, tile._replace(decoded=decoded))
        product[:, rows] = inputs @ decoded.T
    return (product if bias is None else product + bias).to(on.dtype)
