"""All of dsquant's arithmetic: quantize, dequantize and the fused update, on plain tensors."""

from dsquant.formats.packing import WEIGHT_DTYPES
from dsquant.kernels.backends import backend_for
from dsquant.kernels.dispatch import check_encodable, dequantize, quantize, update

__all__ = ["WEIGHT_DTYPES", "backend_for", "check_encodable", "dequantize", "quantize", "update"]
