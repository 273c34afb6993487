"""What the commands' arguments share."""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path

from pydantic import ByteSize, TypeAdapter


def at_least(least: int, kind: Callable[[str], float] = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return kind(text)

    return number


def size(text: str) -> int:
    """Bytes. G and GB are powers of 1000, and Gi and GiB of 1024, in any letter case."""
    # pydantic would read "80" as bytes and "1,5TB" as 1, and does not know "Gi".
    if not re.fullmatch(r"\s*(0|\d{0,18}\.?\d{1,18}\s*([kmgtp]i?b?|b))\s*", text, re.IGNORECASE):
        raise argparse.ArgumentTypeError(
            f"must be a number and a unit, such as 80GB, 1.5T or 81559MiB, not {text!r}"
        )
    return int(TypeAdapter(ByteSize).validate_python(re.sub("i$", "ib", text.strip().lower())))


def add_model_arguments(parser: argparse.ArgumentParser, formats: str) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a hub name or a folder")
    add("--format", help=formats)
    add("--group-size", type=at_least(1), metavar="N", help="weights that share a range (64)")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="default: the model's")


def add_data_arguments(add: Callable[..., object]) -> None:
    """`add` is the `add_argument` of their group."""
    add("--data", type=Path, help="a text or JSON Lines file like what the model will read")
    add("--field", default="text", help="the field of a JSON line that holds the text (text)")
