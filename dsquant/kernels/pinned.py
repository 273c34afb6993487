"""Pinned host memory for paged state, laid out so that many small tensors travel in one copy.

Small tensors are cut from slabs, one after the other. Each has a storage of its own, so saving or
copying it takes its bytes alone. A slab is freed with the last of its tensors.
"""

import math
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

ALIGNMENT = 16
SLAB_BYTES = 2**24
# Larger tensors gain nothing from sharing a copy, so they get their own memory.
_LARGE_BYTES = SLAB_BYTES // 8


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class _Slabs:
    def __init__(self) -> None:
        self.by_piece: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        self._last_piece = self._used = 0

    def cut(self, size: int) -> torch.Tensor:
        with self._lock:
            slab = self.by_piece.get(self._last_piece)
            if slab is None or self._used + size > len(slab):
                slab, self._used = _zeros((SLAB_BYTES,), torch.uint8).numpy(), 0
            piece = torch.from_numpy(slab[self._used : self._used + size])
            self._last_piece, self._used = piece.data_ptr(), self._used + aligned(size)
            self.by_piece[self._last_piece] = slab
        return piece


_SLABS = _Slabs()


def _zeros(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=True)


def zeros(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    if not 0 < size < _LARGE_BYTES:
        return _zeros(shape, dtype)
    return _SLABS.cut(size).view(dtype).view(shape)


def _slab_of(tensor: torch.Tensor) -> Any:
    """The slab that `tensor` was cut from. None for other tensors, and for part of a piece."""
    whole = tensor.nbytes == tensor.untyped_storage().nbytes()
    return _SLABS.by_piece.get(tensor.data_ptr()) if whole else None


def spans(tensors: Iterable[torch.Tensor]) -> list[tuple[torch.Tensor, list[torch.Tensor]]]:
    """The fewest spans of bytes that hold these contiguous tensors and nothing else but padding,
    each with its tensors."""
    runs: list[list[torch.Tensor]] = []
    slab, next_address = None, 0
    for tensor in sorted(tensors, key=torch.Tensor.data_ptr):
        before, slab = slab, _slab_of(tensor)
        if slab is None or slab is not before or tensor.data_ptr() != next_address:
            runs.append([])
        runs[-1].append(tensor)
        next_address = tensor.data_ptr() + aligned(tensor.nbytes)
    return [(_bytes_of(run), run) for run in runs]


def _bytes_of(run: list[torch.Tensor]) -> torch.Tensor:
    if len(run) == 1:
        return run[0].view(-1).view(torch.uint8)
    slab = torch.from_numpy(_slab_of(run[0]))
    start, last = (tensor.data_ptr() - slab.data_ptr() for tensor in (run[0], run[-1]))
    return slab[start : last + run[-1].nbytes]
