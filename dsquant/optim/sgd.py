"""Stochastic gradient descent with momentum."""

import math

import torch
from torch.optim.optimizer import ParamsT

from dsquant.config import SMALLEST_QUANTIZED, SGDSettings
from dsquant.kernels import rules
from dsquant.optim.base import QuantizedOptimizer
from dsquant.optim.build.arguments import DEFAULT_BITS


class SGD(QuantizedOptimizer[SGDSettings]):
    """`torch.optim.SGD` with its momentum quantized. With g the gradient plus weight_decay w:

        m = momentum m + (1 - dampening) g      (at the first step, m = g)
        w = w - lr m                            (with nesterov, w - lr (g + momentum m))

    The positional arguments are PyTorch's, but `momentum` defaults to 0.9, since without it there
    is no state to quantize. `QuantizedOptimizer` describes the keywords.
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
        master_bits: int = 16,
        seed: int = 0,
        maximize: bool = False,
        paged: bool | None = None,
        gradient_release: bool = False,
        min_8bit_size: int = SMALLEST_QUANTIZED,
        **compatibility: object,
    ) -> None:
        super().__init__(params, locals(), compatibility)

    def _update_rule(self, settings: SGDSettings, step: int) -> tuple[rules.Rule, rules.Scalars]:
        lr, momentum = settings.lr, settings.momentum
        return rules.SGD, rules.Scalars(
            grad_sign=settings.grad_sign,
            l2=settings.weight_decay,
            momentum=momentum,
            one_minus_beta1=1 - settings.dampening if step > 1 and momentum else 1.0,
            step_size=lr * momentum if settings.nesterov else lr,
            nesterov_step_size=lr if settings.nesterov else 0.0,
            first_tolerance=math.inf,  # no division magnifies a rounding error
        )
