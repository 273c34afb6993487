"""torch.save files that may be larger than memory, read without running any code in them."""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from dsquant.checkpoint import integrity
from dsquant.errors import CheckpointError, UnsupportedError


def load(source: Any, name: str, allowed: Sequence[Any] = ()) -> Any:
    """From a stream, or from a path, whose tensors then stay on disk. Errors start with `name`."""
    if isinstance(source, Path):
        if not source.is_file():
            raise CheckpointError(f"{name} is missing")
        require_sound(source, tensors=False)
    return _load(source, name, allowed, map_location="cpu", mmap=isinstance(source, Path))


def require_sound(
    path: Path, start: int = 0, length: int | None = None, *, tensors: bool = True
) -> None:
    """Or the output's fresh checksums would vouch for what was already damaged."""
    if damage := integrity.damage_in(path, start, length, tensors=tensors):
        raise CheckpointError(damage)


def check(path: Path, allowed: Sequence[Any] = ()) -> Any:
    """As `load`, with meta tensors in place of those in the file, which are not read."""
    return _load(path, str(path), allowed, map_location="meta")


def _load(source: Any, name: str, allowed: Sequence[Any], **options: Any) -> Any:
    try:
        with torch.serialization.safe_globals(list(allowed)):
            return torch.load(source, weights_only=True, **options)
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise UnsupportedError(
                f"{name} holds a {refused[1]}, and loading that could run code. Only tensors, "
                "plain Python values and the engine's own classes are read."
            ) from None
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise CheckpointError(
            f"{name} is truncated, damaged or not in torch.save's zip format ({reason})"
        ) from error


class _Writer:
    """Keeps the OSError of a full disk, which torch.save replaces with an error of its own."""

    def __init__(self, file: io.BufferedWriter) -> None:
        self.file, self.flush = file, file.flush
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return self.file.write(data)
        except OSError as error:
            self.error = error
            raise


def save(content: Any, file: io.BufferedWriter) -> None:
    writer: Any = _Writer(file)
    try:
        torch.save(content, writer)
    except RuntimeError as error:
        raise writer.error or error from None
