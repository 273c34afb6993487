"""A step of float32 master weights on the host that also refreshes their 16-bit copy.

The kernel scales each gradient as it reads it and writes the copy as it goes, which spares two
passes over memory. A copy on a device is uploaded piece by piece, while the next piece is updated.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from dsquant import kernels
from dsquant.formats.state import LARGEST_BLOCK, Layout, Region
from dsquant.kernels.jobs import Job, regions
from dsquant.kernels.rules import Rule, Scalars

PIECE_ELEMENTS = 2**24


class CopyBack(NamedTuple):
    """What an engine asks of the step of one contiguous master tensor."""

    grad_scale: float
    target: torch.Tensor | None = None  # the 16-bit copy, if one is wanted
    pinned: bool = False  # whether to upload through pinned buffers

    def update(self, rule: Rule, scalars: Scalars, seed: int, jobs: Sequence[Job], _: bool) -> None:
        """In place of `kernels.update`."""
        (job,) = jobs
        scalars = scalars._replace(grad_sign=scalars.grad_sign * self.grad_scale)
        if self.target is None or self.target.is_cpu:
            kernels.update(rule, scalars, seed, [job._replace(copy=self.target)])
            return
        for region, buffer in _uploads(self.target, job.layout, self.pinned):
            span = slice(*region.span_in(job.layout))
            piece = job.region(region, job.weight.view(-1)[span], job.grad.view(-1)[span])
            kernels.update(rule, scalars, seed, [piece._replace(copy=buffer)])


def cast_and_upload(target: torch.Tensor, master: torch.Tensor, pinned: bool) -> None:
    """`target.copy_(master)` of flat tensors, with no temporary of their size on either side."""
    layout = Layout.of(tuple(master.shape), LARGEST_BLOCK)
    for region, buffer in _uploads(target, layout, pinned):
        buffer.copy_(master[slice(*region.span_in(layout))])


def _uploads(
    target: torch.Tensor, layout: Layout, pinned: bool
) -> Iterator[tuple[Region, torch.Tensor]]:
    """Yield a host buffer to fill for each region, and upload it. Two buffers take turns."""
    if not target.numel():
        return
    stream = torch.get_device_module(target.device).current_stream(target.device)
    size = min(target.numel(), PIECE_ELEMENTS)
    in_flight: list[tuple[torch.Tensor, Any]] = []
    for region in regions(layout, PIECE_ELEMENTS):
        if len(in_flight) < 2:
            buffer = torch.empty(size, dtype=target.dtype, device="cpu", pin_memory=pinned)
        else:
            buffer, uploaded = in_flight.pop(0)
            uploaded.synchronize()
        start, stop = region.span_in(layout)
        yield region, buffer[: stop - start]
        target.view(-1)[start:stop].copy_(buffer[: stop - start], non_blocking=True)
        in_flight.append((buffer, stream.record_event()))
    stream.synchronize()  # the next reader may be on another stream
