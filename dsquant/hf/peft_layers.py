"""What peft needs of quantized layers: to merge adapters, to initialize them, and gradients."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import wrapt

from dsquant.tensors import QuantizedWeight
from dsquant.utils.log import announce
from dsquant.weights.fp_quant import FPQuantLinear
from dsquant.weights.layers import packed_slots, packing_of, set_weight
from dsquant.weights.quantize import dequantize_weights
from dsquant.weights.slots import WEIGHT, Slot

# These move a part of the weight into the adapter.
_RESIDUAL_INITS = ("olora_init", "pissa_init", "corda_init", "astra_init", "lora_ga_init")


def install(layers: Any) -> None:
    for kind in ("Linear", "Embedding", "ParamWrapper"):
        if hasattr(layers, kind):
            wrapt.wrap_function_wrapper(getattr(layers, kind), "merge", _merge)
            wrapt.wrap_function_wrapper(getattr(layers, kind), "unmerge", _unmerge)
    for name in _RESIDUAL_INITS:
        if hasattr(layers.LoraLayer, name):
            wrapt.wrap_function_wrapper(layers.LoraLayer, name, _initialize)


def keep_input_gradients(peft: Any) -> None:
    for owner in (peft.PeftModel, peft.mixed_model):
        if hasattr(owner, name := "_prepare_model_for_gradient_checkpointing"):
            wrapt.wrap_function_wrapper(owner, name, _prepare_checkpointing)


def _prepare_checkpointing(original: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    """Wraps a step that peft skips for quantized models, whose adapters then may not learn."""
    model = args[0] if args else kwargs["model"]
    if hasattr(model, "enable_input_require_grads") and packed_slots(model):
        model.enable_input_require_grads()
    return original(*args, **kwargs)


def _initialize(original: Callable[..., Any], layer: Any, args: Any, kwargs: Any) -> Any:
    """Wraps an initializer: it gets floats, and what it leaves in them is quantized again."""
    slot = Slot(layer.get_base_layer())
    if not isinstance(packed := slot.parameter, QuantizedWeight):
        return original(*args, **kwargs)
    set_weight(slot, packed.dequantize())
    try:
        result = original(*args, **kwargs)
        with torch.no_grad():
            packed.copy_(slot.parameter)
    finally:
        set_weight(slot, packed)
    return result


def _merge(original: Callable[..., Any], layer: Any, args: Any, kwargs: Any) -> Any:
    """Wraps the `merge` of peft's LoRA layers. Rounding the sum would lose most of the adapter."""
    slot = _slot_of(layer)
    is_fp_quant = isinstance(slot.module, FPQuantLinear)  # which becomes a Linear, for good
    if isinstance(packed := slot.parameter, QuantizedWeight) and not is_fp_quant:
        set_weight(slot, packed.dequantize())
        vars(layer)["dsquant_unmerged"] = packed
        _explain()
    elif packing_of(*slot) or (is_fp_quant and packed_slots(slot.module)):
        dequantize_weights(slot.module)
        _explain()
    return original(*args, **kwargs)


def _unmerge(original: Callable[..., Any], layer: Any, args: Any, kwargs: Any) -> Any:
    """Wraps `unmerge`. Trainers for RL merge and unmerge at every rollout."""
    result, slot = original(*args, **kwargs), _slot_of(layer)
    if (packed := vars(layer).pop("dsquant_unmerged", None)) is not None:
        set_weight(slot, packed.to(slot.parameter))
    return result


def _slot_of(layer: Any) -> Slot:
    return Slot(layer.get_base_layer(), getattr(layer, "parameter_name", WEIGHT))


@functools.cache
def _explain() -> None:
    announce("merging decodes each adapted layer to floats. `dsquant export` needs less memory.")
