"""The optimizers' settings, which constructors, groups, JSON and YAML share."""

from typing import Annotated, Literal, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field

from dsquant.config.validation import Beta, Bits, Integer, MasterBits, NonNegative, Real, Steps

SMALLEST_QUANTIZED = 4096
MUON_NEEDS_8_BITS = (
    "Muon's momentum cannot have bits=4, since orthogonalizing magnifies the rounding errors and "
    'training gets worse. Use 8; a group with "use_muon": False may have 4'
)


class OptimizerSettings(BaseModel):
    """One parameter group. Defaults are in the optimizers' signatures."""

    model_config = ConfigDict(frozen=True)

    lr: NonNegative
    weight_decay: NonNegative
    bits: Bits
    seed: Integer
    maximize: bool
    master_bits: MasterBits = 16

    @property
    def grad_sign(self) -> float:
        return -1.0 if self.maximize else 1.0


class OptimizerOptions(BaseModel):
    """What holds for a whole optimizer. No state dict stores it."""

    model_config = ConfigDict(frozen=True)

    paged: bool = False
    gradient_release: bool = False
    min_8bit_size: Annotated[Integer, Field(ge=0)] = SMALLEST_QUANTIZED


class AdamSettings(OptimizerSettings):
    betas: tuple[Beta, Beta]
    eps: NonNegative
    decoupled_weight_decay: bool
    amsgrad: bool = False


class AdEMAMixSettings(OptimizerSettings):
    betas: tuple[Beta, Beta, Beta]
    eps: NonNegative
    alpha: NonNegative
    t_alpha: Steps | None
    t_beta3: Steps | None

    @pydantic.model_validator(mode="after")
    def _schedule_has_logarithms(self) -> Self:
        if self.t_beta3 is not None and 0 in (self.betas[0], self.betas[2]):
            raise ValueError("t_beta3 needs the first and the third of betas to be above 0")
        return self


class GroupPatterns(BaseModel):
    """A config's "groups": the arguments of `parameter_groups`."""

    float32: str | list[str] = []
    no_decay: str | list[str] = []


class LionSettings(OptimizerSettings):
    betas: tuple[Beta, Beta]


class MuonSettings(OptimizerSettings):
    use_muon: bool | None  # None only in the defaults, where it leaves the choice to each parameter
    momentum: Beta
    nesterov: bool
    ns_coefficients: tuple[Real, Real, Real]
    ns_steps: Annotated[Integer, Field(ge=0, lt=100)]
    adjust_lr_fn: Literal["original", "match_rms_adamw"] | None
    eps: NonNegative
    betas: tuple[Beta, Beta] = (0.9, 0.95)  # only AdamW's groups have the key
    # Only the defaults have these. They become the lr, betas and eps of AdamW's groups.
    adamw_lr: NonNegative | None = None
    adamw_betas: tuple[Beta, Beta] = (0.9, 0.95)
    adamw_eps: NonNegative = 1e-8

    @pydantic.model_validator(mode="after")
    def _momentum_has_8_bits(self) -> Self:
        if self.bits == 4 and self.use_muon is not False:
            raise ValueError(MUON_NEEDS_8_BITS)
        return self


class SGDSettings(OptimizerSettings):
    momentum: NonNegative
    dampening: Real
    nesterov: bool

    @pydantic.model_validator(mode="after")
    def _nesterov_has_momentum(self) -> Self:
        if self.nesterov and (self.dampening or not self.momentum):
            raise ValueError("nesterov needs a momentum above 0 and no dampening")
        return self
