"""8-bit and 4-bit optimizer state and weights for DeepSpeed and FSDP."""

import importlib
from typing import TYPE_CHECKING, Any

from dsquant import deepspeed_import, hf, moved, observers  # noqa: F401
from dsquant.errors import DSQuantError
from dsquant.optim import SGD, Adam, AdamW, AdEMAMix, Lion
from dsquant.optim.groups import parameter_groups
from dsquant.optim.memory import memory_report
from dsquant.tensors import QuantizedState, QuantizedWeight
from dsquant.weights import dequantize_weights, quantize_weights
from dsquant.weights.fp_quant import FPQuantConfig, FPQuantLinear, to_fp_quant

if TYPE_CHECKING:
    from dsquant.hf.loading import load_model
    from dsquant.hf.saving import save_model
    from dsquant.hf.trainer import trainer_optimizer

__version__ = "0.1.0"
__all__ = [
    "SGD",
    "AdEMAMix",
    "Adam",
    "AdamW",
    "DSQuantError",
    "FPQuantConfig",
    "FPQuantLinear",
    "Lion",
    "QuantizedState",
    "QuantizedWeight",
    "dequantize_weights",
    "load_model",
    "memory_report",
    "observers",
    "parameter_groups",
    "quantize_weights",
    "save_model",
    "to_fp_quant",
    "trainer_optimizer",
]

_NEEDS_TRANSFORMERS = {
    "load_model": "dsquant.hf.loading",
    "save_model": "dsquant.hf.saving",
    "trainer_optimizer": "dsquant.hf.trainer",
}

hf.join_when_imported()
deepspeed_import.join_when_imported()


def __getattr__(name: str) -> Any:
    if name not in _NEEDS_TRANSFORMERS:
        raise AttributeError(f"module 'dsquant' has no attribute {name!r}")
    return getattr(importlib.import_module(_NEEDS_TRANSFORMERS[name]), name)
