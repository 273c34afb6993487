"""Ranges from running extremes."""

from typing import Any

import torch
import torch.distributed as dist

from dsquant.errors import ConfigError
from dsquant.utils.ranks import gather_objects
from dsquant.weights.observers.base import Observer
from dsquant.weights.observers.granularity import Blocks
from dsquant.weights.observers.grid import Range, ZeroPointDomain

Statistics = dict[str, torch.Tensor]


def wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


class MinMaxObserver(Observer):
    """Each block's range runs from the least value that it has seen to the greatest."""

    min_val: torch.Tensor
    max_val: torch.Tensor

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.register_buffer("min_val", torch.empty(0))
        self.register_buffer("max_val", torch.empty(0))

    def forward(self, input: torch.Tensor, importance: torch.Tensor | None = None) -> torch.Tensor:
        if input.numel():
            values = input.detach() if input.is_floating_point() else input.float()
            blocks = Blocks(self.settings.granularity, values.shape)
            self._merge(self._statistics(values, importance, blocks))
        return input

    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        grid, dtype = self.settings, self.min_val.dtype
        whole = grid.zero_point_domain is ZeroPointDomain.INT and not grid.symmetric
        scale, zero = grid.parameters(*self._choose(), dtype)
        return self._typed(scale, zero, dtype, torch.int32 if whole else dtype)

    def calculate_range(self) -> Range:
        grid, (low, high) = self.settings, self._choose()
        if grid.zero_point_domain is ZeroPointDomain.FLOAT and grid.eps is None:
            return grid.widened(low.clone(), high.clone())  # without a round trip's rounding
        return grid.ends(*grid.parameters(low, high, self.min_val.dtype))

    def reset(self) -> None:
        for name, buffer in list(self.named_buffers()):
            setattr(self, name, torch.empty(0, device=buffer.device))

    def all_reduce(self, group: dist.ProcessGroup | None = None) -> None:
        if not dist.is_initialized() or dist.get_world_size(group) == 1:
            return
        # As objects, because a rank that has seen nothing does not know the shapes.
        device = self.min_val.device
        ranks = gather_objects({k: v.cpu() for k, v in self.named_buffers()}, group, device)
        seen = [each for each in ranks if each["min_val"].numel()]
        for statistics in seen:
            self._require_same_blocks(seen[0]["min_val"], statistics["min_val"])
        self.reset()
        for statistics in seen:
            self._merge(statistics)
        self.to(device)

    def _statistics(
        self, values: torch.Tensor, importance: torch.Tensor | None, blocks: Blocks
    ) -> Statistics:
        rows, shape = blocks.as_rows(values), blocks.shape_of_scales(self.settings.keepdim)
        return {"min_val": rows.amin(1).view(shape), "max_val": rows.amax(1).view(shape)}

    def _merge(self, new: Statistics) -> None:
        low, high = new["min_val"], new["max_val"]
        if self.min_val.numel():
            self._require_same_blocks(self.min_val, low)
            low = torch.minimum(self.min_val.to(low.device), low)
            high = torch.maximum(self.max_val.to(high.device), high)
        self.min_val, self.max_val = low, high

    def _choose(self) -> Range:
        if not self.min_val.numel():
            raise ConfigError(f"{self._name} has seen no data yet")
        if not (self.min_val.isfinite().all() and self.max_val.isfinite().all()):
            raise ConfigError(f"{self._name} has seen NaN or infinity, which no range holds")
        return wide(self.min_val), wide(self.max_val)

    def _require_same_blocks(self, old: torch.Tensor, new: torch.Tensor) -> None:
        if old.shape != new.shape:
            raise ConfigError(
                f"{self._name}: under {self.settings.granularity}, one input has scales of shape "
                f"{tuple(old.shape)} and another {tuple(new.shape)}"
            )
