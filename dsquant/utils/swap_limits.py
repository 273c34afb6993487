"""What offload to NVMe asks of a machine. These checks work without DeepSpeed."""

import ctypes
import mmap
import os
import tempfile
from pathlib import Path

from dsquant.errors import ConfigError, SwapError


def locked_bytes(elements: int, sub_groups: int, moments: int, bits: int, master: int = 4) -> int:
    """The most that a swapper locks, with `sub_groups` of `elements` each in memory at once."""
    return int(elements * sub_groups * (master + moments * (bits + 0.5) / 8))  # with the scales


def require_writable(folder: str | Path) -> None:
    """Make the folder, and check that it has the direct I/O that DeepSpeed's async_io needs."""
    try:
        os.makedirs(folder, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder) as probe:
            os.close(os.open(probe.name, os.O_WRONLY | os.O_DIRECT))
    except OSError as error:
        raise SwapError(
            f"cannot swap to {folder}: {error.strerror}. nvme_path must be writable, on a file "
            "system with direct I/O."
        ) from error


def require_lockable(size: int, remedy: str) -> None:
    """Check beforehand, since async_io aborts the process when it cannot lock a buffer."""
    libc = ctypes.CDLL(None, use_errno=True)
    on_fault = 1  # MLOCK_ONFAULT: counts against the limit, and touches no page
    try:
        with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as probe:
            address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(probe)))
            if libc.mlock2(address, ctypes.c_size_t(size), on_fault):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    except OSError as error:
        raise ConfigError(
            f"the swap buffers need {size} bytes of locked memory: {error.strerror}. Raise "
            f"`ulimit -l`, or {remedy}."
        ) from error
