"""Triton compiles at a kernel's first launch, so its cache can fail a step weeks into a job."""

import functools
import os
import tempfile
from typing import Any

import triton
from triton.runtime.cache import FileCacheManager


def install() -> None:
    """The setting holds for the whole process, so a manager that the user chose stays."""
    if triton.knobs.cache.manager_class is None:
        triton.knobs.cache.manager_class = TolerantCache


class TolerantCache(FileCacheManager):  # type: ignore[misc]
    """Triton's own, except that it moves to a temporary folder when it cannot write."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        try:
            super().__init__(key, override, dump)
        except OSError:
            self._move()

    def put(self, data: Any, filename: str, binary: bool = True) -> Any:
        try:
            return super().put(data, filename, binary)
        except OSError:
            self._move()
            return super().put(data, filename, binary)

    def _move(self) -> None:
        self.cache_dir = os.path.join(_spare_folder().name, self.key)


@functools.cache
def _spare_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="dsquant-triton-", ignore_cleanup_errors=True)
