"""Ranges that clip outliers, where that lowers the squared error."""

from typing import Any, cast

import torch
import torch.distributed as dist

from dsquant.config import Steps
from dsquant.errors import ConfigError
from dsquant.weights.observers import search
from dsquant.weights.observers.granularity import Blocks
from dsquant.weights.observers.grid import Grid, Range
from dsquant.weights.observers.min_max import MinMaxObserver, Statistics, wide

KEPT_IN_ALL, _KEPT_A_BLOCK = 2**18, 1024  # values: the more of the two


class _Settings(Grid):
    steps: Steps = 100
    run_once: bool = False


class MSEObserver(MinMaxObserver):
    """Each block gets the range with the least squared error over all that it has seen.

    The ends move in steps of 1/`steps` (100) of the extremes: together under a symmetric mapping,
    and each on its own under an asymmetric one. With `run_once`, only the first input counts.
    It keeps the values themselves while they are few, and then a histogram of them.
    """

    uses_importance = True
    _schema = _Settings
    values: torch.Tensor  # [blocks, kept]
    weights: torch.Tensor  # how much each of them counts

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.register_buffer("values", torch.empty(0))
        self.register_buffer("weights", torch.empty(0))

    def forward(self, input: torch.Tensor, importance: torch.Tensor | None = None) -> torch.Tensor:
        frozen = cast(_Settings, self.settings).run_once and self.min_val.numel()
        return input if frozen else super().forward(input, importance)

    def all_reduce(self, group: dist.ProcessGroup | None = None) -> None:
        super().all_reduce(group)
        if dist.is_initialized():  # so that a later reduction counts these values once
            self.weights = self.weights / dist.get_world_size(group)

    def _statistics(
        self, values: torch.Tensor, importance: torch.Tensor | None, blocks: Blocks
    ) -> Statistics:
        statistics, values = super()._statistics(values, importance, blocks), wide(values)
        weights = values.new_ones(()) if importance is None else importance.detach().to(values)
        try:
            weights = weights.expand_as(values)
        except RuntimeError:
            raise ConfigError(
                f"{self._name}: an importance of shape {tuple(weights.shape)} does not broadcast "
                f"against the input's {tuple(values.shape)}"
            ) from None
        return statistics | {"values": blocks.as_rows(values), "weights": blocks.as_rows(weights)}

    def _merge(self, new: Statistics) -> None:
        super()._merge(new)
        values, weights = (
            torch.cat([old.to(new[name]).view(len(new[name]), old.shape[-1]), new[name]], dim=1)
            for name, old in (("values", self.values), ("weights", self.weights))
        )
        if values.shape[1] > (kept := max(KEPT_IN_ALL // len(values), _KEPT_A_BLOCK)):
            values, weights = self._histogram(values, weights, kept)
        self.values, self.weights = values, weights

    def _histogram(self, values: torch.Tensor, weights: torch.Tensor, bins: int) -> Range:
        """Each bin stands at the mean of its values, so an outlier keeps its place."""
        low, high = self.min_val.view(-1, 1).to(values), self.max_val.view(-1, 1).to(values)
        index = ((values - low) / (high - low) * bins).nan_to_num_(0).clamp_(0, bins - 1).long()
        zeros = values.new_zeros(len(values), bins, dtype=torch.float64)
        totals = zeros.scatter_add(1, index, weights.double())
        sums = zeros.scatter_add(1, index, weights.double().mul(values))
        return torch.where(totals > 0, sums / totals, low).to(values), totals.to(weights)

    def _choose(self) -> Range:
        (low, high), settings = super()._choose(), cast(_Settings, self.settings)
        if not (self.weights.amin() >= 0 and self.weights.amax().isfinite()):
            raise ConfigError(f"{self._name}: an importance must be finite and not negative")
        sample = search.Sample(self.values, self.weights, low.reshape(-1), high.reshape(-1))
        best = search.best_range(sample, settings, self.min_val.dtype, settings.steps)
        return best[0].view_as(low), best[1].view_as(high)
