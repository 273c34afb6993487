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
_MOST_THREADS = 8


class Checksum:
    """The buffer must stay as it is until `digests` has returned.

    `ahead` says that the caller has other work meanwhile. Otherwise a small buffer is hashed sooner
    than a thread wakes.
    """

    def __init__(self, buffer: torch.Tensor, ahead: bool) -> None:
        self.size = buffer.nbytes
        self._digests: list[int] = []
        self._left: list[tuple[Any, Future[int] | None]] = []
        pieces = buffer.detach().reshape(-1).view(torch.uint8).split(_PIECE_BYTES)
        if not buffer.is_cpu:  # under GDS. Copied here, behind the work of the caller's stream
            self._digests = [_hash(piece.cpu().numpy()) for piece in pieces]
            return
        shared = ahead or len(pieces) > 2
        for data in (piece.numpy() for piece in pieces):
            self._left.append((data, _submit("hash", _hash, data) if shared else None))

    def digests(self) -> list[int]:
        """The caller hashes, from the end, what no thread has begun."""
        while self._left:
            data, task = self._left[-1]
            self._digests.insert(0, task.result() if task and not task.cancel() else _hash(data))
            self._left.pop()
        return self._digests


_written: dict[tuple[str, int], Checksum] = {}  # by path and offset


def note_write(path: str, offset: int, checksum: Checksum) -> None:
    _written[path, offset] = checksum


def note_file(path: str) -> None:
    """For a file that DeepSpeed's own swapper wrote."""
    data = torch.from_file(path, size=os.path.getsize(path), dtype=torch.uint8)
    note_write(path, 0, checksum := Checksum(data, ahead=False))
    checksum.digests()


def forget(folder: Path) -> None:
    for key in list(_written):
        if key[0].startswith(f"{folder}{os.sep}"):
            _written.pop(key, None)


def require_as_written(path: str, offset: int, found: list[int]) -> None:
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
    """This releases the GIL. `xxh3_64_intdigest` keeps it in xxhash 3.5, so threads would idle."""
    return xxhash.xxh3_64(data).intdigest()


def wait_in_background(wait: Callable[[], None]) -> Future[None] | None:
    return _submit("wait", wait)


def _submit(job: str, function: Callable[..., Result], *args: Any) -> Future[Result] | None:
    try:
        return _threads(job, os.getpid()).submit(function, *args)
    except RuntimeError:  # Python is exiting, and an exit handler still uses the model
        return None


@functools.cache
def _threads(job: str, process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's. Those that hash leave the caller a core."""
    cores = len(os.sched_getaffinity(0)) - 1 if job == "hash" else _MOST_THREADS
    return ThreadPoolExecutor(max(1, min(cores, _MOST_THREADS)), f"dsquant-{job}")
