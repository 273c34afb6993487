"""One job at a time in an output folder."""

import contextlib
import errno
import fcntl
import os
import socket
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from dsquant.errors import ConfigError

NAME = ".dsquant.lock"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create `folder` and lock it. The lock ends with the process, so a killed job blocks none."""
    path = folder / NAME
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = _acquire(path)
    except OSError as error:
        raise ConfigError(f"cannot write {folder}: {error.strerror}") from error
    with file:
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _acquire(path: Path) -> IO[bytes]:
    while True:
        with contextlib.ExitStack() as cleanup:
            file = cleanup.enter_context(path.open("a+b", buffering=0))
            # Try again if the last holder removed the file after we had opened it.
            if not _try_lock(file, path) or _is_at(file, path):
                file.truncate(0)
                file.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
                cleanup.pop_all()
                return file


def _is_at(file: IO[bytes], path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _try_lock(file: IO[bytes], path: Path) -> bool:
    """False on a file system without locks, such as Lustre mounted without `flock`."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.seek(0)
        holder = file.read(200).decode(errors="replace") or "just started"
        raise ConfigError(
            f"{path.parent} is in use by another job ({holder}). Wait for that to end, or choose "
            "another --output."
        ) from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        message = f"cannot lock {path.parent} ({error.strerror}); start no second job there"
        warnings.warn(message, stacklevel=1)
        return False
    return True
