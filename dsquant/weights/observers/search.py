"""The search for each block's range of least squared error."""

import itertools
from typing import NamedTuple

import torch

from dsquant.weights.observers.grid import Grid, Range

_CPU_CHUNK = 2**17  # values: what stays in a core's cache through all the candidates
_COARSE_STEPS = 10


class Sample(NamedTuple):
    """What some blocks have seen."""

    values: torch.Tensor  # [blocks, n]
    weights: torch.Tensor  # [blocks, n]
    low: torch.Tensor  # [blocks]
    high: torch.Tensor  # [blocks]


def best_range(sample: Sample, grid: Grid, dtype: torch.dtype, steps: int) -> Range:
    blocks, length = sample.values.shape
    chunk = max(_CPU_CHUNK // length, 1) if sample.values.is_cpu else blocks
    search = _symmetric if grid.symmetric else _asymmetric
    parts = zip(*(field.split(chunk) for field in sample), strict=True)
    lows, highs = zip(*(search(_Judge(Sample(*p), grid, dtype), steps) for p in parts), strict=True)
    return torch.cat(lows), torch.cat(highs)


class _Judge:
    """Gives the error of a range in each block."""

    def __init__(self, sample: Sample, grid: Grid, dtype: torch.dtype) -> None:
        self.grid, self._dtype = grid, dtype
        self.low, self.high = grid.widened(sample.low, sample.high)
        # A block in which nothing counts would take any range.
        most = sample.weights.amax(1, keepdim=True)
        values, weights = sample.values.T, torch.where(most > 0, sample.weights / most, 1).T
        if len(values) < values.shape[1]:  # PyTorch vectorizes along the contiguous dimension
            values, weights = values.contiguous(), weights.contiguous()
        self._values, self._weights = values, weights
        self._unit = grid.parameters(self.low, self.high, dtype)[0]

    def mean(self) -> torch.Tensor:
        mean = (self._values * (self._weights / self._weights.sum(0))).sum(0)
        return mean.clamp(self.low, self.high)

    def error(self, low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
        """In steps of the widest grid, so that no square overflows or vanishes."""
        scale, zero = self.grid.parameters(low, high, self._dtype)
        positions = torch.addcmul(self.grid.code_of_zero(scale, zero), self._values, 1 / scale)
        errors = self.grid.nearest_code(positions).sub_(positions).square_().mul_(self._weights)
        return errors.sum(0) * (scale / self._unit).square()


def _symmetric(judge: _Judge, steps: int) -> Range:
    """Every step in turn; the first of the lowest errors wins."""
    best = largest = torch.maximum(-judge.low, judge.high)
    least = torch.full_like(largest, torch.inf)
    for step in range(1, steps + 1):
        limit = largest / steps * step
        error = judge.error(-limit, limit)
        best, least = torch.where(error < least, limit, best), torch.fmin(error, least)
    return -best, best


def _asymmetric(judge: _Judge, steps: int) -> Range:
    """From the extremes inwards, coarse and then fine: all pairs of ends would be steps² tries."""
    centre = torch.zeros_like(judge.low) if judge.grid.preserve_zero else judge.mean()
    extremes = torch.stack([judge.low, judge.high])
    step = (extremes - centre) / steps
    best, least = torch.zeros_like(extremes), judge.error(*extremes)  # steps cut from each end

    def attempt(cuts: torch.Tensor) -> None:
        nonlocal best, least
        cuts = cuts.clamp(0, steps - 1)
        error = judge.error(*(extremes - cuts * step))
        best, least = torch.where(error < least, cuts, best), torch.fmin(error, least)

    stride = max(steps // _COARSE_STEPS, 1)
    for ends in ([[True], [True]], [[True], [False]], [[False], [True]]):
        moving, start = torch.tensor(ends, device=best.device), best
        for cut in range(0, steps, stride):
            attempt(start.masked_fill(moving, cut))
    moves = best.new_tensor([pair for pair in itertools.product((-1, 0, 1), repeat=2) if any(pair)])
    while stride > 1:
        stride = -(-stride // 2)
        for move in moves:
            attempt(best + stride * move[:, None])
    low, high = extremes - best * step
    return low, high
