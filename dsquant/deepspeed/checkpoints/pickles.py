"""Letting DeepSpeed read a checkpoint, which holds pickles, without running any code in it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from dsquant.checkpoint import torch_files
from dsquant.deepspeed import internals
from dsquant.utils.ranks import failing_together

_FORCE, _FORBID = "TORCH_FORCE_WEIGHTS_ONLY_LOAD", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"


@contextlib.contextmanager
def restricted(folder: Path) -> Iterator[None]:
    """On all ranks. Inside, `torch.load` builds only tensors, plain values and DeepSpeed's own."""
    allowed = internals.checkpoint_classes()
    # A refusal inside DeepSpeed would be one rank's, and leave the others waiting.
    with failing_together():
        for file in sorted(folder.rglob("*.pt"))[dist.get_rank() :: dist.get_world_size()]:
            torch_files.check(file, allowed)
    before = {name: os.environ.pop(name) for name in (_FORCE, _FORBID) if name in os.environ}
    os.environ[_FORCE] = "1"  # which overrules DeepSpeed's weights_only=False
    try:
        with torch.serialization.safe_globals([*allowed]):
            yield
    finally:
        del os.environ[_FORCE]
        os.environ.update(before)
