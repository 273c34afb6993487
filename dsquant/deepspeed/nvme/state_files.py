"""Optimizer state on NVMe: one file for each master tensor, with the state's bytes as they are.

While a state is on disk, its entries in `optimizer.state` are meta tensors. Those describe the
file, which has no header: it is scratch space, and never outlives the process.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dsquant.deepspeed.nvme import aio
from dsquant.errors import SwapError, UnsupportedError
from dsquant.tensors import QuantizedState

SMALLER_SUB_GROUPS = "lower zero_optimization.sub_group_size"
_TENSOR_ALIGNMENT = 64
_SECTOR = 4096

Entries = dict[str, torch.Tensor]


class _File(NamedTuple):
    path: Path
    size: int
    placeholders: Entries


class StateFiles:
    """One read and one write can be in flight while a third state is in use."""

    def __init__(
        self, optimizer: Any, folder: str, reader: aio.CheckedHandle, writer: aio.CheckedHandle
    ) -> None:
        self._optimizer, self._folder = optimizer, Path(folder)
        self._reader, self._writer = reader, writer
        self._alignment = _SECTOR * writer.get_intra_op_parallelism()
        self._files: dict[torch.Tensor, _File] = {}
        self._held: dict[torch.Tensor, torch.Tensor] = {}  # each master's buffer
        self._attached: Entries = {}
        self._writing: list[torch.Tensor] = []
        self._free: list[torch.Tensor] = []
        self._locked: dict[int, torch.Tensor] = {}
        weakref.finalize(self, _unlock, reader, writer, self._locked).atexit = False

    @property
    def buffer_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._locked.values())

    def reserve(self, count: int, size: int) -> None:
        """Buffers are also made and enlarged on demand; this finds a lack of memory early."""
        size = _round_up(size + _SECTOR, self._alignment)
        self._free += [self._take(size) for _ in range(count)]

    def start_reading(self, master: torch.Tensor) -> None:
        if master in self._files and master not in self._held:
            path, size, _ = self._files[master]
            self._held[master] = self._take(size)
            self._reader.async_pread(self._held[master][:size], path)
            self._reader.check_ahead()

    def attach(self, master: torch.Tensor) -> None:
        """Finish the read, and hand the optimizer views of its buffer."""
        self._reader.wait()
        if master in self._files:
            placeholders = self._files[master].placeholders
            self._attached = _views(placeholders, self._held[master])
            self._exchange(master, placeholders, self._attached)

    def detach(self, master: torch.Tensor) -> None:
        """For a state that was only read."""
        if master in self._held and master in self._files:
            self._exchange(master, self._attached, self._files[master].placeholders)
            self._attached = {}
            self._free.append(self._held.pop(master))

    def start_writing(self, master: torch.Tensor) -> None:
        self.finish_writing()
        state = self._optimizer.state.get(master, {})
        entries = {key: value for key, value in state.items() if _is_large(value)}
        if any(value.is_meta for value in entries.values()):  # it never left the disk
            return
        if not entries or _identities(entries) != _identities(self._attached):
            self._lay_out(master, entries)
        self._attached = {}
        if entries:
            path, size, placeholders = self._files[master]
            state.update(placeholders)
            self._writing.append(self._held.pop(master))
            self._writer.async_pwrite(self._writing[0][:size], path)

    def finish_writing(self) -> None:
        self._writer.wait()
        self._free += self._writing
        self._writing.clear()

    def require_whole(self) -> None:
        for file in self._files.values():
            aio.require_sound(file.path, file.size)
            _refuse_writes(file.placeholders)

    @contextlib.contextmanager
    def mapped(self, master: torch.Tensor) -> Iterator[None]:
        """Show the state as tensors that are backed by its file, and so take no memory."""
        if master not in self._files:
            yield
            return
        path, size, placeholders = self._files[master]
        storage = aio.map_file(path, size)
        entries, _ = _remake(placeholders, lambda at, like: aio.tensor_at(storage, at, like))
        self._exchange(master, placeholders, entries)
        try:
            yield
        finally:
            self._exchange(master, entries, placeholders)

    def _exchange(self, master: torch.Tensor, old: Entries, new: Entries) -> None:
        """Entries that the user has replaced or removed meanwhile stay as they are."""
        state = self._optimizer.state.get(master, {})
        _refuse_writes(self._files[master].placeholders)
        state.update({key: new[key] for key in old if state.get(key) is old[key]})

    def _lay_out(self, master: torch.Tensor, entries: Entries) -> None:
        """For a state that is new, loaded or converted: copy it into a buffer."""
        if master in self._held:  # some entries may still lie in that buffer
            entries, _ = _remake(entries, lambda _, part: part.clone())
            self._free.append(self._held.pop(master))
        if master in self._files:  # a write leaves the tail of a longer file
            self._files.pop(master).path.unlink(missing_ok=True)
        if not entries:
            return
        with torch.inference_mode(False):  # whose tensors would not count writes
            placeholders, size = _remake(
                entries, lambda _, part: part.new_empty(part.shape, device="meta")
            )
        size = _round_up(size, self._alignment)
        buffer = self._held[master] = self._take(size)
        _remake(entries, lambda at, part: _view(buffer, at, part).copy_(part))
        path = self._folder / f"{master.ds_id}.state.swp"  # type: ignore[attr-defined]
        self._files[master] = _File(path, size, placeholders)

    def _take(self, size: int) -> torch.Tensor:
        if self._free:
            buffer = self._free.pop()
            if buffer.nbytes >= size:
                return buffer
            self._writer.free_cpu_locked_tensor(self._locked.pop(id(buffer)))
        aio.require_lockable(size, SMALLER_SUB_GROUPS)
        with torch.inference_mode(False):
            like = torch.empty(0, dtype=torch.uint8)
            locked: torch.Tensor = self._writer.new_cpu_locked_tensor(size, like)
        self._locked[id(locked)] = locked
        return locked.zero_()


def _is_large(value: Any) -> bool:
    return torch.is_tensor(value) and value.dim() > 0


def _identities(entries: Entries) -> dict[str, int]:
    return {key: id(value) for key, value in entries.items()}


def _refuse_writes(placeholders: Entries) -> None:
    for key, placeholder in placeholders.items():
        if placeholder._version:
            raise UnsupportedError(
                f"{key} was changed in place while it was on NVMe, and that change is lost. Use "
                "deepspeed.utils.safe_set_full_optimizer_state."
            )


def _remake(
    entries: Entries, make: Callable[[int, torch.Tensor], torch.Tensor]
) -> tuple[Entries, int]:
    """The entries with make(offset in the file, tensor) for each plain tensor, and their size."""
    end = 0

    def remake(part: torch.Tensor) -> torch.Tensor:
        nonlocal end
        start, end = end, _round_up(end + part.nbytes, _TENSOR_ALIGNMENT)
        return make(start, part)

    remade = {
        key: value._map(remake) if isinstance(value, QuantizedState) else remake(value)
        for key, value in entries.items()
    }
    return remade, end


def _view(buffer: torch.Tensor, start: int, like: torch.Tensor) -> torch.Tensor:
    return buffer[start : start + like.nbytes].view(like.dtype).view(like.shape)


def _views(entries: Entries, buffer: torch.Tensor) -> Entries:
    return _remake(entries, lambda start, like: _view(buffer, start, like))[0]


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _unlock(
    reader: aio.CheckedHandle, writer: aio.CheckedHandle, locked: Mapping[int, torch.Tensor]
) -> None:
    """The op does not free its buffers by itself."""
    for handle in (reader, writer):
        with contextlib.suppress(SwapError):
            handle.wait()
    for buffer in locked.values():
        writer.free_cpu_locked_tensor(buffer)
