"""Lets peft merge adapters into quantized layers."""

import functools
from collections.abc import Callable
from typing import Any

import wrapt

from dsquant.utils.log import announce
from dsquant.weights.layers import packed_slots
from dsquant.weights.quantize import dequantize_weights


def install(layers: Any) -> None:
    for kind in ("Linear", "Embedding", "ParamWrapper"):
        if hasattr(layers, kind):
            wrapt.wrap_function_wrapper(getattr(layers, kind), "merge", _merge)


def _merge(original: Callable[..., Any], layer: Any, args: Any, kwargs: Any) -> Any:
    """Wraps the `merge` of peft's LoRA layers. Rounding the sum would lose most of the adapter."""
    if packed_slots(base := layer.get_base_layer()):
        dequantize_weights(base)
        _explain()
    return original(*args, **kwargs)


@functools.cache
def _explain() -> None:
    announce("merging decodes each adapted layer to floats. `dsquant export` needs less memory.")
