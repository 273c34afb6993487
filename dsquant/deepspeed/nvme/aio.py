"""DeepSpeed's async I/O, with Python errors where it would abort or return a bare -1."""

import contextlib
import dataclasses
import functools
import os
import shutil
import sys
import weakref
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NoReturn

import torch
from deepspeed.ops.op_builder import AsyncIOBuilder

from dsquant.deepspeed import compat, internals
from dsquant.deepspeed.nvme import swap_checksums
from dsquant.deepspeed.nvme.swap_checksums import Checksum
from dsquant.errors import SwapError, UnsupportedError
from dsquant.utils import log
from dsquant.utils.swap_limits import require_lockable as require_lockable
from dsquant.utils.swap_limits import require_writable as require_writable

NEEDS_LIBAIO = (
    "offload to NVMe needs libaio's headers and a C++ compiler: install libaio-dev "
    "(apt) or libaio-devel (dnf)"
)


@functools.cache
def is_available() -> bool:
    builder = AsyncIOBuilder()
    # DeepSpeed's probe says no when sys.stderr has no descriptor, as in a notebook.
    with contextlib.redirect_stderr(sys.__stderr__):
        return internals.is_installed(builder) or bool(builder.is_compatible(verbose=False))


@functools.cache
def load_op() -> Any:
    """Call this before DeepSpeed makes a swapper, which would compile in silence."""
    if not is_available():
        raise UnsupportedError(NEEDS_LIBAIO)
    builder = AsyncIOBuilder()
    if not internals.is_built(builder):
        log.announce("compiling DeepSpeed's async_io op; this takes a few minutes, once")
    compat.allow_swapping_on_cpus()
    return builder.load(verbose=False)


def require_size(path: str | Path, size: int) -> None:
    try:
        found = os.stat(path).st_size
    except OSError as error:
        raise SwapError(f"cannot read the swap file {path}: {error.strerror}") from error
    if found < size:
        raise SwapError(f"the swap file {path} has {found} bytes, and {size} are needed")


def require_sound(path: str | Path, size: int) -> None:
    """This reads the whole file."""
    require_size(path, size)
    swap_checksums.require_file_as_written(path)


def map_file(path: str | Path, size: int, shared: bool = True) -> torch.UntypedStorage:
    """The start of a file as memory that is read on demand. Unless shared, writes stay private."""
    require_size(path, size)
    return torch.UntypedStorage.from_file(str(path), shared, size)  # type: ignore[return-value]


def tensor_at(storage: torch.UntypedStorage, start: int, like: torch.Tensor) -> torch.Tensor:
    """With a storage of its own, since torch.save writes a tensor's whole storage."""
    tensor = torch.empty(0, dtype=like.dtype, device="cpu")
    tensor.set_(storage[start : start + like.nbytes], 0, like.shape)  # type: ignore[call-overload]
    return tensor


@dataclasses.dataclass
class _Transfer:
    verb: str
    path: str
    offset: int
    buffer: torch.Tensor
    checksum: Checksum | None = None  # a write's from its start, and a read's from its end
    staged: torch.Tensor | None = None  # what the op was given in place of `buffer`

    def is_cut_short(self) -> bool:
        """Not every version's op reports a write that failed. Checksums find the other cases."""
        size = os.path.getsize(self.path) if os.path.exists(self.path) else 0
        return size < self.offset + self.buffer.nbytes

    def failed(self, reason: str) -> SwapError:
        size = self.buffer.nbytes
        message = f"cannot {self.verb} {size} bytes of the swap file {self.path}: {reason}"
        if self.verb == "write":
            with contextlib.suppress(OSError):
                message += f" ({shutil.disk_usage(Path(self.path).parent).free} bytes are free)"
        return SwapError(message)


class _InFlight:
    """One handle's transfers since its last wait."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self.transfers: list[_Transfer] = []
        self._unfinished = 0  # the last so many
        self._error: SwapError | None = None
        self._background: Future[None] | None = None

    def __len__(self) -> int:
        return len(self.transfers)

    def add(self, transfer: _Transfer) -> None:
        self.transfers.append(transfer)
        self._unfinished += 1

    def finish_in_background(self) -> None:
        self.join()
        if self._unfinished:
            self._background = swap_checksums.wait_in_background(lambda: self._finish(ahead=True))

    def join(self) -> None:
        """The handle is for one thread at a time."""
        background, self._background = self._background, None
        if background:
            background.result()

    def drain(self) -> tuple[list[_Transfer], SwapError | None]:
        """After this no thread touches their buffers."""
        self.join()
        self._finish(ahead=False)
        transfers, error, self.transfers, self._error = self.transfers, self._error, [], None
        for transfer in transfers:
            if transfer.checksum:
                transfer.checksum.digests()
        return transfers, error

    def _finish(self, ahead: bool) -> None:
        if not self._unfinished:
            return
        transfers, self._unfinished = self.transfers[-self._unfinished :], 0
        try:
            self._handle.wait()
        except RuntimeError as error:
            named = (transfer for transfer in transfers if f" {transfer.path} " in str(error))
            reason = str(error).rpartition(": ")[2]
            self._error = self._error or next(named, transfers[0]).failed(reason)
            return
        compat.close_leaked_files({transfer.path for transfer in transfers})
        for transfer in transfers:
            if transfer.verb == "read" and transfer.staged is not None:
                transfer.buffer.copy_(transfer.staged)
            if transfer.verb == "write" and transfer.is_cut_short():
                self._error = self._error or transfer.failed("the file was cut short")
            transfer.checksum = transfer.checksum or Checksum(transfer.buffer, ahead)


class CheckedHandle:
    """Wraps an `aio_handle`. After an error nothing is in flight, and `failure` is set.

    `wait` compares what was read with what was last written there.
    """

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._pending = _InFlight(handle)
        self.failure: str | None = None
        # The op aborts the process when a handle is dropped with work in flight.
        weakref.finalize(self, self._pending.drain)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)

    def async_pread(self, buffer: torch.Tensor, path: str | Path, offset: int = 0) -> int:
        try:
            require_size(path, offset + buffer.nbytes)
        except SwapError as error:
            self._fail(error)
        self._submit("read", self._handle.async_pread, buffer, str(path), offset)
        return 0

    def async_pwrite(self, buffer: torch.Tensor, path: str | Path, offset: int = 0) -> int:
        transfer = self._submit("write", self._handle.async_pwrite, buffer, str(path), offset)
        transfer.checksum = Checksum(buffer, ahead=True)
        swap_checksums.note_write(transfer.path, offset, transfer.checksum)
        return 0

    def check_ahead(self) -> None:
        """Hash the reads in flight once they end, so that `wait` finds that done."""
        self._pending.finish_in_background()

    def wait(self) -> int:
        """The number of transfers that were in flight, which may be none."""
        transfers, error = self._pending.drain()
        if error:
            self._fail(error)
        try:
            for transfer in transfers:
                if transfer.verb == "read" and transfer.checksum:
                    found = transfer.checksum.digests()
                    swap_checksums.require_as_written(transfer.path, transfer.offset, found)
        except SwapError as damage:
            self._fail(damage)
        return len(transfers)

    def _submit(
        self, verb: str, start: Any, buffer: torch.Tensor, path: str, offset: int
    ) -> _Transfer:
        # Detached, since DeepSpeed points its tensors elsewhere while they are in flight.
        transfer = _Transfer(verb, path, offset, buffer.detach())
        self._pending.join()
        if compat.needs_staging(buffer):  # the op copies a plain tensor through its own buffer
            buffer = transfer.staged = transfer.buffer.clone()
        if start(buffer, path, offset):
            self._fail(transfer.failed(_why_refused(transfer)))
        self._pending.add(transfer)
        return transfer

    def _fail(self, error: SwapError) -> NoReturn:
        self._pending.drain()
        self.failure = str(error)
        raise error


def _why_refused(transfer: _Transfer) -> str:
    flags = os.O_RDONLY if transfer.verb == "read" else os.O_WRONLY | os.O_CREAT
    try:
        os.close(os.open(transfer.path, flags | os.O_DIRECT, 0o600))
    except OSError as error:
        return str(error.strerror)
    return "aio.intra_op_parallelism does not divide that size"
