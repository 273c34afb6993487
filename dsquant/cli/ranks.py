"""The process group that a recipe runs in, with or without a launcher."""

import atexit
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from dsquant.errors import ConfigError, DSQuantError
from dsquant.utils.ranks import failing_together, gather_objects

Result = TypeVar("Result")


def share_gpu() -> bool:
    """Whether to run all ranks on one GPU, for testing. gloo allows that, and NCCL does not."""
    return os.environ.get("DSQUANT_SHARE_GPU") == "1"


def prepare_environment() -> None:
    """Without a launcher, set up a job of one rank. With one, divide the cores among the ranks."""
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    if "RANK" not in os.environ:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # any free port
    if share_gpu():
        os.environ["LOCAL_RANK"] = "0"  # both engines take their device from it
    if "OMP_NUM_THREADS" not in os.environ:
        neighbours = int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1)
        torch.set_num_threads(max(torch.get_num_threads() // neighbours, 1))


def on_first_rank(action: Callable[[], Result]) -> Result:
    """Run `action` on rank 0. Every rank gets its result or raises its error, so none waits."""
    return cast(Result, on_every_rank(lambda: None if dist.get_rank() else action())[0])


def on_every_rank(action: Callable[[], Result]) -> list[Result]:
    """Each rank's result. If `action` fails on any, all raise the error of the first such rank."""
    with failing_together(name_rank=False):
        try:
            result = action()
        except OSError as error:
            raise error if isinstance(error, DSQuantError) else DSQuantError(str(error)) from None
    return gather_objects(result)


def require_shared(folder: Path) -> None:
    """Refuse a folder that some node cannot see, since its part of a checkpoint would be lost."""
    probe = folder / on_first_rank(lambda: f".probe-{uuid.uuid4().hex}")
    on_first_rank(probe.touch)
    visible = on_every_rank(probe.exists)
    on_first_rank(probe.unlink)
    if not all(visible):
        raise ConfigError(
            f"rank {visible.index(False)} cannot see rank 0's {folder}. "
            "--output must be on a file system that all nodes share."
        )


def total(*numbers: float, device: torch.device) -> list[float]:
    """Each number summed over the ranks."""
    sums = torch.tensor(numbers, dtype=torch.float64, device=device)
    dist.all_reduce(sums)
    return sums.tolist()
