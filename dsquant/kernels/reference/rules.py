"""The update rules, with w the weight, g the gradient, t the step, and m, v and s the moments.

Each returns the gradient that it used, the new weight, the new moments, and each moment's error
scale (see `Scalars`). Every rule but SGD, coupled Adam and `muon` first multiplies w by
1 - lr * decay.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from dsquant.formats.state import SMALLEST_UNSIGNED
from dsquant.kernels.reference.floats import square_root
from dsquant.kernels.rules import Scalars

RuleResult = tuple[Tensor, Tensor, list[Tensor], list[Tensor]]


def _averages(s: Scalars, grad: Tensor, moments: list[Tensor]) -> tuple[Tensor, Tensor]:
    mean = moments[0] + (grad - moments[0]) * s.one_minus_beta1
    square = moments[1] * s.beta2 + grad * grad * s.one_minus_beta2
    # A gradient whose square underflows must still leave a second moment beside the first.
    return mean, torch.maximum(square, grad.abs().clamp(max=SMALLEST_UNSIGNED))


def _descend(s: Scalars, weight: Tensor, mean: Tensor, square: Tensor) -> tuple[Tensor, Tensor]:
    denominator = square_root(square) * s.inverse_root_bias + s.eps
    return weight * s.decay - mean * s.step_size / denominator, denominator


def settle(s: Scalars, weight: Tensor, mean: Tensor, stored: Tensor, denominator: Tensor) -> Tensor:
    """Move w now by all that the rounding of m will add to its later steps, or take from them."""
    lost = (mean.abs() - stored.abs()) * s.settling_step_size / denominator
    return weight - lost.clamp(max=s.settling_limit) * mean.sign()


def adamw(s: Scalars, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> RuleResult:
    """m = β1 m + (1 - β1) g;  v = β2 v + (1 - β2) g²;  w -= lr m̂ / (√v̂ + ε).

    The bias corrections are m̂ = m / (1 - β1^t) and v̂ = v / (1 - β2^t).
    """
    mean, square = _averages(s, grad, moments)
    weight, denominator = _descend(s, weight, mean, square)
    return grad, weight, [mean, square], [denominator, denominator]


def adam(s: Scalars, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> RuleResult:
    """AdamW's rule on g + decay * w."""
    return adamw(s, weight, grad + weight * s.l2, moments)


def adamw_amsgrad(s: Scalars, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> RuleResult:
    """AdamW's rule, dividing by the largest v so far."""
    mean, square = _averages(s, grad, moments)
    largest = torch.maximum(square, moments[2])
    weight, denominator = _descend(s, weight, mean, largest)
    return grad, weight, [mean, square, largest], [denominator] * 3


def adam_amsgrad(s: Scalars, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> RuleResult:
    """AMSGrad's rule on g + decay * w."""
    return adamw_amsgrad(s, weight, grad + weight * s.l2, moments)


def ademamix(s: Scalars, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> RuleResult:
    """AdamW's rule, and then s = β3 s + (1 - β3) g;  w -= lr alpha s / (√v̂ + ε)."""
    grad, weight, (mean, square), (denominator, _) = adamw(s, weight, grad, moments)
    slow = moments[2] + (grad - moments[2]) * s.one_minus_beta3
    weight = weight - slow * s.slow_step_size / denominator
    # A large average has wide levels, which the small tolerance alone would not span.
    error_scale = denominator + slow.abs() * s.slow_error_weight
    return grad, weight, [mean, square, slow], [denominator, denominator, error_scale]


def lion(s: Scalars, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> RuleResult:
    """w -= lr sign(β1 m + (1 - β1) g);  m = β2 m + (1 - β2) g."""
    change = grad - moments[0]
    weight = weight * s.decay - (moments[0] + change * s.one_minus_beta1).sign() * s.step_size
    mean = moments[0] + change * s.one_minus_beta2
    return grad, weight, [mean], [grad.abs() + mean.abs()]


def sgd(s: Scalars, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> RuleResult:
    """g += decay * w;  m = μ m + (1 - dampening) g;  w -= lr m, or lr (μ m + g) with Nesterov."""
    grad = grad + weight * s.l2
    buffer = moments[0] * s.momentum + grad * s.one_minus_beta1
    weight = weight - (buffer * s.step_size + grad * s.nesterov_step_size)
    return grad, weight, [buffer], [torch.ones_like(buffer)]


def muon(s: Scalars, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> RuleResult:
    """m = β m + (1 - β) g. In w's place it writes m, or β m + (1 - β) g with Nesterov."""
    mean = moments[0] + (grad - moments[0]) * s.one_minus_beta1
    return grad, mean + (grad - mean) * s.nesterov_step_size, [mean], [torch.ones_like(mean)]


def descent(s: Scalars, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> RuleResult:
    """w -= lr g."""
    return grad, weight * s.decay - grad * s.step_size, [], []


RULES: dict[str, Callable[[Scalars, Tensor, Tensor, list[Tensor]], RuleResult]] = {
    rule.__name__: rule
    for rule in (adamw, adam, adamw_amsgrad, adam_amsgrad, ademamix, lion, sgd, muon, descent)
}
