"""Layers whose frozen weights are quantized."""

from dsquant.weights.layers import packing_of
from dsquant.weights.quantize import dequantize_weights, quantize_weights

__all__ = ["dequantize_weights", "packing_of", "quantize_weights"]
