"""Reading a config, and the typed settings that constructors, groups, JSON and YAML all share."""

import base64
import difflib
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from dsquant import syntax, textfiles
from dsquant.errors import ConfigError

Schema = TypeVar("Schema", bound=BaseModel)

SMALLEST_QUANTIZED = 4096

_IS_YAML = {".yaml": True, ".yml": True, ".json": False, ".jsonc": False, ".hjson": False}


def _number(value: Any) -> Any:
    """Pydantic would take True for 1, and refuse a tensor and "5e8" for an integer."""
    value = syntax.unquoted(value)
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value.item() if math.prod(getattr(value, "shape", [0])) == 1 else value


Real = Annotated[float, BeforeValidator(_number), Field(allow_inf_nan=False)]
Integer = Annotated[int, BeforeValidator(_number)]
NonNegative = Annotated[Real, Field(ge=0)]
Beta = Annotated[Real, Field(ge=0, lt=1)]
Steps = Annotated[Integer, Field(gt=0)]
Bits = Annotated[Literal[4, 8, 32], BeforeValidator(_number)]
WeightBits = Annotated[Literal[4, 8], BeforeValidator(_number)]
MasterBits = Annotated[Literal[16, 24, 32], BeforeValidator(_number)]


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


class SGDSettings(OptimizerSettings):
    momentum: NonNegative
    dampening: Real
    nesterov: bool

    @pydantic.model_validator(mode="after")
    def _nesterov_has_momentum(self) -> Self:
        if self.nesterov and (self.dampening or not self.momentum):
            raise ValueError("nesterov needs a momentum above 0 and no dampening")
        return self


def read_config(
    source: str | os.PathLike[str] | Mapping[str, Any], *, yaml_by_default: bool = False
) -> dict[str, Any]:
    """The settings in a mapping, a JSON or YAML file, or base64 of JSON, as a copy of their own.

    `yaml_by_default` is for a file whose suffix says neither.
    """
    values: Any = source
    where = "the config"
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if raw := _from_base64(os.fspath(source)):
            where, is_yaml = "the base64 config", False
        else:
            raw = textfiles.read_bytes(path, syntax.MOST_BYTES + 1)
            where, is_yaml = str(path), _IS_YAML.get(path.suffix.lower(), yaml_by_default)
        if len(raw) > syntax.MOST_BYTES:
            raise syntax.too_large(where)
        text = textfiles.decode(raw, where)
        values = (syntax.from_yaml if is_yaml else syntax.from_json)(text, where)
        if not values and "{" not in text:  # hjson takes an empty file for an empty object
            values = None
    if not isinstance(values, Mapping):
        raise ConfigError(f"{where} should hold keys and values")
    syntax.require_within_limits(values, where)
    return {key: _copied(value) for key, value in values.items()}


def _from_base64(text: str) -> bytes | None:
    """As in DeepSpeed, a file of that name comes first."""
    try:
        raw = base64.b64decode(text.strip(), altchars=b"-_", validate=True)
        return raw if "{" in raw.decode() and not os.path.exists(text) else None
    except ValueError:
        return None


def _copied(value: Any) -> Any:
    """Unlike deepcopy's, in this copy a change to what a YAML alias repeats stays in one place."""
    if isinstance(value, Mapping):
        return {key: _copied(inner) for key, inner in value.items()}
    return [_copied(inner) for inner in value] if isinstance(value, list) else value


def without_auto(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Less the values that are "auto", which Trainer or accelerate would fill in."""
    return {
        key: without_auto(value) if isinstance(value, Mapping) else value
        for key, value in settings.items()
        if not (isinstance(value, str) and value == "auto")
    }


def parse(schema: type[Schema], values: Mapping[str, Any], where: str) -> Schema:
    """Validate `values`. The error names `where`, each wrong key, and the value that it had."""
    try:
        return schema.model_validate(values)
    except pydantic.ValidationError as error:
        refuse_unknown_keys(schema, values, where)
        problems = []
        for problem in error.errors():
            message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
            if path := problem["loc"]:
                key = str(path[0])
                if problem["type"] == "missing":
                    message = "has too few entries" if key in values else "is missing"
                given = f"={values[key]!r:.200}" if key in values else ""
                message = f"{key}{given}: {message}"
            problems.append(message)
        raise ConfigError(f"{where}: {'; '.join(dict.fromkeys(problems))}") from None


def refuse_unknown_keys(schema: type[BaseModel], values: Any, where: str) -> None:
    """Wherever `schema`, or one inside it, forbids further keys."""
    fields = schema.model_fields
    known = {key: field for name, field in fields.items() for key in (name, field.alias or name)}
    for key, value in values.items() if isinstance(values, Mapping) else ():
        if key in known:
            for kind in (known[key].annotation, *get_args(known[key].annotation)):
                if isinstance(kind, type) and issubclass(kind, BaseModel):
                    refuse_unknown_keys(kind, value, f"{where}.{key}")
        elif schema.model_config.get("extra") == "forbid":
            raise unknown_name("key", key, known, where) from None


def unknown_name(kind: str, name: object, known: Iterable[str], where: str) -> ConfigError:
    """The error for a name that is not one of `known`, with the nearest that is."""
    known = sorted(known)
    nearest = _nearest(name, known, 0.6)
    hint = f"Did you mean {nearest!r}?" if nearest else f"Known: {', '.join(known)}."
    return ConfigError(f"{where}: unknown {kind} {name!r:.200}. {hint}")


def refuse_near_miss(key: object, known: Collection[str], where: str) -> None:
    """For places that allow keys of other owners: refuse only what looks like a slip."""
    if key not in known and _nearest(key, known, 0.85):
        raise unknown_name("key", key, known, where)


def _nearest(name: object, known: Iterable[str], least_likeness: float) -> str | None:
    """Letter case aside. Swapped letters are a slip however short the name."""
    # In text from a web page, hjson takes curly quotes and no-break spaces for part of a key.
    given = re.sub(r"^\W+|\W+$", "", str(name)[:200]).lower()
    folded = {each.lower(): each for each in known}
    nearest = difflib.get_close_matches(given, folded, n=1, cutoff=least_likeness)
    nearest += [each for each in folded if sorted(each) == sorted(given)]
    return folded[nearest[0]] if nearest else None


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
