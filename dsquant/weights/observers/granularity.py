"""Which elements of a tensor share a scale."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from dsquant.errors import ConfigError

# A block's length in each dimension. None is all of it, so it may differ from batch to batch.
Extents = list[int | None]


class Granularity(ABC):
    @abstractmethod
    def extents(self, dims: int) -> Extents: ...

    def _index(self, dim: int, dims: int) -> int:
        if not -dims <= dim < dims:
            raise ConfigError(f"{self} does not fit a tensor of {dims} dimension(s)")
        return dim % dims

    def _require_integers(self, *numbers: object, positive: bool) -> None:
        if any(type(number) is not int or (positive and number < 1) for number in numbers):
            raise ConfigError(f"{self} needs whole numbers{' above 0' if positive else ''}")


@dataclass(frozen=True)
class PerTensor(Granularity):
    """One scale."""

    def extents(self, dims: int) -> Extents:
        return [None] * dims


@dataclass(frozen=True)
class PerAxis(Granularity):
    """A scale for each index along `axis`."""

    axis: int

    def __post_init__(self) -> None:
        self._require_integers(self.axis, positive=False)

    def extents(self, dims: int) -> Extents:
        axis = self._index(self.axis, dims)
        return [1 if dim == axis else None for dim in range(dims)]


@dataclass(frozen=True)
class PerRow(Granularity):
    """A scale for each vector along `dim`."""

    dim: int = -1

    def __post_init__(self) -> None:
        self._require_integers(self.dim, positive=False)

    def extents(self, dims: int) -> Extents:
        along = self._index(self.dim, dims)
        return [None if dim == along else 1 for dim in range(dims)]


@dataclass(frozen=True)
class PerToken(Granularity):
    """A scale for each vector along the last dimension."""

    def extents(self, dims: int) -> Extents:
        return [*[1] * self._index(-1, dims), None]


@dataclass(frozen=True)
class PerGroup(Granularity):
    """A scale for each run of `group_size` elements along the last dimension."""

    group_size: int

    def __post_init__(self) -> None:
        self._require_integers(self.group_size, positive=True)

    def extents(self, dims: int) -> Extents:
        return [*[1] * self._index(-1, dims), self.group_size]


@dataclass(frozen=True)
class PerBlock(Granularity):
    """A scale for each tile of `block_size` in the last dimensions."""

    block_size: tuple[int, ...]

    def __post_init__(self) -> None:
        if not isinstance(self.block_size, Sequence) or not self.block_size:
            raise ConfigError(f"{self} needs a tuple of lengths, such as (128, 128)")
        self._require_integers(*self.block_size, positive=True)
        object.__setattr__(self, "block_size", tuple(self.block_size))

    def extents(self, dims: int) -> Extents:
        return [*[1] * self._index(-len(self.block_size), dims), *self.block_size]


class Blocks:
    """A tensor's shape, cut up."""

    def __init__(self, granularity: Granularity, shape: Sequence[int]) -> None:
        self._extents = granularity.extents(len(shape))
        self.lengths = [extent or size for extent, size in zip(self._extents, shape, strict=True)]
        if any(size % length for size, length in zip(shape, self.lengths, strict=True)):
            raise ConfigError(f"{granularity} does not divide the shape {tuple(shape)}")
        self.counts = [size // length for size, length in zip(shape, self.lengths, strict=True)]

    def as_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """One block to a row."""
        pairs = [size for pair in zip(self.counts, self.lengths, strict=True) for size in pair]
        order = [*range(0, len(pairs), 2), *range(1, len(pairs), 2)]
        return tensor.reshape(pairs).permute(order).reshape(math.prod(self.counts), -1)

    def shape_of_scales(self, keepdim: bool) -> list[int]:
        shape = []
        for count, extent in zip(self.counts, self._extents, strict=True):
            if extent is not None:
                shape.append(count)
            if keepdim and extent != 1:
                shape.append(1)
        return shape
