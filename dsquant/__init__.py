"""8-bit and 4-bit optimizer state and weights for DeepSpeed and FSDP."""

import importlib
from typing import TYPE_CHECKING, Any

from dsquant import hf, moved, observers  # noqa: F401
from dsquant.errors import DSQuantError
from dsquant.import_hooks import deepspeed as _deepspeed_hooks
from dsquant.optim import SGD, Adam, AdamW, AdEMAMix, Lion, Muon
from dsquant.optim.groups import parameter_groups
from dsquant.optim.memory import memory_report
from dsquant.tensors import QuantizedState, QuantizedWeight
from dsquant.weights import dequantize_weights, quantize_weights
from dsquant.weights.fp_quant import FPQuantConfig, FPQuantLinear, to_fp_quant

if TYPE_CHECKING:
    from dsquant.hf.export import export_model
    from dsquant.hf.loading import load_model
    from dsquant.hf.quantizer import DSQuantConfig
    from dsquant.hf.saving import save_model
    from dsquant.hf.trainer import trainer_optimizer

__version__ = "0.1.0"
__all__ = [
    "SGD",
    "AdEMAMix",
    "Adam",
    "AdamW",
    "DSQuantConfig",
    "DSQuantError",
    "FPQuantConfig",
    "FPQuantLinear",
    "Lion",
    "Muon",
    "QuantizedState",
    "QuantizedWeight",
    "dequantize_weights",
    "export_model",
    "load_model",
    "memory_report",
    "observers",
    "parameter_groups",
    "quantize_weights",
    "save_model",
    "to_fp_quant",
    "trainer_optimizer",
]

# Imported on first use, since transformers takes seconds and may be absent.
_NEEDS_TRANSFORMERS = {
    "DSQuantConfig": ("quantizer",),
    "export_model": ("export",),
    "load_model": ("loading",),
    "save_model": ("saving",),
    "trainer_optimizer": ("trainer", "4.57"),
}

hf.install_import_hooks()
_deepspeed_hooks.install()


def __getattr__(name: str) -> Any:
    if name not in _NEEDS_TRANSFORMERS:
        raise AttributeError(f"module 'dsquant' has no attribute {name!r}")
    module, *oldest = _NEEDS_TRANSFORMERS[name]
    try:
        hf.require_transformers(f"dsquant.{name}", *oldest)
    except DSQuantError:  # refuse the call and not the name, or `from dsquant import *` would fail
        return lambda *_, **__: hf.require_transformers(f"dsquant.{name}", *oldest)
    return getattr(importlib.import_module(f"dsquant.hf.{module}"), name)
