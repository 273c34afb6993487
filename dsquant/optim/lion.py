"""Lion (Chen and others, 2023): steps of one size, by the sign of a blended average."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from dsquant.config import LionSettings
from dsquant.kernels import rules
from dsquant.optim.base import QuantizedOptimizer
from dsquant.optim.build.arguments import DEFAULT_BITS

# Rounding may add this many times the gradient's and the average's own sizes to the average.
ROUNDING_SLACK = 1.0


class Lion(QuantizedOptimizer[LionSettings]):
    """Lion with its one moment in `bits` bits: 4, 8 or 32, also per group.

    The weight decay is decoupled. `options` are those of every dsquant optimizer.
    """

    _schema = LionSettings
    _moments = rules.LION.moments

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        bits: int = DEFAULT_BITS,
        **options: Any,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, weight_decay=weight_decay, bits=bits)
        super().__init__(params, defaults, options)

    def _update_rule(self, settings: LionSettings, step: int) -> tuple[rules.Rule, rules.Scalars]:
        return rules.LION, rules.Scalars(
            grad_sign=settings.grad_sign,
            decay=1 - settings.lr * settings.weight_decay,
            rate1=1 - settings.betas[0],
            rate2=1 - settings.betas[1],
            step1=settings.lr,
            slack1=ROUNDING_SLACK,
        )
