"""The definition of group-wise INT8 and INT4.

With Q = 2^bits - 1, and every operation rounded to the weight's dtype:

    asymmetric                                  symmetric, with Z = 2^(bits - 1)
    scale = 1 / (high - low) * Q                scale = 1 / max(-low, high) * (Q / 2)
    code  = round((x - low) * scale)            code  = round(x * scale) + Z
    x     = code / scale + low                  x     = (code - Z) / scale

Codes are clamped to [0, Q] and ties go to even. A scale stops at the dtype's largest number, so
a narrow group uses fewer codes. At 4 bits an even element is the high half of its byte.

A 16-bit float is too coarse to choose among 256 codes in that way. With `packing.nearest_codes`
the code is computed in float32. Then the one below it, or else the one above, takes its place if
it decodes nearer to x, since decoding rounds too.
"""

from collections.abc import Iterator

import torch

from dsquant.formats.integers import IntegerPacking
from dsquant.formats.packing import Parts, Ranges

_CHUNK_ELEMENTS = 1 << 20


def _chunks(packing: IntegerPacking) -> Iterator[slice]:
    """Runs of the folded shape's first dimension, each a whole number of bytes."""
    outer, size, inner = packing.folded
    step = 2 * max(1, _CHUNK_ELEMENTS // (2 * size * inner))
    return (slice(start, min(start + step, outer)) for start in range(0, outer, step))


def _bytes(packing: IntegerPacking, parts: Parts, chunk: slice) -> torch.Tensor:
    _, size, inner = packing.folded
    bits = size * inner * packing.bits
    return parts["codes"].view(-1)[chunk.start * bits // 8 : chunk.stop * bits // 8]


def _per_group(packing: IntegerPacking, tensor: torch.Tensor, chunk: slice) -> torch.Tensor:
    return tensor.view(-1, 1, packing.folded[2])[chunk]


def _levels(
    packing: IntegerPacking, groups: torch.Tensor, scales: torch.Tensor, low: torch.Tensor | float
) -> torch.Tensor:
    """The codes less Z, in float32."""
    ends = -packing.zero_code, packing.top_code - packing.zero_code
    values = groups.float() if packing.nearest_codes else groups
    first = ((values - low) * scales).float().clamp(*ends).round()
    if not packing.nearest_codes:
        return first

    def error(levels: torch.Tensor) -> torch.Tensor:
        return (levels.to(packing.dtype) / scales + low - values).abs()

    best, least_error = first, error(first)
    for offset in (-1, 1):
        candidate = (first + offset).clamp(*ends)
        its_error = error(candidate)
        better = its_error < least_error
        best, least_error = candidate.where(better, best), its_error.where(better, least_error)
    return best


def quantize(
    packing: IntegerPacking, values: torch.Tensor, ranges: Ranges | None, out: Parts
) -> None:
    top = packing.top_code
    for chunk in _chunks(packing):
        groups = values.view(packing.folded)[chunk]
        if ranges is None:
            low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
        else:
            low, high = (_per_group(packing, end, chunk) for end in ranges)
        if packing.symmetric:
            scales = torch.maximum(-low, high).abs().reciprocal() * (top / 2)
        else:
            low = low + 0.0  # a negative zero becomes zero
            scales = (high - low).abs().reciprocal() * top
            _per_group(packing, out["mins"], chunk).copy_(low)
        scales = scales.clamp(max=torch.finfo(packing.dtype).max)
        _per_group(packing, out["scales"], chunk).copy_(scales)
        levels = _levels(packing, groups, scales, 0.0 if packing.symmetric else low)
        codes = (levels + packing.zero_code).to(torch.uint8).view(-1)
        if packing.bits == 4:
            codes = codes[0::2] << 4 | codes[1::2]
        _bytes(packing, out, chunk).copy_(codes)


def dequantize(packing: IntegerPacking, parts: Parts, out: torch.Tensor) -> None:
    for chunk in _chunks(packing):
        codes, target = _bytes(packing, parts, chunk), out.view(packing.folded)[chunk]
        if packing.bits == 4:
            codes = torch.stack((codes >> 4, codes & 15), 1)
        target.copy_(codes.view(target.shape)).sub_(packing.zero_code)
        target.div_(_per_group(packing, parts["scales"], chunk))
        if not packing.symmetric:
            target.add_(_per_group(packing, parts["mins"], chunk))


def is_sound(packing: IntegerPacking, parts: Parts) -> bool:
    """An infinite scale is sound: DeepSpeed writes one for a constant group."""
    scales = parts["scales"]
    farthest = (packing.zero_code or packing.top_code) / scales.float()
    farthest = farthest.to(packing.dtype) + parts.get("mins", 0)
    return bool(((scales > 0) & farthest.isfinite()).all())
