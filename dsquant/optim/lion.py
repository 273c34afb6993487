"""Lion (Chen and others, 2023): steps of one size, by the sign of a blended average."""

import torch
from torch.optim.optimizer import ParamsT

from dsquant.config import SMALLEST_QUANTIZED, LionSettings
from dsquant.kernels import rules
from dsquant.optim.base import QuantizedOptimizer
from dsquant.optim.build.arguments import DEFAULT_BITS

# Rounding may add this many times |g| + |m| to the moment m.
ROUNDING_TOLERANCE = 1.0


class Lion(QuantizedOptimizer[LionSettings]):
    """Lion with its one moment quantized. For the gradient g:

        w = (1 - lr weight_decay) w - lr sign(β1 m + (1 - β1) g)
        m = β2 m + (1 - β2) g

    `params` is as in PyTorch, and `betas` is (β1, β2). `QuantizedOptimizer` describes the keywords.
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
        master_bits: int = 16,
        seed: int = 0,
        maximize: bool = False,
        paged: bool | None = None,
        gradient_release: bool = False,
        min_8bit_size: int = SMALLEST_QUANTIZED,
        **compatibility: object,
    ) -> None:
        super().__init__(params, locals(), compatibility)

    def _update_rule(self, settings: LionSettings, step: int) -> tuple[rules.Rule, rules.Scalars]:
        return rules.LION, rules.Scalars(
            grad_sign=settings.grad_sign,
            decay=1 - settings.lr * settings.weight_decay,
            one_minus_beta1=1 - settings.betas[0],
            one_minus_beta2=1 - settings.betas[1],
            step_size=settings.lr,
            first_tolerance=ROUNDING_TOLERANCE,
        )
