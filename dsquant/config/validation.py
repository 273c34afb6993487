"""Checking settings, with errors that name the key and suggest the nearest known one."""

import difflib
import math
import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, TypeVar, get_args

import pydantic
from pydantic import BaseModel, BeforeValidator, Field

from dsquant.config import syntax
from dsquant.errors import ConfigError

Schema = TypeVar("Schema", bound=BaseModel)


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
    """Raise for an unknown key wherever `schema`, or one nested in it, forbids extra keys."""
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


def require_known(
    names: Iterable[object], known: Collection[str], where: str, kind: str = "key"
) -> None:
    for name in names:
        if name not in known:
            raise unknown_name(kind, name, known, where)


def refuse_near_miss(key: object, known: Collection[str], where: str) -> None:
    """Raise only for a likely misspelling, where other programs' keys are allowed."""
    if key not in known and _nearest(key, known, 0.85):
        raise unknown_name("key", key, known, where)


def _nearest(name: object, known: Iterable[str], least_likeness: float) -> str | None:
    """The most similar known name, ignoring case. An anagram always counts as similar."""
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
