"""Adam and AdamW."""

import math
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from dsquant.config import AdamSettings, AdEMAMixSettings
from dsquant.kernels import rules
from dsquant.optim.base import QuantizedOptimizer
from dsquant.optim.options import DEFAULT_BITS

# Rounding the first moment may lengthen the next step by at most this many learning rates.
# Less would cut into the wide levels of a steady gradient, and bias it.
ROUNDING_SLACK = {4: 0.5, 8: 0.25, 32: 0.0}


def adam_scalars(settings: AdamSettings | AdEMAMixSettings, step: int) -> rules.Scalars:
    """The coefficients of AdamW's step number `step`, counted from 1."""
    beta1, beta2 = settings.betas[:2]
    return rules.Scalars(
        grad_sign=settings.grad_sign,
        decay=1 - settings.lr * settings.weight_decay,
        eps=settings.eps,
        rate1=1 - beta1,
        step1=settings.lr / (1 - beta1**step),
        slack1=ROUNDING_SLACK[settings.bits] * (1 - beta1**step),
        beta2=beta2,
        rate2=1 - beta2,
        unbias2=1 / math.sqrt(1 - beta2**step),
    )


class Adam(QuantizedOptimizer[AdamSettings]):
    """`torch.optim.Adam` with its moments in `bits` bits: 4, 8 or 32, also per group.

    `options` are those of every dsquant optimizer.
    """

    _schema = AdamSettings
    _moments = rules.ADAMW.moments

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        bits: int = DEFAULT_BITS,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, bits=bits)
        defaults.update(decoupled_weight_decay=decoupled_weight_decay)
        super().__init__(params, defaults, options)

    def _update_rule(self, settings: AdamSettings, step: int) -> tuple[rules.Rule, rules.Scalars]:
        scalars = adam_scalars(settings, step)
        if settings.decoupled_weight_decay or not settings.weight_decay:
            return rules.ADAMW, scalars
        return rules.ADAM, scalars._replace(l2=settings.weight_decay, decay=1.0)


class AdamW(Adam):
    """`torch.optim.AdamW` with its moments in `bits` bits: 4, 8 or 32, also per group.

    `options` are those of every dsquant optimizer.
    """

    _not_loaded = ("bits", "master_bits", "decoupled_weight_decay")

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        bits: int = DEFAULT_BITS,
        **options: Any,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, bits=bits)
        defaults.update(decoupled_weight_decay=True)
        QuantizedOptimizer.__init__(self, params, defaults, options)
