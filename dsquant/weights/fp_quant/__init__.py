"""FP-Quant: linear layers whose weights and activations are rotated and rounded to FP4."""

from dsquant.weights.fp_quant.config import FPQuantConfig
from dsquant.weights.fp_quant.convert import to_fp_quant
from dsquant.weights.fp_quant.linear import FPQuantLinear

__all__ = ["FPQuantConfig", "FPQuantLinear", "to_fp_quant"]
