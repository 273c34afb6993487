"""Group-wise INT8 and INT4."""

from dsquant.kernels.reference.integers import can_multiply, dequantize, quantize

__all__ = ["can_multiply", "dequantize", "quantize"]
