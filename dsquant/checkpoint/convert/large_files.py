"""Writing torch.save files that may be larger than memory."""

import io
import math
import os
import pickle
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from dsquant.checkpoint.convert.conversion import Plan
from dsquant.checkpoint.torch_files import save

# Zeros of a shape and dtype. While sizes are being worked out they are meta tensors.
Allocate = Callable[[Sequence[int], torch.dtype], torch.Tensor]
Build = Callable[[Allocate], Any]

# Upper bounds on the overhead of torch.save and of the file system.
BYTES_PER_TENSOR, BYTES_PER_FILE = 512, 6144


def plan(files: Mapping[str, Build], before: str, after: str, replaced: Sequence[str]) -> Plan:
    """Each file is built twice: from meta tensors to find its size, and then to be saved."""
    sizes = [_measure(build) for build in files.values()]

    def write(folder: Path) -> None:
        for name, build in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as file:
                content = build(lambda shape, dtype: _backed_by_file(folder, shape, dtype))
                save(content, file)
                del content

    return Plan(before, after, replaced, sum(sizes), max(sizes), write)


def _backed_by_file(folder: Path, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    count = math.prod(shape)
    if not count:
        return torch.zeros(shape, dtype=dtype)
    with tempfile.NamedTemporaryFile(dir=folder) as file:  # the mapping outlives the name
        # In a sparse file, a full disk would kill the process with SIGBUS.
        os.posix_fallocate(file.fileno(), 0, count * dtype.itemsize)
        return torch.from_file(file.name, shared=True, size=count, dtype=dtype).view(tuple(shape))


def _measure(build: Build) -> int:
    storages: dict[int, int] = {}
    tensors: list[torch.Tensor] = []

    class Counter(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not torch.is_tensor(value):
                return None
            tensors.append(value)
            storages[value.untyped_storage()._cdata] = value.untyped_storage().nbytes()
            return 0

    rest = io.BytesIO()
    content = build(lambda shape, dtype: torch.empty(shape, dtype=dtype, device="meta"))
    Counter(rest, torch.serialization.DEFAULT_PROTOCOL).dump(content)
    return sum(storages.values()) + BYTES_PER_TENSOR * len(tensors) + rest.tell() + BYTES_PER_FILE
