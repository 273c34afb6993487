"""Parsing JSON and YAML, with limits on size and depth so that no file takes long."""

import json
import re
from collections.abc import Mapping
from typing import Any

import hjson
import yaml

from dsquant.errors import ConfigError

MOST_BYTES = 256 * 1024
MOST_LEVELS = 32
_LONGEST_LOOSE_LINE = 16 * 1024

_TAG = "tag:yaml.org,2002:"
_INTEGER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")
_FLOAT = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
# A string or a comment that is never closed matches too, or the search would be quadratic.
_STRING = r'"(?:[^"\\]|\\.)*"?'
_STRING_OR_COMMENT = re.compile(_STRING + r"|(?:#|//)[^\r\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_STRING_OR_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*[\]}])", re.DOTALL)


def from_json(text: str, where: str) -> Any:
    """As DeepSpeed reads it, with comments and trailing commas. No key may come twice."""
    _refuse_long_loose_lines(text, where)
    try:
        return hjson.loads(text, object_pairs_hook=_without_repeats)
    except hjson.HjsonDecodeError as error:
        problem = error.msg.replace(" %r at", "").removesuffix(" starting at")
        raise ConfigError(f"{where}, line {error.lineno}: not valid JSON: {problem}") from None
    except RecursionError:
        raise _too_deep(where) from None
    except IndexError:
        raise ConfigError(f"{where} is not valid JSON: a comment or string never ends") from None
    except (ValueError, OverflowError) as error:
        raise ConfigError(f"{where} is not valid JSON: {error}") from None


def from_yaml(text: str, where: str) -> Any:
    """Numbers are decimal, and no key may come twice."""
    try:
        loader = _Loader(text)
        document = loader.get_single_node()
        require_within_limits(document, where)  # before constructing, which expands `<<`
        return document and loader.construct_document(document)
    except ConfigError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise ConfigError(f"{where}{line}: not valid YAML: {problem}") from None
    except RecursionError:
        raise _too_deep(where) from None
    except Exception as error:  # a value that does not fit its tag (`!!bool x`) can raise anything
        raise ConfigError(f"{where} is not valid YAML: {' '.join(str(error).split())}") from None


def unquoted(value: Any) -> Any:
    """Convert strings such as "3", "1e-4" and "True". Return any other value unchanged."""
    text = value.strip() if isinstance(value, str) and len(value) < 100 else ""
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        number = float(text)
        return int(number) if number.is_integer() and abs(number) < 2**53 else number
    return {"true": True, "false": False}.get(text.lower(), value)


def require_within_limits(data: Any, where: str) -> None:
    """Check the size and depth of plain data or YAML nodes, with every alias expanded."""
    size, waiting = 0, [(data, 1)]
    while waiting:
        value, level = waiting.pop()
        if isinstance(value, yaml.MappingNode):
            value = [node for pair in value.value for node in pair]
        elif isinstance(value, yaml.Node):
            value = value.value
        if isinstance(value, Mapping):
            value = [*value, *value.values()]
        if isinstance(value, list | tuple):
            if level > MOST_LEVELS:
                raise _too_deep(where)
            waiting += [(inner, level + 1) for inner in value]
        size += len(value) if isinstance(value, list | tuple | str) else 0
        if size > MOST_BYTES:
            raise too_large(f"{where}, written out in full,")


def too_large(where: str) -> ConfigError:
    return ConfigError(f"{where} is larger than {MOST_BYTES // 1024} KiB, the limit for a config")


def _too_deep(where: str) -> ConfigError:
    return ConfigError(f"{where} is nested more than {MOST_LEVELS} deep, the limit for a config")


def _refuse_long_loose_lines(text: str, where: str) -> None:
    """Beyond strict JSON, hjson's time can grow with the square of a line's length."""
    lengths = [len(line) for line in text.split("\n")]
    if sum(length**2 for length in lengths) > _LONGEST_LOOSE_LINE**2:
        try:
            json.loads(_without_comments(text))
        except RecursionError:
            raise _too_deep(where) from None
        except ValueError as error:
            raise ConfigError(
                f"{where}, line {lengths.index(max(lengths)) + 1}: lines of {max(lengths)} "
                f"characters are read only in strict JSON, to which comments and trailing commas "
                f"may be added: {error}"
            ) from None


def _without_comments(text: str) -> str:
    """Replace comments and trailing commas with spaces, so that errors keep their position."""

    def blank(match: re.Match[str]) -> str:
        return match[0] if match[0].startswith('"') else re.sub(r".", " ", match[0])

    for pattern in (_STRING_OR_COMMENT, _STRING_OR_TRAILING_COMMA):
        text = pattern.sub(blank, text)
    return text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"the key {key!r} comes twice")
        values[key] = value
    return values


class _Loader(yaml.SafeLoader):
    """PyYAML on its own reads 1e-4 as text, 010 as 8 and 1:30 as 90, and keeps a key's last use."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        if _INTEGER.fullmatch(value):
            return f"{_TAG}int"
        if _FLOAT.fullmatch(value):
            return f"{_TAG}float"
        return f"{_TAG}str" if tag in (f"{_TAG}int", f"{_TAG}float", f"{_TAG}timestamp") else tag

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {key.value!r} comes twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node


_Loader.add_constructor(f"{_TAG}int", lambda _, node: int(node.value))
