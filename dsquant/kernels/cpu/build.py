"""Compiles C++ kernels on first use, and caches them per source, compiler and processor."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dsquant.errors import DSQuantError
from dsquant.utils.files import atomically

SOURCES = Path(__file__).parent
_IN_MEMORY = Path("/dev/shm")  # for when the temporary folder shares the cache's disk

# Without contraction every processor rounds alike, so replicas on unlike hosts stay identical.
_FLAGS = ("-std=c++17", "-O3", "-fPIC", "-shared", "-ffp-contract=off")


class BuildError(DSQuantError, RuntimeError):
    """The C++ kernels cannot be built or loaded on this machine."""


class Toolchain(NamedTuple):
    command: tuple[str, ...]
    identity: str  # the predefined macros, which name the compiler and the processor's features


def _run(command: tuple[str, ...], source: str, **variables: str) -> str:
    env = os.environ | variables
    try:
        done = subprocess.run(
            command, input=source, env=env, capture_output=True, text=True, check=False
        )
    except OSError as error:
        raise BuildError(f"cannot run the compiler {command[0]!r}: {error}") from error
    if done.returncode:
        raise BuildError(f"`{shlex.join(command)}` failed: {done.stderr.strip()[-2000:]}")
    return done.stdout


@functools.cache
def toolchain() -> Toolchain:
    found = next(filter(shutil.which, ("c++", "g++", "clang++")), "c++")
    compiler = shlex.split(os.environ.get("CXX") or found)
    x86 = platform.machine() in ("x86_64", "AMD64")
    native = "-march=native" if x86 else "-mcpu=native"
    override = shlex.split(os.environ.get("DSQUANT_CXXFLAGS", ""))
    command = (*compiler, *_FLAGS, "-fno-math-errno", "-fopenmp", *(override or [native]))
    return Toolchain(command, _run((*command, "-dM", "-E", "-x", "c++", "-"), ""))


def configured_cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("DSQUANT_CACHE_DIR") or Path(home, "dsquant"))


@functools.cache
def cache_folder() -> Path:
    """The configured folder, or a private temporary one where that cannot be written."""
    folder = configured_cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return Path(tempfile.mkdtemp(prefix="dsquant-"))
    return folder


def load(source: str) -> ctypes.CDLL:
    """The library built from `source`, which may include the files beside this one."""
    tools = toolchain()
    inputs = [*_with_included(source), *tools.command, *sorted(tools.identity.splitlines())]
    name = f"{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}.so"
    try:
        if not cache_folder().is_dir():  # it was cleaned while the job ran
            cache_folder.cache_clear()
        return _load_from(cache_folder() / name, source)
    except (OSError, BuildError) as error:
        # A full cache must not end a job. A loaded library needs its file no longer.
        for root in (None, _IN_MEMORY):
            with contextlib.suppress(OSError, BuildError), _scratch(root) as folder:
                return _load_from(Path(folder, name), source)
        raise BuildError(
            f"cannot build a kernel in {configured_cache_folder()}, nor in a temporary folder: "
            f"{error}"
        ) from error


def _load_from(path: Path, source: str) -> ctypes.CDLL:
    if not _is_intact(path):
        # Ranks that start together each build their own copy. The rename is atomic, and
        # unlike a lock it cannot be left behind by a killed job.
        with _scratch(path.parent) as scratch, atomically(path, Path(scratch).name) as built:
            arguments = (f"-I{SOURCES}", "-x", "c++", "-", "-o", str(built))
            _run((*toolchain().command, *arguments), source, TMPDIR=scratch)
            code = built.read_bytes()
            built.write_bytes(code + hashlib.sha256(code).digest())
    return ctypes.CDLL(str(path))


def _scratch(root: Path | None) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="dsquant-", dir=root, ignore_cleanup_errors=True)


def _with_included(source: str) -> Iterator[str]:
    yield source
    for name in re.findall(r'^#include "(.+)"', source, re.MULTILINE):
        yield from _with_included((SOURCES / name).read_text(encoding="utf-8"))


def _is_intact(path: Path) -> bool:
    """Loading a truncated library kills the process, so each one ends in its checksum."""
    content = path.read_bytes() if path.exists() else b""
    return hashlib.sha256(content[:-32]).digest() == content[-32:]
