"""Adam and AdamW."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from dsquant.config import SMALLEST_QUANTIZED, AdamSettings, AdEMAMixSettings, MuonSettings
from dsquant.kernels import rules
from dsquant.optim.base import QuantizedOptimizer
from dsquant.optim.build.arguments import DEFAULT_BITS

# Rounding the first moment may lengthen the next step by at most this many learning rates.
# A tighter limit would bias large moments, whose levels are far apart.
ROUNDING_TOLERANCE = {4: 0.5, 8: 0.25, 32: 0.0}
# Making up for a 4-bit first moment's rounding moves a weight by at most this many learning rates.
SETTLING_LIMIT = 2.0
# Above 0.95 a step changes the first moment by too little for 4 bits. Schedules end a hair over it.
_LARGEST_4_BIT_BETA1 = 0.9501


def adam_moments(rule: rules.Rule, group: Mapping[str, Any]) -> tuple[rules.Moment, ...]:
    """The rule's moments, as a group with these betas must keep them."""
    if float(group.get("betas", [0])[0]) <= _LARGEST_4_BIT_BETA1:
        return rule.moments
    return rule.moments[0]._replace(fewest_bits=8), *rule.moments[1:]


def adam_scalars(
    settings: AdamSettings | AdEMAMixSettings | MuonSettings, step: int
) -> rules.Scalars:
    """The coefficients of AdamW's step number `step`, counted from 1."""
    beta1, beta2 = settings.betas[:2]
    bits = adam_moments(rules.ADAMW, vars(settings))[0].codec(settings.bits).bits
    tolerance, later_steps = ROUNDING_TOLERANCE[bits], beta1 / (1 - beta1)
    if bits == 4 and tolerance * later_steps > SETTLING_LIMIT:
        tolerance = SETTLING_LIMIT / later_steps
    return rules.Scalars(
        grad_sign=settings.grad_sign,
        decay=1 - settings.lr * settings.weight_decay,
        eps=settings.eps,
        one_minus_beta1=1 - beta1,
        step_size=settings.lr / (1 - beta1**step),
        first_tolerance=tolerance * (1 - beta1**step),
        beta2=beta2,
        one_minus_beta2=1 - beta2,
        inverse_root_bias=1 / math.sqrt(1 - beta2**step),
        settling_step_size=settings.lr * later_steps,
        settling_limit=settings.lr * SETTLING_LIMIT,
    )


class Adam(QuantizedOptimizer[AdamSettings]):
    """`torch.optim.Adam` with quantized moments. For the gradient g at step t:

        m = β1 m + (1 - β1) g
        v = β2 v + (1 - β2) g²
        w = w - lr (m / (1 - β1^t)) / (√(v / (1 - β2^t)) + eps)

    Args:
        params, lr, betas, eps: As in PyTorch.
        weight_decay: Adds `weight_decay * w` to g.
        amsgrad: Divide by the largest v so far. This keeps a third moment, and v in float32.
        decoupled_weight_decay: Decay the weight as `AdamW` does instead.

    `QuantizedOptimizer` describes the other keywords.
    """

    _schema = AdamSettings
    _moments = rules.ADAMW.moments
    _decoupled = False  # the default of decoupled_weight_decay
    _warns_of_decay = False  # whether the caller may expect the other default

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
        master_bits: int = 16,
        seed: int = 0,
        maximize: bool = False,
        paged: bool | None = None,
        gradient_release: bool = False,
        min_8bit_size: int = SMALLEST_QUANTIZED,
        **compatibility: object,
    ) -> None:
        if decoupled_weight_decay is None:
            decoupled_weight_decay = self._decoupled
            if compatibility.keys() & {"optim_bits", "is_paged"}:  # written for bitsandbytes
                self._warns_of_decay = not self._decoupled
        else:
            self._warns_of_decay = False
        super().__init__(params, locals(), compatibility)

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
        return adam_moments(rules.ADAMW_AMSGRAD if group.get("amsgrad") else rules.ADAMW, group)

    def _update_rule(self, settings: AdamSettings, step: int) -> tuple[rules.Rule, rules.Scalars]:
        scalars = adam_scalars(settings, step)
        if settings.decoupled_weight_decay or not settings.weight_decay:
            return rules.ADAMW_AMSGRAD if settings.amsgrad else rules.ADAMW, scalars
        rule = rules.ADAM_AMSGRAD if settings.amsgrad else rules.ADAM
        return rule, scalars._replace(l2=settings.weight_decay, decay=1.0)


class AdamW(Adam):
    """`torch.optim.AdamW` with quantized moments: w = (1 - lr weight_decay) w, then Adam's step.

    `Adam` and `QuantizedOptimizer` describe the arguments.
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
        master_bits: int = 16,
        seed: int = 0,
        maximize: bool = False,
        paged: bool | None = None,
        gradient_release: bool = False,
        min_8bit_size: int = SMALLEST_QUANTIZED,
        **compatibility: object,
    ) -> None:
        named = {**locals(), "decoupled_weight_decay": True}
        QuantizedOptimizer.__init__(self, params, named, compatibility)
