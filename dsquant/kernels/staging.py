"""Contiguous copies of parts of a job, for weights and gradients that have other strides."""

import torch

from dsquant.formats.state import Region
from dsquant.kernels.jobs import Job, Launch, Update, views_of_span


def gather(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """A span of elements in one piece, which is a copy only if it has to be."""
    if tensor.is_contiguous():
        return tensor.view(-1)[start:stop]
    return torch.cat([view.reshape(-1) for view in views_of_span(tensor, start, stop)])


def update_regions(update: Update, pieces: list[tuple[Job, Region]]) -> Launch | None:
    """Update these regions through contiguous tensors, and write back weights that were copied."""
    spans = [region.span_in(job.layout) for job, region in pieces]
    parts = [
        job.region(region, gather(job.weight, *span), gather(job.grad, *span))
        for (job, region), span in zip(pieces, spans, strict=True)
    ]
    launch = update(parts)
    for (job, _), span, part in zip(pieces, spans, parts, strict=True):
        if not job.weight.is_contiguous():
            views = list(views_of_span(job.weight, *span))
            for view, new in zip(views, part.weight.split([v.numel() for v in views]), strict=True):
                view.copy_(new.view(view.shape))
    return launch
