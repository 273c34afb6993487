"""The process group that a recipe runs in, with or without a launcher."""

import atexit
import os
import socket
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dsquant.errors import DSQuantError

Result = TypeVar("Result")


def prepare_environment() -> None:
    """Without a launcher, be a job of one rank. With one, share the cores between the ranks."""
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    if "RANK" not in os.environ:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = str(probe.getsockname()[1])
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    if "OMP_NUM_THREADS" not in os.environ:
        neighbours = int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1)
        torch.set_num_threads(max(torch.get_num_threads() // neighbours, 1))


def on_first_rank(action: Callable[[], Result]) -> Result:
    """Run `action` on rank 0. Every rank gets its result or raises its error, so none waits."""
    outcome: list[Any] = [None, None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = action()
        except DSQuantError as error:
            outcome[1] = error
        except OSError as error:
            outcome[1] = DSQuantError(str(error))
    dist.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]  # type: ignore[no-any-return]


def total(*numbers: float, device: torch.device) -> list[float]:
    """Each number summed over the ranks."""
    sums = torch.tensor(numbers, dtype=torch.float64, device=device)
    dist.all_reduce(sums)
    return sums.tolist()
