"""Adam and AdamW."""

import math
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from dsquant.config import AdamSettings, AdEMAMixSettings
from dsquant.kernels import rules
from dsquant.optim.base import QuantizedOptimizer
from dsquant.optim.build.arguments import DEFAULT_BITS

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
    # The kind of decay where none is stated, and whether the peers of this name disagree on it.
    _decoupled: ClassVar[bool] = False
    _warns_of_decay = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bits: int = DEFAULT_BITS,
        decoupled_weight_decay: bool | None = None,
        **options: Any,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, bits=bits)
        if decoupled_weight_decay is None:
            decoupled_weight_decay = self._decoupled
            if options.keys() & {"optim_bits", "is_paged"}:  # the call was bitsandbytes'
                self._warns_of_decay = not self._decoupled
        else:
            self._warns_of_decay = False
        defaults.update(decoupled_weight_decay=decoupled_weight_decay, amsgrad=amsgrad)
        super().__init__(params, defaults, options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        stated = "decoupled_weight_decay" in param_group
        super().add_param_group(param_group)
        if not stated:
            self._warn_of_unstated_decay(param_group)

    def _loaded_groups(self, state_dict: dict[str, Any]) -> list[dict[str, Any]]:
        groups = super()._loaded_groups(state_dict)
        for saved, group in zip(state_dict["param_groups"], groups, strict=True):
            if "decoupled_weight_decay" not in saved:
                self._warn_of_unstated_decay(group)
        return groups

    def _warn_of_unstated_decay(self, group: Mapping[str, Any]) -> None:
        if self._warns_of_decay and group["weight_decay"] and not group["decoupled_weight_decay"]:
            warnings.warn(
                f"{type(self).__name__} adds weight_decay to the gradient, as PyTorch's and "
                "torchao's Adam do, while bitsandbytes' decays the weight as AdamW does. Pass "
                "decoupled_weight_decay=True for bitsandbytes' rule, or False to keep this one.",
                stacklevel=1,
            )

    @classmethod
    def moments_of(cls, group: Mapping[str, Any]) -> tuple[rules.Moment, ...]:
        return (rules.ADAMW_AMSGRAD if group.get("amsgrad") else rules.ADAMW).moments

    def _update_rule(self, settings: AdamSettings, step: int) -> tuple[rules.Rule, rules.Scalars]:
        scalars = adam_scalars(settings, step)
        if settings.decoupled_weight_decay or not settings.weight_decay:
            return rules.ADAMW_AMSGRAD if settings.amsgrad else rules.ADAMW, scalars
        rule = rules.ADAM_AMSGRAD if settings.amsgrad else rules.ADAM
        return rule, scalars._replace(l2=settings.weight_decay, decay=1.0)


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
        amsgrad: bool = False,
        *,
        bits: int = DEFAULT_BITS,
        **options: Any,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, bits=bits)
        defaults.update(decoupled_weight_decay=True, amsgrad=amsgrad)
        QuantizedOptimizer.__init__(self, params, defaults, options)
