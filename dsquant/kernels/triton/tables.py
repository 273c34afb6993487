"""Decoding the table formats, in the integers' tiles."""

import torch

from dsquant.formats.packing import Parts
from dsquant.formats.tables import TablePacking, table
from dsquant.kernels.triton import integer_programs as programs
from dsquant.kernels.triton.integers import elementwise


def dequantize(packing: TablePacking, parts: Parts, out: torch.Tensor) -> None:
    stored = parts["codes"], parts["scales"], table(packing.format, out.device)
    elementwise(programs.look_up, (packing.bits, 0, *packing.folded[1:]), out, *stored)
