"""Compiling device.cpp, once for each version of it and of PyTorch."""

import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

import torch

from dsquant.kernels.cpu.build import cache_folder

SOURCE = Path(__file__).with_name("device.cpp")


def library():
    """The path of the compiled device. A cold cache costs some ten seconds."""
    cache = cache_folder()
    digest = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()
    path = cache / f"simulated_gpu-{digest[:16]}.so"
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            _compile(path.with_suffix(".partial")).rename(path)
    return path


def _compile(path):
    root = Path(torch.__file__).parent
    flags = "-std=c++20", "-O1", "-shared", "-fPIC", f"-I{root}/include"
    libraries = f"-L{root}/lib", "-lc10", "-ltorch_cpu"
    subprocess.run(
        [os.environ.get("CXX", "c++"), *flags, SOURCE, *libraries, "-o", path], check=True
    )
    return path
