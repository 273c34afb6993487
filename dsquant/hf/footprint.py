"""Makes transformers' `get_memory_footprint` count a packed weight's real bytes."""

from collections.abc import Callable
from typing import Any

import wrapt

from dsquant.tensors import QuantizedWeight


def install(modeling: Any) -> None:
    wrapt.wrap_function_wrapper(modeling.PreTrainedModel, "get_memory_footprint", _footprint)


def _footprint(original: Callable[..., int], model: Any, args: Any, kwargs: Any) -> int:
    """Wraps `get_memory_footprint`, which multiplies the elements by the size of the dtype."""
    packed = (each for each in model.parameters() if isinstance(each, QuantizedWeight))
    saved = sum(each.numel() * each.element_size() - each.packing.nbytes for each in packed)
    return original(*args, **kwargs) - saved
