"""Keeping glibc's heap from growing while many large tensors pass through it."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE, _GLIBCS_HIGHEST = 2**20, 2**25


@contextlib.contextmanager
def large_blocks_mapped() -> Iterator[None]:
    """Inside, a large tensor gets a mapping of its own, which goes when it is freed.

    In the heap it would leave a hole that the next one, once aligned, just fails to fit.
    """
    is_tuned = "MALLOC_MMAP_THRESHOLD_" in os.environ or "GLIBC_TUNABLES" in os.environ
    if is_tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, _LARGE)
    try:
        yield
    finally:
        # glibc no longer adapts these, so they are left where that would end.
        mallopt(_M_MMAP_THRESHOLD, _GLIBCS_HIGHEST)
        mallopt(_M_TRIM_THRESHOLD, 2 * _GLIBCS_HIGHEST)
