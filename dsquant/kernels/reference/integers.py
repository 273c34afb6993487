"""The definition of group-wise INT8 and INT4.

With Q = 2^bits - 1, and every operation rounded to the weight's dtype:

    asymmetric                                  symmetric, with Z = 2^(bits - 1)
    scale = 1 / (high - low) * Q                scale = 1 / max(-low, high) * (Q / 2)
    code  = round((x - low) * scale)            code  = round(x * scale) + Z
    x     = code / scale + low                  x     = (code - Z) / scale

Codes are clamped to [0, Q] and ties go to even. A scale stops at the dtype's largest number, so
a narrow group uses fewer codes.

With a zero point, operations are in float32, and low and high are first extended to zero:

    scale = (high - low) / Q                    scale = max(-low, high) / (Q / 2)
    zero  = round(-low / scale)                 zero  = Z
    code  = round(x / scale) + zero
    x     = (code - zero) * scale

There only the scale, which is never 0, and the decoded x are rounded to the weight's dtype.

A 16-bit float is too coarse to choose among 256 codes in these ways. With `packing.nearest_codes`
the code is computed in float32. Then the one below it, or else the one above, takes its place if
it decodes nearer to x, since decoding rounds too.
"""

import torch
from torch import Tensor

from dsquant.formats.integers import IntegerPacking
from dsquant.formats.packing import Parts, Ranges
from dsquant.kernels.reference.floats import divide
from dsquant.kernels.reference.groups import chunks, extremes, per_group, read_codes, write_codes

Grid = dict[str, Tensor]  # a chunk's scales and, unless symmetric, its mins or zeros


def _grid(packing: IntegerPacking, parts: Parts, chunk: slice) -> Grid:
    return {name: per_group(packing, parts[name], chunk) for name in parts.keys() - {"codes"}}


def _measure(packing: IntegerPacking, low: Tensor, high: Tensor, grid: Grid) -> None:
    steps = packing.top_code / 2 if packing.symmetric else packing.top_code
    if packing.ZERO_POINT:
        low, high = low.float().clamp(max=0), high.float().clamp(min=0)
    extent = (torch.maximum(-low, high) if packing.symmetric else high - low).abs()
    if packing.ZERO_POINT:
        grid["scales"].copy_(divide(extent, steps).clamp(min=packing.smallest_scale))
    else:
        grid["scales"].copy_(
            (extent.reciprocal() * steps).clamp(max=torch.finfo(packing.dtype).max)
        )
    if "zeros" in grid:
        grid["zeros"].copy_((-low / grid["scales"]).clamp(max=packing.top_code).round())
    elif "mins" in grid:
        grid["mins"].copy_(low + 0.0)  # a negative zero becomes zero


def _decode(packing: IntegerPacking, codes: Tensor, grid: Grid) -> Tensor:
    """Every code, and every difference of two, is exact in any of the dtypes."""
    levels = codes.to(packing.dtype) - grid.get("zeros", packing.zero_code)
    values = levels * grid["scales"] if packing.ZERO_POINT else levels / grid["scales"]
    return values + grid["mins"] if "mins" in grid else values


def _encode(packing: IntegerPacking, values: Tensor, grid: Grid) -> Tensor:
    values = values.float() if packing.nearest_codes or packing.ZERO_POINT else values
    if packing.ZERO_POINT:
        levels = values / grid["scales"]
    else:
        levels = (values - grid.get("mins", 0.0)) * grid["scales"]
    first = (levels.float().round() + grid.get("zeros", packing.zero_code)).clamp(
        0, packing.top_code
    )
    if not packing.nearest_codes:
        return first
    best, least_error = first, (_decode(packing, first, grid) - values).abs()
    for offset in (-1, 1):
        candidate = (first + offset).clamp(0, packing.top_code)
        error = (_decode(packing, candidate, grid) - values).abs()
        better = error < least_error
        best, least_error = candidate.where(better, best), error.where(better, least_error)
    return best


def quantize(packing: IntegerPacking, values: Tensor, ranges: Ranges | None, out: Parts) -> None:
    for chunk in chunks(packing):
        groups, grid = values.view(packing.folded)[chunk], _grid(packing, out, chunk)
        _measure(packing, *extremes(packing, groups, ranges, chunk), grid)
        write_codes(packing, out, chunk, _encode(packing, groups, grid))


def dequantize(packing: IntegerPacking, parts: Parts, out: Tensor) -> None:
    for chunk in chunks(packing):
        codes, grid = read_codes(packing, parts, chunk), _grid(packing, parts, chunk)
        out.view(packing.folded)[chunk] = _decode(packing, codes, grid)


def is_sound(packing: IntegerPacking, parts: Parts) -> bool:
    """DeepSpeed writes an infinite scale for a constant group, and AutoRound negative ones."""
    scales = parts["scales"]
    ends = (_decode(packing, scales.new_full((1,), code), parts) for code in (0, packing.top_code))
    if not all(end.isfinite().all() for end in ends):
        return False
    return packing.ZERO_POINT or bool((scales > 0).all())
