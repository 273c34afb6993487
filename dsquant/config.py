"""The typed settings that constructors, parameter groups, JSON and YAML all share."""

import difflib
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from dsquant.errors import ConfigError

Schema = TypeVar("Schema", bound=BaseModel)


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
    eps: NonNegative
    weight_decay: NonNegative
    bits: Annotated[Literal[4, 8, 32], BeforeValidator(_bits)]
    seed: Integer
    maximize: bool


class AdamSettings(OptimizerSettings):
    betas: tuple[Beta, Beta]
    decoupled_weight_decay: bool


class AdEMAMixSettings(OptimizerSettings):
    betas: tuple[Beta, Beta, Beta]
    alpha: NonNegative
    t_alpha: Steps | None
    t_beta3: Steps | None

    @pydantic.model_validator(mode="after")
    def _schedule_has_logarithms(self) -> Self:
        if self.t_beta3 is not None and 0 in (self.betas[0], self.betas[2]):
            raise ValueError("t_beta3 needs the first and the third of betas to be above 0")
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
