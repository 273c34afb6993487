"""AdEMAMix (Pagliardini, Ablin and Grangier, 2024): AdamW plus a slow average of the gradient."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from dsquant.config import SMALLEST_QUANTIZED, AdEMAMixSettings
from dsquant.kernels import rules
from dsquant.optim.adam import adam_moments, adam_scalars
from dsquant.optim.base import QuantizedOptimizer
from dsquant.optim.build.arguments import DEFAULT_BITS

# Rounding may add these shares of the denominator, and of the slow average itself, to that average.
# The first is small because an error lasts thousands of steps. The second lets it reach a level.
SLOW_TOLERANCE, SLOW_RELATIVE_TOLERANCE = 0.01, 0.125


class AdEMAMix(QuantizedOptimizer[AdEMAMixSettings]):
    """AdEMAMix with quantized moments. With AdamW's bias-corrected moments m̂ and v̂:

        s = β3 s + (1 - β3) g
        w = (1 - lr weight_decay) w - lr (m̂ + alpha s) / (√v̂ + eps)

    Args:
        params, lr, eps, weight_decay: As in `AdamW`.
        betas: The decay rates of m, v and the slow average s, which keeps 8 bits at `bits=4`.
        alpha: The weight of s.
        t_alpha: The steps over which that weight rises from 0. None means at once.
        t_beta3: The steps over which the decay rate of s rises from β1 to β3. None means at once.

    `QuantizedOptimizer` describes the other keywords.
    """

    _schema = AdEMAMixSettings
    _moments = rules.ADEMAMIX.moments

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        bits: int = DEFAULT_BITS,
        master_bits: int = 16,
        seed: int = 0,
        maximize: bool = False,
        paged: bool | None = None,
        gradient_release: bool = False,
        min_8bit_size: int = SMALLEST_QUANTIZED,
        **compatibility: object,
    ) -> None:
        super().__init__(params, locals(), compatibility)

    @classmethod
    def moments_of(cls, group: Mapping[str, Any]) -> tuple[rules.Moment, ...]:
        return adam_moments(rules.ADEMAMIX, group)

    def _update_rule(
        self, settings: AdEMAMixSettings, step: int
    ) -> tuple[rules.Rule, rules.Scalars]:
        alpha, (beta1, _, beta3) = settings.alpha, settings.betas
        if settings.t_alpha is not None:
            alpha *= min(step / settings.t_alpha, 1)
        if settings.t_beta3 is not None and step < settings.t_beta3:
            # The half-life, -1 / log(beta), grows linearly.
            done = step / settings.t_beta3
            beta3 = min(
                beta3, math.exp(1 / ((1 - done) / math.log(beta1) + done / math.log(beta3)))
            )
        return rules.ADEMAMIX, adam_scalars(settings, step)._replace(
            one_minus_beta3=1 - beta3,
            slow_step_size=settings.lr * alpha,
            third_tolerance=SLOW_TOLERANCE,
            slow_error_weight=SLOW_RELATIVE_TOLERANCE / SLOW_TOLERANCE,
        )
