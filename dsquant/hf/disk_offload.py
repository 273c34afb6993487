"""Packed weights in accelerate's offload folder, which holds one NumPy array for each tensor."""

from collections.abc import Callable
from typing import Any

import torch
import wrapt

from dsquant.formats.packing import Packing
from dsquant.tensors import QuantizedWeight

_KEY = "dsquant"  # in a tensor's entry of index.json


def install(offload: Any) -> None:
    wrapt.wrap_function_wrapper(offload, "offload_weight", _write)
    wrapt.wrap_function_wrapper(offload, "load_offloaded_weight", _read)


def _write(original: Callable[..., Any], _: None, args: Any, kwargs: Any) -> Any:
    """Wraps `offload_weight(weight, name, folder, index)`."""
    if not (args and isinstance(weight := args[0], QuantizedWeight)):
        return original(*args, **kwargs)
    index = original(weight.to_flat(torch.uint8), *args[1:], **kwargs)
    index[args[1]][_KEY] = weight.packing.to_dict()
    return index


def _read(original: Callable[..., Any], _: None, args: Any, kwargs: Any) -> Any:
    """Wraps `load_offloaded_weight(file, entry)`."""
    tensor, entry = original(*args, **kwargs), args[1] if args[1:] else kwargs["weight_info"]
    if _KEY not in entry:
        return tensor
    return QuantizedWeight.from_flat(Packing.from_dict(entry[_KEY]), tensor)
