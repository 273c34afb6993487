"""Where ZeRO puts each element of each parameter."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import pydantic
import torch
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

from dsquant.errors import ConfigError, UnsupportedError

Shapes = dict[str, torch.Size]

_SETTINGS = (
    "stage",
    "sub_group_size",
    "round_robin_gradients",
    "parameter_alignment",
    "elastic_checkpoint",
    "offload_optimizer",
    "cpu_offload",
)
_PARTITION_MULTIPLE = 2  # elements, in stages 1 and 2
_PARAMETER_ALIGNMENT = 16  # bytes, under zero_optimization.parameter_alignment


class Piece(NamedTuple):
    """`length` elements of a parameter from `start` on lie in a partition from `offset` on."""

    name: str
    start: int
    length: int
    offset: int


def share(numel: int, world_size: int) -> int:
    """Stage 3 gives every rank this many elements of each parameter, padding included."""
    return -(-numel // world_size)


@dataclass(frozen=True)
class Flat:
    """One master tensor on every rank: a group in stages 1 and 2, a sub-group in stage 3."""

    group: int
    shapes: Shapes
    world_size: int
    paddings: Sequence[int] | None  # after each parameter; None in stage 3

    @cached_property
    def _offsets(self) -> list[int]:
        sizes = [shape.numel() for shape in self.shapes.values()]
        if self.paddings is None:
            return [0, *itertools.accumulate(share(size, self.world_size) for size in sizes)]
        return [0, *itertools.accumulate(map(sum, zip(sizes, self.paddings, strict=True)))]

    @property
    def size(self) -> int:
        """Of each rank's partition."""
        if self.paddings is None:
            return self._offsets[-1]
        return share(self._offsets[-1], _PARTITION_MULTIPLE * self.world_size) * _PARTITION_MULTIPLE

    def saved_size(self, rank: int) -> int:
        """Stages 1 and 2 save the master weights without the padding at the group's end."""
        if self.paddings is None:
            return self.size
        return min(max(self._offsets[-1] - rank * self.size, 0), self.size)

    def pieces(self, rank: int) -> Iterator[Piece]:
        for (name, shape), offset in zip(self.shapes.items(), self._offsets, strict=False):
            if self.paddings is None:
                most = share(shape.numel(), self.world_size)
                start, stop = rank * most, (rank + 1) * most
            else:
                offset -= rank * self.size
                start, stop, offset = max(-offset, 0), self.size - offset, max(offset, 0)
            if (length := min(stop, shape.numel()) - start) > 0:
                yield Piece(name, start, length, offset)


@dataclass(frozen=True)
class Scheme:
    """The settings of a job that decide its partitions."""

    stage: int
    world_size: int
    sub_group_size: int
    round_robin: bool
    alignment: int  # elements
    on_nvme: bool  # the optimizer's state, which changes no partition

    @classmethod
    def of(cls, config: Mapping[str, Any], world_size: int, dtype: torch.dtype) -> "Scheme":
        zero = _zero_settings(config["zero_optimization"])
        stage, size = int(zero.stage), int(zero.sub_group_size)
        offload = zero.offload_optimizer and zero.offload_optimizer.device
        on_nvme = stage == 3 and offload == "nvme"
        # DeepSpeed's BF16_Optimizer and stage 3 ignore the last two settings.
        float32_sums = (config.get("data_types") or {}).get("grad_accum_dtype") == "fp32"
        bf16_optimizer = stage == 1 and dtype == torch.bfloat16 and float32_sums
        if stage == 3 or (bf16_optimizer and offload != "cpu"):
            return cls(stage, world_size, size, False, 1, on_nvme)
        alignment = (
            _PARAMETER_ALIGNMENT // dtype.itemsize
            if getattr(zero, "parameter_alignment", False)
            else 1
        )
        return cls(stage, world_size, size, zero.round_robin_gradients, alignment, on_nvme)

    def __str__(self) -> str:
        words = [f"ZeRO stage {self.stage} on {self.world_size} rank(s)"]
        words += [f"sub_group_size {self.sub_group_size}"] * (self.stage == 3)
        words += ["round_robin_gradients"] * self.round_robin
        return ", ".join(words + ["parameter_alignment"] * (self.alignment > 1))

    def flats(self, groups: Sequence[Shapes]) -> list[Flat]:
        if self.stage == 3:
            return [
                Flat(number, shapes, self.world_size, None)
                for number, group in enumerate(groups)
                for shapes in self._sub_groups(group)
            ]
        flats = []
        for number, group in enumerate(groups):
            if not group:
                raise UnsupportedError(f"group {number} trains nothing, which only stage 3 allows")
            names = list(group)
            shapes = {names[index]: group[names[index]] for index in self._order(len(names))}
            paddings = [-shape.numel() % self.alignment for shape in shapes.values()]
            flats.append(Flat(number, shapes, self.world_size, [*paddings[:-1], 0]))
        return flats

    def in_optimizer_order(self, shapes: Shapes) -> Shapes:
        """A saved flat's parameters in the order in which the optimizer was given them."""
        places = dict(zip(shapes, self._order(len(shapes)), strict=True))
        return {name: shapes[name] for name in sorted(shapes, key=places.__getitem__)}

    def _order(self, count: int) -> list[int]:
        buckets = self.world_size if self.round_robin else 1
        return sorted(range(count), key=lambda index: index % buckets)

    def _sub_groups(self, group: Shapes) -> list[Shapes]:
        sub_groups: list[Shapes] = []
        filled = self.sub_group_size
        for name, shape in group.items():
            if filled >= self.sub_group_size:
                sub_groups.append({})
                filled = 0
            sub_groups[-1][name] = shape
            filled += share(shape.numel(), self.world_size)
        return sub_groups


def _zero_settings(given: Mapping[str, Any]) -> Any:
    """As DeepSpeed reads them: "false" is false, "3" is 3, and "auto" is the default."""
    try:
        zero = DeepSpeedZeroConfig(**{key: given[key] for key in _SETTINGS if key in given})
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise ConfigError(
            f"zero_optimization.{key}={problem['input']!r}: {problem['msg']}"
        ) from None
    if zero.stage not in (1, 2, 3):
        raise ConfigError(
            f"zero_optimization.stage should be 1, 2 or 3, not {given.get('stage')!r}"
        )
    uses_mics = given.get("mics_shard_size") not in (None, False, -1)
    if zero.elastic_checkpoint or uses_mics:
        key = "mics_shard_size" if uses_mics else "elastic_checkpoint"
        raise UnsupportedError(f"checkpoints with {key} are not converted")
    return zero
