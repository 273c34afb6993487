"""Stochastic gradient descent with momentum."""

import math
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from dsquant.config import SGDSettings
from dsquant.kernels import rules
from dsquant.optim.base import QuantizedOptimizer
from dsquant.optim.build.arguments import DEFAULT_BITS


class SGD(QuantizedOptimizer[SGDSettings]):
    """`torch.optim.SGD` with its momentum in `bits` bits: 4, 8 or 32, also per group.

    Its momentum defaults to 0.9, since without any there is no state to quantize.
    `options` are those of every dsquant optimizer.
    """

    _schema = SGDSettings
    _moments = rules.SGD.moments

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        momentum: float = 0.9,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        bits: int = DEFAULT_BITS,
        **options: Any,
    ) -> None:
        defaults = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay)
        super().__init__(params, dict(defaults, nesterov=nesterov, bits=bits), options)

    def _update_rule(self, settings: SGDSettings, step: int) -> tuple[rules.Rule, rules.Scalars]:
        lr, momentum = settings.lr, settings.momentum
        return rules.SGD, rules.Scalars(
            grad_sign=settings.grad_sign,
            l2=settings.weight_decay,
            momentum=momentum,
            rate1=1 - settings.dampening if step > 1 and momentum else 1.0,
            step1=lr * momentum if settings.nesterov else lr,
            grad_step=lr if settings.nesterov else 0.0,
            slack1=math.inf,  # nothing divides the buffer, so no rounding error is magnified
        )
