"""What the readers share: claiming stored tensors, and fitting scales and codes to our parts."""

import functools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from dsquant.errors import CheckpointError, ConfigError, UnsupportedError
from dsquant.formats.groups import GroupedPacking
from dsquant.formats.integers import ZeroPointPacking
from dsquant.formats.packing import Packing, Parts, packing_for
from dsquant.hf.files import Files

Tile = tuple[int, int]  # the rows and columns that share one stored scale


class ForeignWeight(NamedTuple):
    packing: Packing
    repack: Callable[[], Parts]  # reads the tensors
    transposed: "Callable[[], ForeignWeight] | None" = None  # for a stack that can be


Weights = Iterator[tuple[str, ForeignWeight]]


class Entry(NamedTuple):
    """A stored tensor that has not been read."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]

    def transposed(self, shape: tuple[int, ...]) -> "Entry":
        """Viewed as `shape`, with the last two dimensions swapped."""
        swapped = *shape[:-2], shape[-1], shape[-2]
        return Entry(swapped, self.dtype, lambda: self.read().view(shape).mT.contiguous())


class Source:
    """A checkpoint, with its `quantization_config` as `settings`, and the model's `dtype`."""

    def __init__(
        self, files: Files, method: str, settings: dict[str, Any], dtype: torch.dtype
    ) -> None:
        self.method, self.settings, self.dtype, self._files = method, settings, dtype, files
        self.unclaimed, self.rounds_activations = dict(files.headers), False

    def prefixes(self, suffix: str) -> list[str]:
        return [key.removesuffix(suffix) for key in self.unclaimed if key.endswith(suffix)]

    def claim(self, key: str, dtypes: Collection[torch.dtype], *shape: int | None) -> Entry:
        """None in `shape` fits any size, and without a `shape` any tensor fits."""
        if (found := self.unclaimed.pop(key, None)) is None:
            self.damaged(f"{key} is missing")
        if found.dtype not in dtypes:
            self.damaged(f"{key} is {found.dtype}, not {' or '.join(map(str, dtypes))}")
        sizes = zip(shape, found.shape, strict=False)
        fits = found.dim() == len(shape) and all(want in (None, size) for want, size in sizes)
        if not found.numel() or (shape and not fits):
            needed = str(shape).replace("None", "any")
            self.damaged(f"{key} has the shape {tuple(found.shape)}, not {needed}")
        return Entry(tuple(found.shape), found.dtype, functools.partial(self._files.read, key))

    def claim_if_there(
        self, key: str, dtypes: Collection[torch.dtype], *shape: int | None
    ) -> Entry | None:
        return self.claim(key, dtypes, *shape) if key in self.unclaimed else None

    def require(self, setting: str, value: Any, *supported: Any) -> None:
        if value not in supported:
            self.refuse(f"{setting} {value!r}, not {' or '.join(map(repr, supported))}")

    def size(self, setting: str, value: Any) -> int:
        if type(value) is not int or value < 1:
            self.damaged(f"{setting} is {value!r}, not a positive integer")
        return value

    def refuse(self, what: str) -> NoReturn:
        raise UnsupportedError(
            f"{self._files.folder} is {self.method} with {what}, which dsquant cannot read. Load "
            "the unquantized model instead."
        )

    def damaged(self, problem: str) -> NoReturn:
        raise CheckpointError(f"{self._files.folder} is not sound {self.method}: {problem}")

    def packing(
        self, layer: str, format: str, shape: tuple[int, ...], dtype: torch.dtype, **options: Any
    ) -> Any:
        """Our groups never end short, so they are a divisor of those that do."""
        if "group_size" in options:
            options["group_size"] = math.gcd(options["group_size"], shape[-1])
        try:
            return packing_for(format, shape, dtype, **options)
        except ConfigError as error:
            self.refuse(f"{layer}, where {error}")


def tiles_in(shape: tuple[int, ...], tile: Tile) -> tuple[int, int]:
    return math.ceil(shape[-2] / tile[0]), math.ceil(shape[-1] / tile[1])


def per_group(packing: GroupedPacking, per_tile: Tensor, tile: Tile) -> Tensor:
    """A tile's value for each of our groups that lies in it."""
    rows, columns = packing.shape
    starts = torch.arange(0, columns, packing.group_size)
    return per_tile[..., torch.arange(rows) // tile[0], :][..., starts // tile[1]]


def unpacked(words: Tensor, bits: int) -> Tensor:
    """A byte for each code along the last dimension, from the lowest bits of each word up."""
    data = words.flatten().view(torch.uint8)
    data = data if bits == 8 else torch.stack((data & 15, data >> 4), -1)
    return data.view(*words.shape[:-1], -1)


def integer_parts(
    packing: ZeroPointPacking, codes: Tensor, scales: Tensor, zeros: Tensor | None, tile: Tile
) -> Parts:
    """From unsigned codes as [outputs, inputs], and scales and zero points for each tile."""
    if packing.bits == 4:
        codes = codes[:, ::2] << 4 | codes[:, 1::2]
    parts = {"codes": codes, "scales": per_group(packing, scales, tile)}
    return parts if zeros is None else parts | {"zeros": per_group(packing, zeros, tile)}


def sorted_by_group(
    source: Source, key: str, codes: Tensor, groups: Tensor, size: int
) -> tuple[Tensor, Tensor]:
    """For act-order, where `groups` has each column's: the codes, and the part `order`."""
    ordered, columns = groups.sort(stable=True)
    places = torch.arange(len(groups))
    if not torch.equal(ordered.long(), places // size):
        source.damaged(f"{key} does not put {size} columns into each group")
    return codes[:, columns], (columns.argsort() - places).int()[None]
