"""The definition of the table formats, in float32.

scale = max(-low, high) / the table's largest value
code  = that of the value nearest to x / scale, and the lower one in a tie
x     = table[code] * scale, rounded to the weight's dtype
"""

import torch

from dsquant.formats.packing import Parts, Ranges
from dsquant.formats.tables import TablePacking, table
from dsquant.kernels.reference.floats import divide
from dsquant.kernels.reference.groups import chunks, extremes, per_group, read_codes, write_codes


def quantize(
    packing: TablePacking, values: torch.Tensor, ranges: Ranges | None, out: Parts
) -> None:
    levels, codes = table(packing.format, values.device).sort(stable=True)
    levels, codes = levels[levels.isfinite()], codes[levels.isfinite()]
    midpoints, largest = (levels[:-1] + levels[1:]) / 2, float(levels[-1])
    for chunk in chunks(packing):
        groups = values.view(packing.folded)[chunk]
        low, high = extremes(packing, groups, ranges, chunk)
        scales = divide(torch.maximum(-low, high).abs().float(), largest)
        per_group(packing, out["scales"], chunk).copy_(scales)
        scaled = torch.where(scales > 0, groups / scales, 0.0)
        write_codes(packing, out, chunk, codes[torch.bucketize(scaled, midpoints)])


def dequantize(packing: TablePacking, parts: Parts, out: torch.Tensor) -> None:
    for chunk in chunks(packing):
        levels = table(packing.format, out.device)[read_codes(packing, parts, chunk).int()]
        out.view(packing.folded)[chunk] = levels * per_group(packing, parts["scales"], chunk)
