"""Stacked experts, one at a time, by the kernels of their matrices' format."""

from torch import Tensor

from dsquant.errors import ConfigError
from dsquant.formats.packing import Parts
from dsquant.formats.stack import StackPacking
from dsquant.kernels import weights


def quantize(packing: StackPacking, values: Tensor, ranges: None, out: Parts) -> None:
    if ranges is not None:
        raise ConfigError("ranges are chosen for one expert at a time")
    for index, matrix in enumerate(values.mT if packing.transposed else values):
        for name, part in weights.quantize(packing.matrix, matrix).items():
            out[name][index] = part


def dequantize(packing: StackPacking, parts: Parts, out: Tensor) -> None:
    for index, matrix in enumerate(out.mT if packing.transposed else out):
        matrix.copy_(weights.dequantize(packing.matrix, packing.expert(parts, index)))


def is_sound(packing: StackPacking, parts: Parts) -> bool:
    experts = (packing.expert(parts, index) for index in range(packing.shape[0]))
    return all(weights.is_sound(packing.matrix, expert) for expert in experts)
