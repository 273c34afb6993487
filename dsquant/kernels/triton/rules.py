"""The update rules on a tile. They mirror kernels/reference/rules.py, which has the formulas.

A gradient that is not finite must make its weight NaN. Adam's and Muon's arithmetic does that
unaided, and the other rules add `grad - grad`.
"""

import triton
import triton.language as tl

from dsquant.kernels.triton.codecs import SMALLEST_UNSIGNED
from dsquant.kernels.triton.primitives import SIGN, quotient, to_bits, to_float


@triton.jit
def _averages(s: tl.tuple, grad: tl.tensor, moments: tl.tuple) -> tl.tuple:
    mean = tl.fma(grad - moments[0], s.one_minus_beta1, moments[0])
    square = tl.fma(moments[1], s.beta2, grad * grad * s.one_minus_beta2)
    return mean, tl.maximum(square, tl.minimum(tl.abs(grad), SMALLEST_UNSIGNED))


@triton.jit
def _descend(s: tl.tuple, weight: tl.tensor, mean: tl.tensor, square: tl.tensor) -> tl.tuple:
    denominator = tl.fma(tl.sqrt(square), s.inverse_root_bias, s.eps)
    return tl.fma(weight, s.decay, quotient(mean * -s.step_size, denominator)), denominator


@triton.jit
def settle(
    s: tl.tuple, weight: tl.tensor, mean: tl.tensor, stored: tl.tensor, denominator: tl.tensor
) -> tl.tensor:
    """`stored` is a magnitude."""
    lost = quotient((tl.abs(mean) - stored) * s.settling_step_size, denominator)
    paid = tl.minimum(lost, s.settling_limit)
    return weight - to_float(to_bits(paid) ^ (to_bits(mean) & SIGN))


@triton.jit
def adamw(s: tl.tuple, weight: tl.tensor, grad: tl.tensor, moments: tl.tuple) -> tl.tuple:
    mean, square = _averages(s, grad, moments)
    weight, denominator = _descend(s, weight, mean, square)
    return grad, weight, (mean, square), (denominator, denominator)


@triton.jit
def adam(s: tl.tuple, weight: tl.tensor, grad: tl.tensor, moments: tl.tuple) -> tl.tuple:
    return adamw(s, weight, grad + weight * s.l2, moments)


@triton.jit
def adamw_amsgrad(s: tl.tuple, weight: tl.tensor, grad: tl.tensor, moments: tl.tuple) -> tl.tuple:
    mean, square = _averages(s, grad, moments)
    largest = tl.maximum(square, moments[2])
    weight, denominator = _descend(s, weight, mean, largest)
    return grad, weight, (mean, square, largest), (denominator, denominator, denominator)


@triton.jit
def adam_amsgrad(s: tl.tuple, weight: tl.tensor, grad: tl.tensor, moments: tl.tuple) -> tl.tuple:
    return adamw_amsgrad(s, weight, grad + weight * s.l2, moments)


@triton.jit
def ademamix(s: tl.tuple, weight: tl.tensor, grad: tl.tensor, moments: tl.tuple) -> tl.tuple:
    grad, weight, fast, error_scales = adamw(s, weight, grad, moments)
    denominator = error_scales[0]
    slow = tl.fma(grad - moments[2], s.one_minus_beta3, moments[2])
    weight = weight - quotient(slow * s.slow_step_size, denominator)
    error_scale = tl.fma(tl.abs(slow), s.slow_error_weight, denominator)
    return grad, weight, (fast[0], fast[1], slow), (denominator, denominator, error_scale)


@triton.jit
def lion(s: tl.tuple, weight: tl.tensor, grad: tl.tensor, moments: tl.tuple) -> tl.tuple:
    change = grad - moments[0]
    blend = moments[0] + change * s.one_minus_beta1
    step = tl.where(blend > 0, s.step_size, tl.where(blend < 0, -s.step_size, 0.0))
    weight = weight * s.decay - (step + (grad - grad))
    mean = moments[0] + change * s.one_minus_beta2
    return grad, weight, (mean,), (tl.abs(grad) + tl.abs(mean),)


@triton.jit
def sgd(s: tl.tuple, weight: tl.tensor, grad: tl.tensor, moments: tl.tuple) -> tl.tuple:
    grad = grad + weight * s.l2
    buffer = moments[0] * s.momentum + grad * s.one_minus_beta1
    weight = weight - (buffer * s.step_size + grad * s.nesterov_step_size + (grad - grad))
    return grad, weight, (buffer,), (tl.full(buffer.shape, 1.0, tl.float32),)


@triton.jit
def muon(s: tl.tuple, weight: tl.tensor, grad: tl.tensor, moments: tl.tuple) -> tl.tuple:
    mean = moments[0] + (grad - moments[0]) * s.one_minus_beta1
    direction = mean + (grad - mean) * s.nesterov_step_size
    return grad, direction, (mean,), (tl.full(mean.shape, 1.0, tl.float32),)


@triton.jit
def descent(s: tl.tuple, weight: tl.tensor, grad: tl.tensor, moments: tl.tuple) -> tl.tuple:
    return grad, weight * s.decay - (grad * s.step_size + (grad - grad)), (), ()
