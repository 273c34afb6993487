"""Each group's range in a weight matrix, as an observer chooses it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from dsquant.errors import ConfigError
from dsquant.formats.packing import IntegerGrid, Packing
from dsquant.kernels import weights as weight_kernels
from dsquant.weights.observers.base import Observer
from dsquant.weights.observers.granularity import Blocks, Granularity, PerBlock, PerTensor
from dsquant.weights.observers.grid import Range
from dsquant.weights.observers.mse import KEPT_IN_ALL, MSEObserver

ObserverLike = Observer | Callable[[], Observer]  # a class or a `with_args` factory is callable


class RangeChooser:
    """Chooses ranges for `observer=` and `calibration=`. It refuses an unfit observer at once."""

    def __init__(
        self, packings: Iterable[Packing], observer: ObserverLike | None, calibrated: bool
    ) -> None:
        self._observer = MSEObserver if observer is None and calibrated else observer
        self.importance: dict[str, torch.Tensor] = {}  # by layer, for the caller to fill
        for packing in {each.format: each for each in packings}.values():
            if self._observer is None:
                pass
            elif grid := packing.integer_grid:
                _fitted(self._observer, grid, PerTensor(), calibrated)
            elif self._observer is not MSEObserver:
                raise ConfigError(
                    f"{packing.format} has scales of its own kind. It takes no observer but the "
                    "class MSEObserver, which searches them."
                )

    @torch.no_grad()
    def __call__(self, name: str, weight: torch.Tensor, packing: Packing) -> Any:
        """The `ranges` for `kernels.weights.quantize`."""
        if self._observer is None or weight.is_meta or not weight.numel():
            return None
        if grid := packing.integer_grid:
            return _observed(weight, grid, self._observer, self.importance.get(name))
        return weight_kernels.search(packing, weight, self.importance.get(name))


def _observed(
    weight: torch.Tensor, grid: IntegerGrid, observer: ObserverLike, importance: torch.Tensor | None
) -> Range:
    """The ends of each group, in float32, in the shape of the scales.

    An observer that was given a granularity keeps it, if each of its blocks is whole groups.
    """
    group_size, group_dim = grid.group_size, grid.group_dim
    group = PerBlock((group_size, 1) if group_dim == 0 else (1, group_size))
    observer = _fitted(observer, grid, group, importance is not None)
    granularity = observer.settings.granularity
    groups, blocks = Blocks(group, weight.shape), Blocks(granularity, weight.shape)
    if blocks.lengths[group_dim] % group_size:
        raise ConfigError(
            f"the observer's {granularity} would split the groups of {group_size} along "
            f"dimension {group_dim}, each of which has one range"
        )
    height, width = blocks.lengths[0], weight.shape[1]
    rows = max(KEPT_IN_ALL // (height * width), 1) * height  # whole blocks, and few at a time
    weights = None if importance is None else importance.to(weight.device).expand(weight.shape)
    parts = []
    for start in range(0, len(weight), rows):
        observer.reset()
        part = slice(start, start + rows)
        observer(weight[part].float(), None if weights is None else weights[part])
        parts.append(torch.stack(observer.calculate_range()).view(2, -1).to(weight.device))
        if not observer.learns:
            break
    ends = torch.cat(parts, dim=1).float()
    counts = blocks.counts if observer.learns else _counts_given(ends.shape[1], blocks)
    ends = ends.view(2, *counts)
    for dim, (wanted, count) in enumerate(zip(groups.counts, counts, strict=True)):
        ends = ends.repeat_interleave(wanted // count, dim + 1)
    if grid.symmetric:  # the codes reach further below zero than above it
        half = (ends[1] - ends[0]) / 2
        return -half, half
    return ends[0], ends[1]


def _counts_given(scales: int, blocks: Blocks) -> list[int]:
    if scales not in (1, blocks.counts[0] * blocks.counts[1]):
        raise ConfigError(
            f"the observer has {scales} scales, and the weight has {blocks.counts[0]} by "
            f"{blocks.counts[1]} blocks"
        )
    return [1, 1] if scales == 1 else blocks.counts


def make_observer(observer: ObserverLike) -> Observer:
    made = observer() if callable(observer) and not isinstance(observer, Observer) else observer
    if not isinstance(made, Observer):
        raise ConfigError(
            f"observer={observer!r}: should be one of dsquant.observers, its class, or what its "
            "with_args gives"
        )
    return made


def _fitted(
    observer: ObserverLike, ours: IntegerGrid, group: Granularity, calibrated: bool
) -> Observer:
    """A fresh observer, with the format's settings wherever the user gave none."""
    made, bits, symmetric = make_observer(observer), ours.bits, ours.symmetric
    if calibrated and not made.uses_importance:
        raise ConfigError(
            f"{type(made).__name__} would ignore the calibration data; use MSEObserver"
        )
    first = -(2 ** (bits - 1)) if symmetric else 0
    codes = (first, first + 2**bits - 1)
    mapping = "symmetric" if symmetric else "asymmetric"
    defaults: dict[str, object] = {"granularity": group, "mapping_type": mapping}
    given = made.settings.model_fields_set
    if not given & {"target_dtype", "quant_min", "quant_max"}:
        defaults |= {"target_dtype": torch.int16, "quant_min": codes[0], "quant_max": codes[1]}
    stores_minimum = not (symmetric or ours.zero_point)
    if stores_minimum and not made.settings.symmetric:
        defaults |= {"zero_point_domain": "float", "preserve_zero": False}
    fitted = made.fresh(**defaults)
    grid = fitted.settings
    if grid.symmetric != symmetric:
        raise ConfigError(
            f"the observer's mapping_type is {grid.mapping_type.name}, and the weights have "
            f"symmetric={symmetric}"
        )
    if grid.codes[1] - grid.codes[0] != codes[1] - codes[0]:
        raise ConfigError(
            f"the observer has the codes {grid.codes[0]} to {grid.codes[1]}, and the format "
            f"{codes[0]} to {codes[1]}. Leave out target_dtype, quant_min and quant_max."
        )
    return fitted
