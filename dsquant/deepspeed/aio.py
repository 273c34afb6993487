"""DeepSpeed's async I/O, with Python errors where it would abort or return a bare -1."""

import contextlib
import functools
import os
import shutil
import sys
import weakref
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from deepspeed.ops.op_builder import AsyncIOBuilder

from dsquant import log
from dsquant.deepspeed import internals
from dsquant.errors import SwapError, UnsupportedError
from dsquant.swapping import require_lockable as require_lockable
from dsquant.swapping import require_writable as require_writable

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
    return builder.load(verbose=False)


def require_size(path: str | Path, size: int) -> None:
    try:
        found = os.stat(path).st_size
    except OSError as error:
        raise SwapError(f"cannot read the swap file {path}: {error.strerror}") from error
    if found < size:
        raise SwapError(f"the swap file {path} has {found} bytes, and {size} are needed")


def map_file(path: str | Path, size: int, shared: bool = True) -> torch.UntypedStorage:
    """The start of a file as memory that is read on demand. Unless shared, writes stay private."""
    require_size(path, size)
    return torch.UntypedStorage.from_file(str(path), shared, size)  # type: ignore[return-value]


def tensor_at(storage: torch.UntypedStorage, start: int, like: torch.Tensor) -> torch.Tensor:
    """With a storage of its own, since torch.save writes a tensor's whole storage."""
    tensor = torch.empty(0, dtype=like.dtype, device="cpu")
    tensor.set_(storage[start : start + like.nbytes], 0, like.shape)  # type: ignore[call-overload]
    return tensor


class _Transfer(NamedTuple):
    verb: str
    path: str
    size: int

    def failed(self, reason: str) -> SwapError:
        message = f"cannot {self.verb} {self.size} bytes of the swap file {self.path}: {reason}"
        if self.verb == "write":
            with contextlib.suppress(OSError):
                message += f" ({shutil.disk_usage(Path(self.path).parent).free} bytes are free)"
        return SwapError(message)


class CheckedHandle:
    """Stands in for an `aio_handle`. After an error nothing is in flight, and `failure` is set."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._pending: list[_Transfer] = []
        self.failure: str | None = None
        # The op aborts the process when a handle is dropped with work in flight.
        weakref.finalize(self, _abandon, handle, self._pending)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)

    def async_pread(self, buffer: torch.Tensor, path: str | Path, offset: int = 0) -> int:
        try:
            require_size(path, offset + buffer.nbytes)
        except SwapError as error:
            self._fail(error)
        return self._submit("read", self._handle.async_pread, buffer, str(path), offset)

    def async_pwrite(self, buffer: torch.Tensor, path: str | Path, offset: int = 0) -> int:
        return self._submit("write", self._handle.async_pwrite, buffer, str(path), offset)

    def wait(self) -> int:
        """The number of transfers that were in flight, which may be none."""
        pending, self._pending[:] = list(self._pending), []
        try:
            return int(self._handle.wait()) if pending else 0
        except RuntimeError as error:
            named = (transfer for transfer in pending if f" {transfer.path} " in str(error))
            self._fail(next(named, pending[0]).failed(str(error).rpartition(": ")[2]))

    def _submit(self, verb: str, start: Any, buffer: torch.Tensor, path: str, offset: int) -> int:
        transfer = _Transfer(verb, path, buffer.nbytes)
        if start(buffer, path, offset):
            self._fail(transfer.failed(_why_refused(transfer)))
        self._pending.append(transfer)
        return 0

    def _fail(self, error: SwapError) -> NoReturn:
        _abandon(self._handle, self._pending)
        self.failure = str(error)
        raise error


def _why_refused(transfer: _Transfer) -> str:
    flags = os.O_RDONLY if transfer.verb == "read" else os.O_WRONLY | os.O_CREAT
    try:
        os.close(os.open(transfer.path, flags | os.O_DIRECT, 0o600))
    except OSError as error:
        return str(error.strerror)
    return "aio.intra_op_parallelism does not divide that size"


def _abandon(handle: Any, pending: list[_Transfer]) -> None:
    if pending:
        pending.clear()
        with contextlib.suppress(RuntimeError):
            handle.wait()
