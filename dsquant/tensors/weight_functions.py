"""What Linear, Conv1D and Embedding call, on a packed weight. No decoded weight is kept."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn import functional

from dsquant.errors import ConfigError, UnsupportedError
from dsquant.formats.packing import Packing, Parts
from dsquant.kernels import traced
from dsquant.kernels import weights as weight_kernels
from dsquant.tensors.weight import QuantizedWeight


@contextlib.contextmanager
def holding(weight: torch.Tensor) -> Iterator[None]:
    """dsquant.deepspeed wraps this, to gather a weight that ZeRO-3 has released."""
    yield


@contextlib.contextmanager
def parts_again(source: torch.Tensor, packing: Packing) -> Iterator[Parts]:
    """For a backward pass. `source` is the weight, or the flat parameter that it views."""
    with holding(source):
        yield source.parts if isinstance(source, QuantizedWeight) else packing.unflatten(source)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        bias: torch.Tensor | None,
        weight: QuantizedWeight,
        input_dim: int,
    ) -> torch.Tensor:
        # ZeRO-3 gathers into new memory for the backward pass, so keep no view of the old.
        ctx.source = weight if weight.flat_parameter is None else weight.flat_parameter
        ctx.packing, ctx.input_dim = weight.packing, input_dim
        return weight_kernels.product(weight.packing, inputs, weight.parts, input_dim, bias)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        for_inputs = None
        if ctx.needs_input_grad[0]:
            with parts_again(ctx.source, ctx.packing) as parts:
                for_inputs = weight_kernels.input_gradient(ctx.packing, grad, parts, ctx.input_dim)
        return for_inputs, grad.sum(0) if ctx.needs_input_grad[1] else None, None, None


def product(
    inputs: torch.Tensor, weight: QuantizedWeight, bias: torch.Tensor | None, input_dim: int
) -> torch.Tensor:
    """`inputs` times a whole matrix, summed over its `input_dim`."""
    width, outputs = weight.shape[input_dim], weight.shape[1 - input_dim]
    if inputs.shape[-1:] != (width,) or inputs.device != weight.device:
        raise ConfigError(
            f"cannot multiply inputs of shape {tuple(inputs.shape)} on {inputs.device} "
            f"by {weight!r}"
        )
    kind = inputs.device.type
    if not inputs.is_meta and torch.is_autocast_enabled(kind) and inputs.dtype != torch.float64:
        inputs = inputs.to(torch.get_autocast_dtype(kind))
    bias = None if bias is None else bias.to(inputs.dtype)
    tokens, parts = inputs.reshape(math.prod(inputs.shape[:-1]), width), weight.parts
    needs_grad = inputs.requires_grad or (bias is not None and bias.requires_grad)
    out: torch.Tensor
    if traced.is_traced(parts):
        out = traced.product(*traced.arguments(weight.packing, parts), tokens, input_dim, bias)
    elif needs_grad and torch.is_grad_enabled():
        out = _Product.apply(tokens, bias, weight, input_dim)
    else:
        out = weight_kernels.product(weight.packing, tokens, parts, input_dim, bias)
    if inputs.dim() != 2:  # not as a view, on which an in-place operator would drop FSDP2's hook
        out = torch.ops.aten._unsafe_view.default(out, (*inputs.shape[:-1], outputs))
    return out


def require_frozen(weight: QuantizedWeight) -> None:
    owner = weight if weight.flat_parameter is None else weight.flat_parameter
    if owner.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError(
            f"{weight!r} requires a gradient, but quantized weights are frozen. Exclude its layer "
            "from quantization, or call dsquant.dequantize_weights(model)."
        )


def _is_packed_case(weight: Any, *others: torch.Tensor | None) -> bool:
    """Whether the packed kernels apply. Any other call works too, through a decoded copy."""
    if not isinstance(weight, QuantizedWeight):
        return False
    require_frozen(weight)
    if weight.dim() != 2 or not weight.is_whole:
        return False
    if traced.is_traced(weight.parts):
        return True
    # Tensor subclasses, jit and torch.func record operators, and would miss our kernels.
    watched = (
        any(type(x) not in (torch.Tensor, torch.nn.Parameter) for x in others if x is not None)
        or torch.jit.is_tracing()
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
    )
    if watched and getattr(weight.packing, "activations", False):
        raise UnsupportedError(
            f"{weight!r} quantizes its inputs, which needs plain tensors outside torch.func, "
            "torch.jit and forward-mode gradients"
        )
    return not watched


def _can_multiply(
    inputs: torch.Tensor, weight: Any, bias: torch.Tensor | None, input_dim: int
) -> bool:
    if not _is_packed_case(weight, inputs, bias):
        return False
    fits = bias is None or (bias.shape, bias.device) == (
        (weight.shape[1 - input_dim],),
        weight.device,
    )
    return fits and inputs.is_floating_point()


def linear(input: torch.Tensor, weight: Any, bias: torch.Tensor | None = None) -> Any:
    """Wraps `functional.linear`, which would keep the decoded weight for the backward pass."""
    if not _can_multiply(input, weight, bias, 1):
        return NotImplemented
    return product(input, weight, bias, 1)


def addmm(*args: Any, **kwargs: Any) -> Any:
    """Wraps `torch.addmm`, which is GPT-2's linear layer, for the same reason."""
    if len(args) != 3 or kwargs:
        return NotImplemented
    bias, inputs, weight = args
    if not _can_multiply(inputs, weight, bias, 0):
        return NotImplemented
    return product(inputs, weight, bias, 0)


def embedding(
    input: torch.Tensor,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    """Wraps `functional.embedding`, to decode only the rows that are asked for.

    `max_norm` bounds the result, and leaves the weight as it is.
    """
    if not _is_packed_case(weight, input):
        return NotImplemented
    packing, parts, indices = weight.packing, weight.parts, input.reshape(-1)
    if traced.is_traced(parts):
        rows = traced.take_rows(*traced.arguments(packing, parts), indices).to(weight.dtype)
    else:
        rows = weight_kernels.take_rows(packing, parts, indices).to(weight.dtype)
    if max_norm is not None:
        rows = rows.renorm(norm_type, 0, max_norm)
    return rows.view(*input.shape, weight.shape[1])


def cat(tensors: Sequence[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    """Wraps `torch.cat`, to warn when FSDP1 flattens weights, which decodes them."""
    if any(isinstance(x, QuantizedWeight) and x.dim() == 1 < len(x.packing.shape) for x in tensors):
        warnings.warn(
            "quantized weights are being decoded into one flat tensor. If that is FSDP1's doing, "
            "they will save no memory: use FSDP2 (fully_shard).",
            RuntimeWarning,
            stacklevel=3,
        )
    return NotImplemented


QuantizedWeight._functions.update(
    {
        torch._C._nn.linear: linear,  # functional.linear, unless ZeRO-3 has replaced that name
        torch.addmm: addmm,
        functional.embedding: embedding,
        torch.cat: cat,
    }
)
