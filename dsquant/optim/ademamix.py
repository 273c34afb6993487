"""AdEMAMix (Pagliardini, Ablin and Grangier, 2024): AdamW plus a slow average of the gradient."""

import math
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from dsquant.config import AdEMAMixSettings
from dsquant.kernels import rules
from dsquant.optim.adam import adam_scalars
from dsquant.optim.base import QuantizedOptimizer
from dsquant.optim.build.arguments import DEFAULT_BITS

# Rounding may add this share of the denominator, and of the average itself, to the slow average.
# The first is small because an error stays for thousands of steps; the second spans a level.
SLOW_SLACK, SLOW_SLACK_OF_ITSELF = 0.01, 0.125


class AdEMAMix(QuantizedOptimizer[AdEMAMixSettings]):
    """AdEMAMix with its moments in `bits` bits: 4, 8 or 32, also per group.

    The slow average keeps 8 bits at `bits=4`. Its weight rises to `alpha` over `t_alpha` steps,
    and its decay from `betas[0]` to `betas[2]` over `t_beta3` steps; None means from the start.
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
        **options: Any,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, alpha=alpha, t_alpha=t_alpha, t_beta3=t_beta3, eps=eps)
        defaults.update(weight_decay=weight_decay, bits=bits)
        super().__init__(params, defaults, options)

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
            rate3=1 - beta3,
            step3=settings.lr * alpha,
            slack3=SLOW_SLACK,
            own_size3=SLOW_SLACK_OF_ITSELF / SLOW_SLACK,
        )
