"""torch.save files that may be larger than memory, read without running any code in them."""

import io
import math
import os
import pickle
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from dsquant import integrity
from dsquant.convert.request import Plan
from dsquant.errors import CheckpointError, UnsupportedError

# Zeros of a shape and dtype. While sizes are being worked out they are meta tensors.
Allocate = Callable[[Sequence[int], torch.dtype], torch.Tensor]
Build = Callable[[Allocate], Any]

# More than torch.save adds to the data, with the filesystem's rounding.
BYTES_PER_TENSOR, BYTES_PER_FILE = 512, 6144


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


def plan(files: Mapping[str, Build], before: str, after: str, replaced: Sequence[str]) -> Plan:
    """Each file is built twice: of meta tensors for its size, and in earnest to be saved."""
    sizes = [_measure(build) for build in files.values()]

    def write(folder: Path) -> None:
        for name, build in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as file:
                content = build(lambda shape, dtype: _backed_by_file(folder, shape, dtype))
                save(content, file)
                del content

    return Plan(before, after, replaced, sum(sizes), max(sizes), write)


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


def _backed_by_file(folder: Path, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    count = math.prod(shape)
    if not count:
        return torch.zeros(shape, dtype=dtype)
    with tempfile.NamedTemporaryFile(dir=folder) as file:  # the mapping outlives the name
        # With holes in the file, a full disk would kill the process with a signal.
        os.posix_fallocate(file.fileno(), 0, count * dtype.itemsize)
        return torch.from_file(file.name, shared=True, size=count, dtype=dtype).view(tuple(shape))


def _measure(build: Build) -> int:
    storages: dict[int, int] = {}
    tensors: list[torch.Tensor] = []

    class Counter(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not torch.is_tensor(value):
                return None
            tensors.append(value)
            storages[value.untyped_storage()._cdata] = value.untyped_storage().nbytes()
            return 0

    rest = io.BytesIO()
    content = build(lambda shape, dtype: torch.empty(shape, dtype=dtype, device="meta"))
    Counter(rest, torch.serialization.DEFAULT_PROTOCOL).dump(content)
    return sum(storages.values()) + BYTES_PER_TENSOR * len(tensors) + rest.tell() + BYTES_PER_FILE
