"""Tensor subclasses that hold quantized values."""

from dsquant.tensors import collectives, state_ops  # noqa: F401  (they register operators)
from dsquant.tensors.state import QuantizedState

__all__ = ["QuantizedState"]
