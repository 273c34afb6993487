"""Collectives that are safe to call before a script has called `set_device`.

NCCL accepts no CPU tensor, and sends objects through the current GPU. Until `set_device`, that is
GPU 0 on every rank.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from dsquant.errors import ConfigError, DSQuantError

_HOST = torch.device("cpu")


def local_rank(needs_gpu: bool) -> int:
    """This rank's number on its node, which is also that of its GPU."""
    number = int(os.environ.get("LOCAL_RANK", 0))
    if needs_gpu and number >= (gpus := torch.accelerator.device_count()):
        raise ConfigError(f"this node has {gpus} GPU(s), and more ranks were started on it")
    return number


def device_for(group: dist.ProcessGroup | None, near: torch.device = _HOST) -> torch.device:
    """The device for a collective's tensors. `near`, the caller's device, is used if it suits."""
    served = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if "cpu" in served:
        return _HOST
    if bound := (group or dist.group.WORLD).bound_device_id:  # type: ignore[union-attr]
        return bound
    if near.type in served:
        return near
    return torch.device(served[0], torch.accelerator.current_device_index())


def gather_objects(
    own: Any, group: dist.ProcessGroup | None = None, near: torch.device = _HOST
) -> list[Any]:
    """Each rank's object. Without a process group, this is the only rank."""
    if not dist.is_initialized() or dist.get_world_size(group) == 1:
        return [own]
    gathered = [None] * dist.get_world_size(group)
    with torch.accelerator.device_index(device_for(group, near).index):
        dist.all_gather_object(gathered, own, group)
    return gathered


@contextlib.contextmanager
def failing_together(
    group: dist.ProcessGroup | None = None, near: torch.device = _HOST, *, name_rank: bool = True
) -> Iterator[None]:
    """Raise one rank's error on all, which would otherwise wait for it in the next collective.

    Without `name_rank`, every rank raises the same error: that of the first rank that failed.
    """
    own: Exception | None = None
    try:
        yield
    except Exception as error:
        own = error
    # Another library's exception may not survive pickling.
    is_plain = own is None or isinstance(own, DSQuantError)
    errors = gather_objects(own if is_plain else DSQuantError(repr(own)), group, near)
    if own is not None and (name_rank or not is_plain):
        raise own
    for rank, other in enumerate(errors):
        if other is not None:
            raise type(other)(f"on rank {rank}: {other}") if name_rank else other
