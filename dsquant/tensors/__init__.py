"""Tensor subclasses that hold quantized values."""

from dsquant.tensors import (  # noqa: F401  (they register operators)
    collectives,
    state_ops,
    weight_collectives,
    weight_functions,
    weight_ops,
)
from dsquant.tensors.state import QuantizedState
from dsquant.tensors.weight import QuantizedWeight

__all__ = ["QuantizedState", "QuantizedWeight"]
