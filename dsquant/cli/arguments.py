"""What the commands' arguments share."""

import argparse
import dataclasses
import math
from collections.abc import Callable
from typing import Any


def at_least(least: int, kind: Callable[[str], float] = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return kind(text)

    return number


def as_options(kind: Any, arguments: argparse.Namespace) -> Any:
    """The dataclass `kind`, filled from the arguments of its fields' names."""
    return kind(
        **{field.name: getattr(arguments, field.name) for field in dataclasses.fields(kind)}
    )


def add_model_arguments(parser: argparse.ArgumentParser, formats: str) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a hub name or a folder")
    add("--format", help=formats)
    add("--group-size", type=at_least(1), metavar="N", help="weights that share a range (64)")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="default: the model's")
