"""Atomic writes: a file or folder appears under its name whole, or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def commit(draft: Path, target: Path) -> None:
    """Flush a finished file or folder to disk, and rename it."""
    for path in (*draft.rglob("*"), draft):
        sync(path)
    draft.replace(target)
    sync(target.parent)


class Draft:
    """A hidden path beside `target`. Concurrent writers must each pass a different `writer`."""

    def __init__(self, target: Path, writer: object = 0) -> None:
        self.target, self.path = target, target.with_name(f".{target.name}.{writer}.partial")

    def commit(self) -> None:
        commit(self.path, self.target)

    def discard(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.path.unlink()


@contextlib.contextmanager
def atomically(target: Path, writer: object = 0) -> Iterator[Path]:
    """Yield the path to write. It becomes `target` if the block succeeds."""
    draft = Draft(target, writer)
    try:
        yield draft.path
        draft.commit()
    finally:
        draft.discard()


def write_text(target: Path, text: str) -> None:
    with atomically(target) as draft:
        draft.write_text(text, encoding="utf-8")
