"""Which ranks hold a parameter's rows, for an optimizer that needs whole matrices."""

import math
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor, Shard

from dsquant.errors import UnsupportedError
from dsquant.fsdp.flat_parameters import is_flattened


class Ranks(NamedTuple):
    """The ranks that share the work on a parameter."""

    device: torch.device  # of the collectives and the products; offloaded shards are not on it
    shards: ProcessGroup | None = None  # each holds another part
    replicas: ProcessGroup | None = None  # each holds the same part


def refuse_fsdp1(param: torch.Tensor) -> None:
    if is_flattened(param):
        raise UnsupportedError(
            "Muon needs whole matrices, and FSDP1 flattens them. Use FSDP2 (fully_shard)."
        )


def check(param: torch.Tensor, name: object) -> None:
    refuse_fsdp1(param)
    cutting = [placement for _, placement in _spread(param) if not placement.is_replicate()]
    if len(cutting) > 1 or any(type(each) is not Shard or each.dim for each in cutting):
        raise UnsupportedError(
            f"Muon gathers a matrix only if it is cut once, along dimension 0, as by FSDP2 or "
            f"HSDP, and {name} is placed as {param.placements}. Do without tensor parallelism and "  # type: ignore[attr-defined]
            'shard_placement_fn, or give this parameter a group with "use_muon": False.'
        )


def locate(param: torch.Tensor, replicas: ProcessGroup | None) -> tuple[Ranks, tuple[int, ...]]:
    """The ranks, and the cuts: shard r has the elements from `cuts[r]` to `cuts[r + 1]`.

    `replicas` are those of a parameter that is no DTensor.
    """
    if not isinstance(param, DTensor):
        return Ranks(param.device, None, replicas), (0, param.numel())
    mesh, groups = param.device_mesh, {}
    for dim, placement in _spread(param):
        groups[placement.is_replicate()] = mesh.get_group(dim)
    device = torch.device(mesh.device_type)
    if device.type != "cpu":
        device = torch.device(device.type, torch.accelerator.current_device_index())
    ranks = Ranks(device, groups.get(False), groups.get(True))
    count, rows = ranks.shards.size() if ranks.shards else 1, len(param)
    each, width = -(-rows // count), math.prod(param.shape[1:])
    return ranks, tuple(min(rank * each, rows) * width for rank in range(count + 1))


def _spread(param: torch.Tensor) -> list[tuple[int, Any]]:
    """The mesh's dimensions that have several ranks, each with its placement."""
    if not isinstance(param, DTensor):
        return []
    return [pair for pair in enumerate(param.placements) if param.device_mesh.size(pair[0]) > 1]
