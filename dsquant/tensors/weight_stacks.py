"""Multiplying by stacked experts one at a time, and only by those that have tokens."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dsquant.errors import CheckpointError, UnsupportedError
from dsquant.formats.stack import StackPacking
from dsquant.kernels import weights as weight_kernels
from dsquant.tensors import weight_functions
from dsquant.tensors.weight import QuantizedWeight


def stack(matrices: Iterable[QuantizedWeight], experts: int, transposed: bool) -> QuantizedWeight:
    """Join packed [outputs, inputs] matrices, holding one of them at a time."""
    for index, matrix in zip(range(experts), matrices, strict=True):
        if index == 0:
            packing = StackPacking.create(matrix.packing, experts, transposed)
            parts = packing.zeros(matrix.device)
        if matrix.packing != packing.matrix:
            raise CheckpointError(f"expert {index} is {matrix.packing}, and 0 is {packing.matrix}")
        for name, part in matrix.require_whole("stacking").items():
            parts[name][index] = part
    return QuantizedWeight(packing, parts)


def unstack(weight: QuantizedWeight) -> Iterator[QuantizedWeight]:
    """Views of the experts, each as [outputs, inputs]."""
    packing: Any = weight.packing
    parts = weight.require_whole("unstacking")
    for index in range(len(weight)):
        yield QuantizedWeight(packing.matrix, packing.expert(parts, index), weight.dtype)


def grouped_product(
    rows: Tensor, counts: Sequence[int], weight: Tensor, transposed: bool, few_tokens: bool = False
) -> Tensor:
    """The first `counts[0]` rows times expert 0, the next `counts[1]` times expert 1, and so on.

    This is one node of the graph whatever the counts are. So ranks that route differently, or
    nowhere, still gather and reduce the same tensors in the same order.

    `weight` is floats or packed. `few_tokens` allows the kernels that multiply without decoding,
    whose results differ by rounding.
    """
    out: Tensor
    if isinstance(weight, QuantizedWeight):
        weight_functions.require_frozen(weight)
        if not isinstance(weight.packing, StackPacking) or not weight.is_whole:
            raise UnsupportedError(f"{weight!r} is not packed expert by expert")
        out = _PackedProduct.apply(rows, counts, weight, few_tokens)
    else:
        out = _FloatProduct.apply(rows, counts, weight.to(rows.dtype), transposed)
    return out


def _spans(counts: Sequence[int]) -> Iterator[tuple[int, slice]]:
    for expert, end in enumerate(itertools.accumulate(counts)):
        if counts[expert]:
            yield expert, slice(end - counts[expert], end)


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: list[int], weight: Any, few_tokens: bool) -> Tensor:
        # ZeRO-3 gathers into new memory for the backward pass, so keep no view of the old.
        ctx.source = weight if weight.flat_parameter is None else weight.flat_parameter
        ctx.packing, ctx.counts = weight.packing, counts
        packing, parts, matrix = weight.packing, weight.parts, weight.packing.matrix
        rounds_inputs = getattr(matrix, "activations", False)
        multiply = weight_kernels.product if few_tokens or rounds_inputs else _decoded
        out = rows.new_empty(len(rows), matrix.shape[0])
        for expert, span in _spans(counts):
            out[span] = multiply(matrix, rows[span], packing.expert(parts, expert), 1)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        source, packing, matrix = ctx.source, ctx.packing, ctx.packing.matrix
        for_rows = grad.new_empty(len(grad), matrix.shape[1])
        with weight_functions.holding(source):
            packed = isinstance(source, QuantizedWeight)
            parts = source.parts if packed else packing.unflatten(source)
            for expert, span in _spans(ctx.counts):
                for_rows[span] = _decoded(matrix, grad[span], packing.expert(parts, expert), 0)
        return for_rows, None, None, None


def _decoded(matrix: Any, rows: Tensor, parts: Any, dim: int) -> Tensor:
    weight = weight_kernels.dequantize(matrix, parts).to(rows.dtype)
    return rows @ (weight.T if dim else weight)


class _FloatProduct(torch.autograd.Function):
    """Autograd alone would make a gradient of the whole stack's size for each expert."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: list[int], weight: Tensor, transposed: bool) -> Any:
        ctx.save_for_backward(rows if ctx.needs_input_grad[2] else None, weight)
        ctx.counts, ctx.transposed = counts, transposed
        return _times(rows, counts, weight if transposed else weight.mT)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), for_rows, for_weight = ctx.saved_tensors, None, None
        if ctx.needs_input_grad[0]:
            for_rows = _times(grad, ctx.counts, weight.mT if ctx.transposed else weight)
        if ctx.needs_input_grad[2]:
            for_weight = weight.new_zeros(weight.shape)
            left, right = (rows, grad) if ctx.transposed else (grad, rows)
            for expert, span in _spans(ctx.counts):
                for_weight[expert] = left[span].T @ right[span]
        return for_rows, None, for_weight, None


def _times(rows: Tensor, counts: Sequence[int], matrices: Tensor) -> Tensor:
    out = rows.new_empty(len(rows), matrices.shape[2])
    for expert, span in _spans(counts):
        out[span] = rows[span] @ matrices[expert]
    return out
