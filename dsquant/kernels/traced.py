"""A packed weight's kernels as custom operators, which torch.compile can put in a graph.

Eager code calls the kernels directly, since an operator costs as much as a small product.
"""

import functools
import json
from typing import Any

import torch
from torch import Tensor

from dsquant.formats.packing import Packing, Parts
from dsquant.kernels import weights as weight_kernels


def is_traced(parts: Parts) -> bool:
    """The compiler's stand-ins are subclasses, and have no memory."""
    return any(type(part) is not Tensor for part in parts.values())


def arguments(packing: Packing, parts: Parts) -> tuple[str, list[Tensor]]:
    """The first two arguments of each operator."""
    return json.dumps(packing.to_dict()), [parts[name] for name in packing.parts]


@functools.cache
def _packing(described: str) -> Packing:
    return Packing.from_dict(json.loads(described))


def _read(described: str, tensors: list[Tensor]) -> tuple[Packing, Parts]:
    packing = _packing(described)
    return packing, dict(zip(packing.parts, tensors, strict=True))


@torch.library.custom_op("dsquant::dequantize_weight", mutates_args=())
def dequantize(described: str, tensors: list[Tensor]) -> Tensor:
    packing, parts = _read(described, tensors)
    return weight_kernels.dequantize(packing, parts).contiguous()


@torch.library.custom_op("dsquant::product", mutates_args=())
def product(
    described: str, tensors: list[Tensor], inputs: Tensor, input_dim: int, bias: Tensor | None
) -> Tensor:
    packing, parts = _read(described, tensors)
    return weight_kernels.product(packing, inputs, parts, input_dim, bias).contiguous()


@torch.library.custom_op("dsquant::input_gradient", mutates_args=())
def input_gradient(described: str, tensors: list[Tensor], grad: Tensor, input_dim: int) -> Tensor:
    packing, parts = _read(described, tensors)
    return weight_kernels.input_gradient(packing, grad, parts, input_dim).contiguous()


@torch.library.custom_op("dsquant::take_rows", mutates_args=())
def take_rows(described: str, tensors: list[Tensor], indices: Tensor) -> Tensor:
    packing, parts = _read(described, tensors)
    return weight_kernels.take_rows(packing, parts, indices).contiguous()


@dequantize.register_fake
def _fake_weight(described: str, tensors: list[Tensor]) -> Tensor:
    return tensors[0].new_empty(_packing(described).shape, dtype=_packing(described).dtype)


@product.register_fake
def _fake_outputs(
    described: str, tensors: list[Tensor], inputs: Tensor, input_dim: int, bias: Tensor | None
) -> Tensor:
    return inputs.new_empty(inputs.shape[0], _packing(described).shape[1 - input_dim])


@input_gradient.register_fake
def _fake_gradient(described: str, tensors: list[Tensor], grad: Tensor, input_dim: int) -> Tensor:
    return grad.new_empty(grad.shape[0], _packing(described).shape[input_dim])


@take_rows.register_fake
def _fake_rows(described: str, tensors: list[Tensor], indices: Tensor) -> Tensor:
    packing = _packing(described)
    return indices.new_empty(indices.shape[0], *packing.shape[1:], dtype=packing.dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.described, tensors, _, ctx.input_dim, bias = inputs
    ctx.has_bias = bias is not None
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    tensors = list(ctx.saved_tensors)
    for_inputs = input_gradient(ctx.described, tensors, grad, ctx.input_dim)
    return None, [None] * len(tensors), for_inputs, None, grad.sum(0) if ctx.has_bias else None


product.register_autograd(_backward, setup_context=_remember)
