"""Keeping glibc's heap from growing while many large tensors pass through it."""

import ctypes
import mmap
import weakref
from collections import deque

import numpy as np
import torch

_IDLE_BLOCKS = 4  # of each size
_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc only


def release_free_memory() -> None:
    """Return the heap's free pages to the system. Aligned tensors seldom fit the old holes."""
    if _MALLOC_TRIM:
        _MALLOC_TRIM(0)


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
