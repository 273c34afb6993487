"""A config as plain data, from a mapping, a file or base64."""

import base64
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dsquant.config import syntax
from dsquant.errors import ConfigError
from dsquant.utils.text import decode, read_bytes

_IS_YAML = {".yaml": True, ".yml": True, ".json": False, ".jsonc": False, ".hjson": False}


def read_config(
    source: str | os.PathLike[str] | Mapping[str, Any], *, yaml_by_default: bool = False
) -> dict[str, Any]:
    """Read a config into a new dict.

    Args:
        source: a mapping, the path of a JSON or YAML file, or JSON in base64.
        yaml_by_default: how to read a file whose suffix is neither JSON's nor YAML's.
    """
    values: Any = source
    where = "the config"
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if raw := _from_base64(os.fspath(source)):
            where, is_yaml = "the base64 config", False
        else:
            raw = read_bytes(path, syntax.MOST_BYTES + 1)
            where, is_yaml = str(path), _IS_YAML.get(path.suffix.lower(), yaml_by_default)
        if len(raw) > syntax.MOST_BYTES:
            raise syntax.too_large(where)
        text = decode(raw, where)
        values = (syntax.from_yaml if is_yaml else syntax.from_json)(text, where)
        if not values and "{" not in text:  # hjson takes an empty file for an empty object
            values = None
    if not isinstance(values, Mapping):
        raise ConfigError(f"{where} should hold keys and values")
    syntax.require_within_limits(values, where)
    return {key: _copied(value) for key, value in values.items()}


def _from_base64(text: str) -> bytes | None:
    """As in DeepSpeed, an existing file of that name takes precedence."""
    try:
        raw = base64.b64decode(text.strip(), altchars=b"-_", validate=True)
        return raw if "{" in raw.decode() and not os.path.exists(text) else None
    except ValueError:
        return None


def _copied(value: Any) -> Any:
    """A deep copy in which YAML's aliases become separate objects, which deepcopy would not do."""
    if isinstance(value, Mapping):
        return {key: _copied(inner) for key, inner in value.items()}
    return [_copied(inner) for inner in value] if isinstance(value, list) else value


def without_auto(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the values that are "auto", which Trainer or accelerate would fill in."""
    return {
        key: without_auto(value) if isinstance(value, Mapping) else value
        for key, value in settings.items()
        if not (isinstance(value, str) and value == "auto")
    }
