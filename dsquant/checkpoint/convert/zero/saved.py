"""A DeepSpeed checkpoint's contents by parameter, independent of the world size."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dsquant.checkpoint.convert.optimizers import Group, Kind, master_bits_of
from dsquant.checkpoint.convert.segments import Segment
from dsquant.checkpoint.convert.zero.model_files import ModelFiles
from dsquant.checkpoint.convert.zero.partitioning import Shapes
from dsquant.errors import CheckpointError
from dsquant.optim.state import master_weights

WEIGHTS = "fp32"  # names the master weights, as "exp_avg" names a moment
EXACT = "exact"  # the same with their corrections, if they have any
_ENGINE_KEYS = ("loss_scaler", "dynamic_loss_scale", "overflow", "clip_grad")


@dataclass(frozen=True)
class Saved:
    description: str
    entries: Sequence[str]  # of its folder
    model: ModelFiles
    groups: list[Group]
    shapes: list[Shapes]  # of each group's parameters, in the optimizer's order
    steps: list[int | None]  # of each group; None before its first step
    kind: Kind
    master_dtype: torch.dtype
    engine_state: dict[str, Any]
    segments: Callable[[str, str], Sequence[Segment]]  # of a parameter's weights or state

    def correction_dtype(self, group: Group) -> torch.dtype | None:
        return correction_dtype(self.master_dtype, group)


def correction_dtype(master_dtype: torch.dtype, group: Group) -> torch.dtype | None:
    master = torch.empty(0, dtype=master_dtype)
    return master_weights.correction_dtype(master, master_bits_of(group))


def engine_state(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {key: saved[key] for key in _ENGINE_KEYS if key in saved}


def owners(model: ModelFiles, groups: Sequence[Group], where: str) -> list[int]:
    """The number of the group of each master tensor."""
    numbers = [number for number, group in enumerate(groups) for _ in group["params"]]
    if len(numbers) != len(model.first["param_shapes"]):
        raise CheckpointError(
            f"{where} has {len(numbers)} master tensors, and {model.paths[0]} "
            f"{len(model.first['param_shapes'])}"
        )
    return numbers


def shapes_by_group(model: ModelFiles, groups: Sequence[Group], where: str) -> list[Shapes]:
    shapes: list[Shapes] = [{} for _ in groups]
    for number, flat in zip(owners(model, groups, where), model.first["param_shapes"], strict=True):
        shapes[number].update(model.scheme.in_optimizer_order(flat))
    return shapes


class Steps:
    """Each group's step count, on which all its parts must agree."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[int | None, str]] = {}

    def note(self, group: int, step: int | None, where: str) -> None:
        first, first_where = self._seen.setdefault(group, (step, where))
        if step != first:
            raise CheckpointError(
                f"{where} is at step {step or 0}, and {first_where} at step {first or 0}"
            )

    def of(self, groups: Sequence[Group]) -> list[int | None]:
        return [self._seen.get(number, (None,))[0] for number in range(len(groups))]
