"""Observers watch tensors pass, and choose the scales and zero points that quantize them."""

from dsquant.weights.observers.base import Observer
from dsquant.weights.observers.fixed import FixedObserver
from dsquant.weights.observers.granularity import (
    PerAxis,
    PerBlock,
    PerGroup,
    PerRow,
    PerTensor,
    PerToken,
)
from dsquant.weights.observers.grid import MappingType, ZeroPointDomain
from dsquant.weights.observers.min_max import MinMaxObserver
from dsquant.weights.observers.mse import MSEObserver

__all__ = [
    "FixedObserver",
    "MSEObserver",
    "MappingType",
    "MinMaxObserver",
    "Observer",
    "PerAxis",
    "PerBlock",
    "PerGroup",
    "PerRow",
    "PerTensor",
    "PerToken",
    "ZeroPointDomain",
]
