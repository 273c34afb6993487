"""8-bit and 4-bit optimizer state for DeepSpeed and FSDP."""

from dsquant.errors import DSQuantError
from dsquant.optim import Adam, AdamW, AdEMAMix
from dsquant.optim.memory import memory_report
from dsquant.tensors import QuantizedState

__version__ = "0.1.0"
__all__ = ["AdEMAMix", "Adam", "AdamW", "DSQuantError", "QuantizedState", "memory_report"]
