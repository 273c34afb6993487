"""Decoding the table formats, with the integers' library."""

import torch

from dsquant.formats.packing import Parts
from dsquant.formats.tables import TablePacking, table
from dsquant.kernels.cpu.integers import codec_library, splits_bytes
from dsquant.kernels.reference import tables as reference


def dequantize(packing: TablePacking, parts: Parts, out: torch.Tensor) -> None:
    if splits_bytes(packing):
        return reference.dequantize(packing, parts, out)
    tensors = out, parts["codes"], parts["scales"], table(packing.format, out.device)
    codec_library(packing.bits, packing.dtype, False).look_up(
        *(tensor.data_ptr() for tensor in tensors), *packing.folded, torch.get_num_threads()
    )
