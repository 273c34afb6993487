"""Multiplying by stacked experts one at a time, and only by those that have tokens."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dsquant.errors import CheckpointError, UnsupportedError
from dsquant.formats.packing import Parts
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
        if not (few_tokens or getattr(matrix, "activations", False)):
            return _times_decoded(rows, counts, packing, parts, 1)
        out = rows.new_empty(len(rows), matrix.shape[0])
        for expert, span in _spans(counts):
            out[span] = weight_kernels.product(matrix, rows[span], packing.expert(parts, expert), 1)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with weight_functions.parts_again(ctx.source, ctx.packing) as parts:
            return _times_decoded(grad, ctx.counts, ctx.packing, parts, 0), None, None, None


def _times_decoded(
    rows: Tensor, counts: Sequence[int], packing: StackPacking, parts: Parts, input_dim: int
) -> Tensor:
    """All experts are decoded into one buffer: one each would fragment the host's heap."""
    out, decoded = rows.new_empty(len(rows), packing.matrix.shape[1 - input_dim]), None
    for expert, span in _spans(counts):
        decoded = weight_kernels.dequantize(packing.matrix, packing.expert(parts, expert), decoded)
        torch.mm(rows[span], (decoded.T if input_dim else decoded).to(rows.dtype), out=out[span])
    return out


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
                torch.mm(left[span].T, right[span], out=for_weight[expert])
        return for_rows, None, for_weight, None


def _times(rows: Tensor, counts: Sequence[int], matrices: Tensor) -> Tensor:
    out = rows.new_empty(len(rows), matrices.shape[2])
    for expert, span in _spans(counts):
        torch.mm(rows[span], matrices[expert], out=out[span])
    return out
