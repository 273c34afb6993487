"""Copies of a part of a job, for tensors that a kernel cannot work on where they are."""

from typing import Any, Self

import torch

from dsquant.formats.state import Region
from dsquant.kernels.jobs import Job, views_of_span


def gather(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """A span of elements in one piece, which is a copy only if it has to be."""
    if tensor.is_contiguous():
        return tensor.view(-1)[start:stop]
    return torch.cat([view.reshape(-1) for view in views_of_span(tensor, start, stop)])


class Staged:
    """Leaving the context writes the copies back, and lets go of them."""

    def __init__(self) -> None:
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def add(self, job: Job, region: Region) -> Job:
        """The job for `region`, with a contiguous weight and gradient."""
        span = region.span_in(job.layout)
        weight = gather(job.weight, *span)
        if not job.weight.is_contiguous():
            views = list(views_of_span(job.weight, *span))
            parts = weight.split([view.numel() for view in views])
            self._copies += zip(views, parts, strict=True)
        return job.region(region, weight, gather(job.grad, *span))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        for home, copy in self._copies if error is None else ():
            home.copy_(copy.view(home.shape))
        self._copies.clear()
