"""torch.save files that may be larger than memory, read without running any code in them."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import torch

from dsquant.checkpoint import integrity
from dsquant.errors import CheckpointError, UnsupportedError


def load(source: Any, name: str, allowed: Sequence[Any] = ()) -> Any:
    """Load a stream, or a path, whose tensors are then mapped from the file.

    `name` starts each error. `allowed` lists the classes that the pickle may hold.
    """
    if isinstance(source, Path):
        if not source.is_file():
            raise CheckpointError(f"{name} is missing")
        require_undamaged(source, tensors=False)
    return _load(source, name, allowed, map_location="cpu", mmap=isinstance(source, Path))


def require_undamaged(
    path: Path, start: int = 0, length: int | None = None, *, tensors: bool = True
) -> None:
    if damage := integrity.damage_in(path, start, length, tensors=tensors):
        raise CheckpointError(damage)


def check(path: Path, allowed: Sequence[Any] = ()) -> Any:
    """Like `load`, but gives meta tensors, so that only the pickle is read."""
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


@contextlib.contextmanager
def write_errors_shown() -> Iterator[None]:
    """torch.save hides the OSError of a failed write behind an "unexpected pos" error."""
    try:
        yield
    except RuntimeError as error:
        cause = error.__context__
        while cause and not isinstance(cause, OSError):
            cause = cause.__context__
        raise cause or error from None


def save(content: Any, file: IO[bytes]) -> None:
    with write_errors_shown():
        torch.save(content, file)
