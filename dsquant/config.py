"""The typed settings that constructors, parameter groups, JSON and YAML all share."""

import difflib
import math
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from dsquant.errors import ConfigError

Schema = TypeVar("Schema", bound=BaseModel)

SMALLEST_QUANTIZED = 4096


def _number(value: Any) -> Any:
    """Pydantic would take True for 1, and refuse a tensor."""
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value.item() if math.prod(getattr(value, "shape", [0])) == 1 else value


def _bits(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else _number(value)


Real = Annotated[float, BeforeValidator(_number), Field(allow_inf_nan=False)]
Integer = Annotated[int, BeforeValidator(_number)]
NonNegative = Annotated[Real, Field(ge=0)]
Beta = Annotated[Real, Field(ge=0, lt=1)]
Steps = Annotated[Integer, Field(gt=0)]


class OptimizerSettings(BaseModel):
    """One parameter group. Defaults are in the optimizers' signatures."""

    model_config = ConfigDict(frozen=True)

    lr: NonNegative
    weight_decay: NonNegative
    bits: Annotated[Literal[4, 8, 32], BeforeValidator(_bits)]
    seed: Integer
    maximize: bool
    master_bits: Annotated[Literal[16, 24, 32], BeforeValidator(_bits)] = 16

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


class SGDSettings(OptimizerSettings):
    momentum: NonNegative
    dampening: Real
    nesterov: bool

    @pydantic.model_validator(mode="after")
    def _nesterov_has_momentum(self) -> Self:
        if self.nesterov and (self.dampening or not self.momentum):
            raise ValueError("nesterov needs a momentum above 0 and no dampening")
        return self


def parse(schema: type[Schema], values: Mapping[str, Any], where: str) -> Schema:
    """Validate `values`. The error names `where`, each wrong key, and the value that it had."""
    try:
        return schema.model_validate(values)
    except pydantic.ValidationError as error:
        problems = []
        for problem in error.errors():
            message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
            if path := problem["loc"]:
                key = str(path[0])
                if problem["type"] == "missing":
                    message = "has too few entries" if key in values else "is missing"
                given = f"={values[key]!r}" if key in values else ""
                message = f"{key}{given}: {message}"
            problems.append(message)
        raise ConfigError(f"{where}: {'; '.join(dict.fromkeys(problems))}") from None


def unknown_name(kind: str, name: object, known: Iterable[str], where: str) -> ConfigError:
    """The error for a name that is not one of `known`, with the nearest that is."""
    known = sorted(known)
    nearest = difflib.get_close_matches(str(name), known, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {', '.join(known)}."
    return ConfigError(f"{where}: unknown {kind} {name!r}. {hint}")


def refuse_near_miss(key: object, known: Collection[str], where: str) -> None:
    """For places that allow keys of other owners: refuse only what looks like a slip."""
    if key not in known and difflib.get_close_matches(str(key), known, n=1, cutoff=0.85):
        raise unknown_name("key", key, known, where)


def matching(names: Collection[str], patterns: str | Iterable[str], argument: str) -> set[str]:
    """The dotted names in which a glob matches whole components. Each glob must match some."""
    matched = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise ConfigError(f"{argument} takes patterns of names, not {pattern!r}")
        found = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not found:
            components = {component for name in names for component in name.split(".")}
            raise unknown_name("layer", pattern, components, argument)
        matched |= found
    return matched
