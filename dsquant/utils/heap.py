"""Keeping glibc's heap from growing while many large tensors pass through it."""

import contextlib
import ctypes
import mmap
import os
import platform
import weakref
from collections import deque
from collections.abc import Iterator

import numpy as np
import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE, _GLIBCS_HIGHEST = 2**20, 2**25
_IDLE_BLOCKS = 4  # of each size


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


class Recycler:
    """Flat tensors outside the heap, for sizes that come again and again."""

    def __init__(self) -> None:
        self._idle: dict[int, deque[mmap.mmap]] = {}

    def empty(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """Its memory is used again only once no view of it is left."""
        size = numel * dtype.itemsize
        idle = self._idle.setdefault(size, deque(maxlen=_IDLE_BLOCKS))
        block = idle.pop() if idle else mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        owner = np.frombuffer(block, np.uint8)
        weakref.finalize(owner, idle.append, block).atexit = False
        return torch.from_numpy(owner).view(dtype)
