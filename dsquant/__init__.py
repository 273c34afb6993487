"""8-bit and 4-bit optimizer state and weights for DeepSpeed and FSDP."""

from dsquant.errors import DSQuantError
from dsquant.optim import Adam, AdamW, AdEMAMix
from dsquant.optim.memory import memory_report
from dsquant.tensors import QuantizedState, QuantizedWeight
from dsquant.weights import dequantize_weights, quantize_weights

__version__ = "0.1.0"
__all__ = [
    "AdEMAMix",
    "Adam",
    "AdamW",
    "DSQuantError",
    "QuantizedState",
    "QuantizedWeight",
    "dequantize_weights",
    "memory_report",
    "quantize_weights",
]
