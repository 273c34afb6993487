"""The checksum of what this process last wrote to each swap file.

They are kept in memory and not in the files, so an older content (a lost write) fails too. They are
kept by path, since one swapper may read what another wrote.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
import xxhash

from dsquant.errors import SwapError

Result = TypeVar("Result")

_PIECE_BYTES = 2**22  # each has its own hash, so that threads share a large buffer
_THREADS = 8


class Checksum:
    """Worked out in the background. The buffer must stay as it is until `digests` has returned."""

    def __init__(self, buffer: torch.Tensor) -> None:
        self.size = buffer.nbytes
        self._pieces: list[Future[int]] = []
        for piece in buffer.detach().reshape(-1).view(torch.uint8).split(_PIECE_BYTES):
            if piece.is_cpu:
                self._pieces.append(in_background(_hash, piece.numpy()))
            else:  # under GDS. Copied here, behind the work of the caller's stream
                self._pieces.append(_at_once(_hash, piece.cpu().numpy()))

    def digests(self) -> list[int]:
        return [piece.result() for piece in self._pieces]


_written: dict[tuple[str, int], Checksum] = {}  # by path and offset


def note_write(path: str, offset: int, checksum: Checksum) -> None:
    _written[path, offset] = checksum


def forget(folder: Path) -> None:
    for key in list(_written):
        if key[0].startswith(f"{folder}{os.sep}"):
            _written.pop(key, None)


def require_as_written(path: str, offset: int, found: list[int]) -> None:
    """A file of a swapper that was made before dsquant was imported has no checksum."""
    if (written := _written.get((path, offset))) and found != (expected := written.digests()):
        pairs = enumerate(zip(found, expected, strict=False))
        start = _PIECE_BYTES * next((number for number, (a, b) in pairs if a != b), 0)
        raise SwapError(
            f"the swap file {path} is damaged: bytes {offset + start} to "
            f"{offset + min(start + _PIECE_BYTES, written.size)} are not those last written. "
            "Check the disk and what else uses that folder, and start again from the last "
            "checkpoint."
        )


def require_file_as_written(path: str | Path) -> None:
    """For a file that is about to be mapped, and so read without a handle."""
    if written := _written.get((str(path), 0)):
        try:
            with open(path, "rb") as file:
                starts = range(0, written.size, _PIECE_BYTES)
                found = [_hash(file.read(min(_PIECE_BYTES, written.size - at))) for at in starts]
        except OSError as error:
            raise SwapError(f"cannot read the swap file {path}: {error.strerror}") from error
        require_as_written(str(path), 0, found)


def _hash(data: Any) -> int:
    return xxhash.xxh3_64_intdigest(data)  # which releases the GIL


def in_background(function: Callable[..., Result], *args: Any) -> Future[Result]:
    try:
        return _threads(os.getpid()).submit(function, *args)
    except RuntimeError:  # Python is exiting, and an exit handler still uses the model
        return _at_once(function, *args)


def _at_once(function: Callable[..., Result], *args: Any) -> Future[Result]:
    done: Future[Result] = Future()
    done.set_result(function(*args))
    return done


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's."""
    return ThreadPoolExecutor(_THREADS, "dsquant-checksum")
