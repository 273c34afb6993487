"""dsquant under DeepSpeed. Importing this hands a config's "weight_quantization" to dsquant."""

import importlib
from typing import TYPE_CHECKING, Any

from dsquant.utils.requirements import require

require("deepspeed", "dsquant.deepspeed")

# ruff: noqa: E402
from dsquant.deepspeed import compat, patching

if TYPE_CHECKING:
    from dsquant.deepspeed.optimizer.master_weights import fp32_state_dict, load_fp32_state_dict
    from dsquant.deepspeed.weights.loading import Partitioner, inference_engine

__all__ = ["Partitioner", "fp32_state_dict", "inference_engine", "load_fp32_state_dict"]

compat.require_recent_version()
# These may be needed before or without an engine of ours, and change no sound result of another.
patching.install_if_possible("ZeRO-3 over gloo")
patching.install_if_possible("post_init_quant")
patching.install_if_possible("quantized weights beside ZeRO-3")


def __getattr__(name: str) -> Any:
    """Imported on use, so that one feature's needs do not stop the others."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "optimizer.master_weights" if "fp32" in name else "weights.loading"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
