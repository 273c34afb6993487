"""Layers whose frozen weights are quantized."""

from dsquant.weights.carrier import carrier_of, layout_of, to_carrier
from dsquant.weights.layers import (
    flatten_weights,
    hold_flat,
    packing_of,
    replace_weight,
    set_weight,
)
from dsquant.weights.quantize import (
    dequantize_weights,
    layer_packing,
    quantize_tensor,
    quantize_weights,
)
from dsquant.weights.selection import input_dim, select_layers, stored_weight, tied_groups

__all__ = [
    "carrier_of",
    "dequantize_weights",
    "flatten_weights",
    "hold_flat",
    "input_dim",
    "layer_packing",
    "layout_of",
    "packing_of",
    "quantize_tensor",
    "quantize_weights",
    "replace_weight",
    "select_layers",
    "set_weight",
    "stored_weight",
    "tied_groups",
    "to_carrier",
]
