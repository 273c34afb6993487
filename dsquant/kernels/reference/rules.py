"""The update rules.

Each returns the gradient that it used, the new weight, the new moments, and for each moment the
yardstick of its rounding slack.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from dsquant.formats.state import SMALLEST_UNSIGNED
from dsquant.kernels.reference.floats import square_root
from dsquant.kernels.rules import Scalars

RuleResult = tuple[Tensor, Tensor, list[Tensor], list[Tensor]]


def _averages(s: Scalars, grad: Tensor, moments: list[Tensor]) -> tuple[Tensor, Tensor]:
    mean = moments[0] + (grad - moments[0]) * s.rate1
    square = moments[1] * s.beta2 + grad * grad * s.rate2
    # A gradient whose square underflows must still leave a second moment beside the first.
    return mean, torch.maximum(square, grad.abs().clamp(max=SMALLEST_UNSIGNED))


def _descend(s: Scalars, weight: Tensor, mean: Tensor, square: Tensor) -> tuple[Tensor, Tensor]:
    denominator = square_root(square) * s.unbias2 + s.eps
    return weight * s.decay - mean * s.step1 / denominator, denominator


def adamw(s: Scalars, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> RuleResult:
    mean, square = _averages(s, grad, moments)
    weight, denominator = _descend(s, weight, mean, square)
    return grad, weight, [mean, square], [denominator, denominator]


def adam(s: Scalars, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> RuleResult:
    return adamw(s, weight, grad + weight * s.l2, moments)


def adamw_amsgrad(s: Scalars, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> RuleResult:
    mean, square = _averages(s, grad, moments)
    largest = torch.maximum(square, moments[2])
    weight, denominator = _descend(s, weight, mean, largest)
    return grad, weight, [mean, square, largest], [denominator] * 3


def adam_amsgrad(s: Scalars, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> RuleResult:
    return adamw_amsgrad(s, weight, grad + weight * s.l2, moments)


def ademamix(s: Scalars, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> RuleResult:
    grad, weight, (mean, square), (denominator, _) = adamw(s, weight, grad, moments)
    slow = moments[2] + (grad - moments[2]) * s.rate3
    weight = weight - slow * s.step3 / denominator
    # The slack is small, so a steady gradient's average, whose levels are wide, adds its own size.
    yardstick = denominator + slow.abs() * s.own_size3
    return grad, weight, [mean, square, slow], [denominator, denominator, yardstick]


def lion(s: Scalars, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> RuleResult:
    change = grad - moments[0]
    weight = weight * s.decay - (moments[0] + change * s.rate1).sign() * s.step1
    mean = moments[0] + change * s.rate2
    return grad, weight, [mean], [grad.abs() + mean.abs()]


def sgd(s: Scalars, weight: Tensor, grad: Tensor, moments: list[Tensor]) -> RuleResult:
    grad = grad + weight * s.l2
    buffer = moments[0] * s.momentum + grad * s.rate1
    weight = weight - (buffer * s.step1 + grad * s.grad_step)
    return grad, weight, [buffer], [torch.ones_like(buffer)]


RULES: dict[str, Callable[[Scalars, Tensor, Tensor, list[Tensor]], RuleResult]] = {
    rule.__name__: rule for rule in (adamw, adam, adamw_amsgrad, adam_amsgrad, ademamix, lion, sgd)
}
