"""Integer weights whose columns are stored in another order: see `ZeroPointPacking.order_rows`."""

import dataclasses
from typing import Any, NoReturn

import torch
from torch import Tensor

from dsquant.errors import UnsupportedError
from dsquant.formats.integers import ZeroPointPacking
from dsquant.formats.packing import Parts
from dsquant.kernels import weights


def _as_stored(packing: ZeroPointPacking, parts: Parts) -> tuple[ZeroPointPacking, Parts]:
    stored = dataclasses.replace(packing, order_rows=None)
    return stored, {name: parts[name] for name in stored.parts}


def _positions(parts: Parts) -> Tensor:
    """Where each column is stored."""
    order = parts["order"]
    return order + torch.arange(order.shape[1], device=order.device)


def quantize(packing: ZeroPointPacking, *_: Any) -> NoReturn:
    raise UnsupportedError(
        "this weight's groups were chosen by GPTQ's act-order, so it takes no new values. Call "
        "dsquant.dequantize_weights(model) first."
    )


def dequantize(packing: ZeroPointPacking, parts: Parts, out: Tensor) -> None:
    positions, stored = _positions(parts), weights.dequantize(*_as_stored(packing, parts))
    runs = len(positions), len(out) // len(positions), out.shape[1]
    torch.gather(stored.view(runs), 2, positions[:, None].expand(runs), out=out.view(runs))


def product(
    packing: ZeroPointPacking, inputs: Tensor, parts: Parts, input_dim: int, bias: Tensor | None
) -> Tensor:
    """For a few tokens, reordering the inputs costs far less than reordering the weight."""
    if len(inputs) > weights.FEW_TOKENS or input_dim == 0 or len(parts["order"]) != 1:
        return weights.decoded_product(packing, inputs, parts, input_dim, bias)
    reordered = torch.empty_like(inputs).index_copy_(1, _positions(parts)[0], inputs)
    stored, its_parts = _as_stored(packing, parts)
    return weights.product(stored, reordered, its_parts, input_dim, bias)


def is_sound(packing: ZeroPointPacking, parts: Parts) -> bool:
    columns = torch.arange(packing.shape[1], device=parts["order"].device)
    is_permutation = bool((_positions(parts).sort().values == columns).all())
    return is_permutation and weights.is_sound(*_as_stored(packing, parts))
