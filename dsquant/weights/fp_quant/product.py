"""An `FPQuantLinear`'s product and its gradients. No rounded operand is kept between the two."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dsquant.errors import UnsupportedError
from dsquant.formats.fp4 import Fp4Packing
from dsquant.formats.packing import Parts
from dsquant.kernels import fp4_weights, minifloats
from dsquant.kernels.rotations import rotate
from dsquant.tensors import QuantizedWeight
from dsquant.weights.fp_quant import gradients
from dsquant.weights.fp_quant.config import FPQuantConfig


class Held(NamedTuple):
    """A layer's tensors during one call. It may hold others by the backward pass."""

    config: FPQuantConfig
    weight: Callable[[], Tensor]  # asked in each pass, since ZeRO-3 gathers into new memory
    weight_global_scale: Tensor
    act_global_scale: Tensor
    rotation: Tensor

    def packed(self) -> tuple[Fp4Packing, Parts]:
        """Whole only while its engine, if it has one, has gathered it."""
        weight = self.weight()
        if not isinstance(weight, QuantizedWeight) or not isinstance(weight.packing, Fp4Packing):
            raise UnsupportedError(
                "this FPQuantLinear's packed weight is sharded, or was replaced, as by tying it"
            )
        parts = weight.require_whole("FPQuantLinear")
        if "global_scales" in parts:  # the state dict's, which a checkpoint may fill in place
            parts["global_scales"] = self.weight_global_scale
        return weight.packing, parts


class Product(torch.autograd.Function):
    """`master` is None for a frozen weight."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, master: Tensor | None, bias: Tensor | None, held: Held
    ) -> Tensor:
        for_inputs, for_weight = ctx.needs_input_grad[:2]
        clips = held.config.forward_method == "quest"
        ctx.held = held
        ctx.save_for_backward(inputs if for_weight or (for_inputs and clips) else None, master)

        rounded = _round(held, inputs, held.act_global_scale)[0]
        bias = None if bias is None else bias.to(inputs.dtype)
        if held.config.packed:
            packing, parts = held.packed()
            return fp4_weights.rotated_product(packing, rounded, parts, bias)
        weight = _rounded_weight(held, master, inputs.dtype)[0]
        return functional.linear(rounded, weight.to(inputs.dtype), bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        held, config, (inputs, master) = ctx.held, ctx.held.config, ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad[:3]
        of_bias = grad.sum(0) if for_bias else None
        real = config.store_master_weights and not config.pseudoquantization
        if real and config.backward_dtype == "bf16":  # FP-Quant takes the operands as they were
            of_inputs = grad @ _master(held, master).to(grad.dtype) if for_inputs else None
            return of_inputs, grad.T @ inputs if for_weight else None, of_bias, None

        eight_bits, rotation = config.backward_dtype == "mxfp8", held.rotation
        grad = gradients.mxfp8_gradient(grad) if eight_bits else grad

        def through(grad: Tensor, operand: Tensor, unclipped: Tensor | None) -> Tensor:
            if eight_bits:
                product = gradients.mxfp8_product(grad, operand, config.global_scale)
            elif config.backward_dtype == "mxfp4":
                product = gradients.mxfp4_product(grad, operand, rotation)
            else:
                product = grad @ operand.to(grad.dtype)
            return rotate(product if unclipped is None else product * unclipped, rotation.T)

        rounded = kept_inputs = None
        if inputs is not None:
            rounded, kept_inputs = _round(held, inputs, held.act_global_scale, backward=True)
        weight, kept_weight = _rounded_weight(held, master, grad.dtype, backward=True)
        of_inputs = through(grad, weight, kept_inputs) if for_inputs else None
        of_weight = None
        if for_weight and rounded is not None:
            of_weight = through(grad.T, rounded, kept_weight)
        return of_inputs, of_weight, of_bias, None


def _round(
    held: Held, values: Tensor, global_scale: Tensor, backward: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The rotated, rounded values, and for a backward pass which ones quest did not clip.

    An MXFP8 backward pass rounds the values again before it divides by the global scale.
    """
    config = held.config
    rounding = (config.codec, global_scale, held.rotation)
    if backward and config.backward_dtype == "mxfp8" and config.forward_method == "abs_max":
        return minifloats.dequantize(*minifloats.quantize(values, *rounding), config.codec), None
    mask = backward and config.forward_method == "quest"
    return minifloats.fake_quantize(values, *rounding, mask=mask)


def _rounded_weight(
    held: Held, master: Tensor | None, dtype: torch.dtype, backward: bool = False
) -> tuple[Tensor, Tensor | None]:
    """As `_round` gives it, in whichever way the layer stores it."""
    config = held.config
    if config.store_master_weights:
        return _round(held, _master(held, master), held.weight_global_scale, backward)
    if config.pseudoquantization:
        return held.weight(), None
    packing, parts = held.packed()
    if config.backward_dtype == "mxfp8":
        return minifloats.dequantize(*fp4_weights.operands(packing, parts)[:3]), None
    return minifloats.dequantize(*fp4_weights.operands(packing, parts), dtype), None


def _master(held: Held, master: Tensor | None) -> Tensor:
    return held.weight() if master is None else master
