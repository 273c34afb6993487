"""A folder of its own under `nvme_path` for each swapper, removed when the swapper goes."""

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dsquant.deepspeed import compat
from dsquant.deepspeed.nvme import swap_checksums
from dsquant.deepspeed.patching import Method, Patches
from dsquant.errors import ConfigError, SwapError
from dsquant.import_hooks.deepspeed import IN_OUR_SET_UP
from dsquant.utils.ranks import failing_together

PATCHES = Patches(when=lambda _: IN_OUR_SET_UP.get())


def nvme_path_of(settings: Any, block: str) -> Path:
    if settings.nvme_path is None:
        raise ConfigError(f'{block} has "device": "nvme", and so needs an "nvme_path"')
    return Path(settings.nvme_path)


@PATCHES.wraps("Stage3._configure_tensor_swapping")
def _swap_optimizer_apart(
    original: Method, zero: Any, offload_optimizer_config: Any, aio_config: Any
) -> None:
    """Engines that share an nvme_path would overwrite each other's files."""
    with failing_together(zero.dp_process_group):
        path = nvme_path_of(offload_optimizer_config, "offload_optimizer")
        folder = SwapFolder(path, "offload_optimizer.nvme_path")
    compat.allow_swapping_on_cpus()
    original(
        zero, offload_optimizer_config.model_copy(update={"nvme_path": folder.path}), aio_config
    )
    zero.optimizer_swapper.dsquant_folder = folder


class SwapFolder:
    """Locked while it lives, so that the next job can tell what a killed one left behind."""

    def __init__(self, nvme_path: Path, setting: str) -> None:
        # Locks may not reach across a network file system, so each host sweeps only its own.
        prefix = f"dsquant-swap-{zlib.crc32(socket.gethostname().encode()):08x}-"
        root = nvme_path.absolute()
        try:
            root.mkdir(parents=True, exist_ok=True)
            with _locked(root, wait=True) as alone:
                if alone:
                    _sweep(root, prefix)
                self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=root))
                held = contextlib.ExitStack()
                held.enter_context(_locked(self.path, wait=False))
        except OSError as error:
            raise SwapError(
                f"cannot make a swap folder in {nvme_path} ({setting}): {error.strerror}"
            ) from error
        self.remove = weakref.finalize(self, _remove, self.path, held, os.getpid())


@contextlib.contextmanager
def _locked(folder: Path, wait: bool) -> Iterator[bool]:
    """Yields False if the lock is taken, or if the file system has none."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW * (not wait))
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError:
            yield False
        else:
            yield True
    finally:
        os.close(descriptor)


def _sweep(root: Path, prefix: str) -> None:
    for folder in root.glob(f"{prefix}*"):
        with contextlib.suppress(OSError), _locked(folder, wait=False) as abandoned:
            if abandoned:
                shutil.rmtree(folder)


def _remove(folder: Path, held: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # and not a data loader's forked worker
        shutil.rmtree(folder, ignore_errors=True)
    swap_checksums.forget(folder)
    held.close()
