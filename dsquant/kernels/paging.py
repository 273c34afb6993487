"""Streaming state that lives in pinned host memory through the device, a bucket at a time.

Two lanes take turns, each a stream with a buffer. A lane uploads a bucket, updates it in one launch
and downloads it, so one's copies overlap the other's. The buffers never move, so later steps repeat
the same copies and launches.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from dsquant.formats.state import LARGEST_BLOCK, Layout, Region
from dsquant.kernels import pinned
from dsquant.kernels.jobs import Job, Launch, regions
from dsquant.kernels.rules import Scalars
from dsquant.kernels.staging import Staged

BUCKET_BYTES = 2**25

Update = Callable[[list[Job]], Launch | None]
Pieces = list[tuple[int, Region]]  # each a job's position, and a part of that job


def applies_to(device: torch.device) -> bool:
    return device.type != "cpu"


class _Lanes:
    """All paged state of a device shares them."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._runtime = device, torch.get_device_module(device)
        self._streams = [self._runtime.Stream(device) for _ in range(2)]
        self._buffers = torch.empty(2, BUCKET_BYTES, dtype=torch.uint8, device=device).unbind()
        self._lock = threading.Lock()

    def run(self, count: int, work: Callable[[int, torch.Tensor], None]) -> None:
        """Call `work(number, buffer)` for each bucket on its lane. Returns once the host's copy is
        current, since any thread may read that next."""
        lanes = itertools.cycle(zip(self._streams, self._buffers, strict=True))
        with self._lock:
            for side in self._streams:
                side.wait_stream(self._runtime.current_stream(self._device))
            try:
                for number, (side, buffer) in zip(range(count), lanes, strict=False):
                    with self._runtime.stream(side):
                        work(number, buffer)
            finally:
                for side in self._streams if self._device.type != "cpu" else ():
                    side.synchronize()


_LANES: weakref.WeakValueDictionary[torch.device, _Lanes] = weakref.WeakValueDictionary()


class _Transfer:
    """The copies between some jobs' state and a buffer."""

    def __init__(self, jobs: list[Job], buffer: torch.Tensor) -> None:
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._offsets: dict[int, int] = {}
        used = 0
        for span, tensors in pinned.spans(tensor for job in jobs for tensor in job.state):
            self._copies.append((span, buffer[used : used + len(span)]))
            self._offsets |= {t.data_ptr(): used + t.data_ptr() - span.data_ptr() for t in tensors}
            used += pinned.aligned(len(span))
        self._buffer = buffer

    def on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        start = self._offsets[tensor.data_ptr()]
        return self._buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)

    def upload(self) -> None:
        for host, device in self._copies:
            device.copy_(host, non_blocking=True)

    def download(self) -> None:
        for host, device in self._copies:
            host.copy_(device, non_blocking=True)


class _Bucket(NamedTuple):
    transfer: _Transfer
    launch: Launch
    grads: list[tuple[int, int]]  # each a job's position, and a byte offset into its gradient


def stream(device: torch.device, jobs: Sequence[Job], update: Update) -> Launch | None:
    """Update every job. Returns what does so again, if `update` can be repeated on them."""
    lanes = _LANES.get(device) or _LANES.setdefault(device, _Lanes(device))
    plan, buckets = list(_fill_buckets(jobs)), []

    def first_time(number: int, buffer: torch.Tensor) -> None:
        with Staged() as staged:
            parts = [staged.add(jobs[position], region) for position, region in plan[number]]
            transfer = _Transfer(parts, buffer)
            transfer.upload()
            launch = update([part.map_state(transfer.on_device) for part in parts])
            transfer.download()
        if launch:
            grads = [
                (position, part.grad.data_ptr() - jobs[position].grad.data_ptr())
                for (position, _), part in zip(plan[number], parts, strict=True)
            ]
            buckets.append(_Bucket(transfer, launch, grads))

    lanes.run(len(plan), first_time)
    in_place = all(job.weight.is_contiguous() and job.grad.is_contiguous() for job in jobs)
    return _repeat(lanes, buckets) if in_place and len(buckets) == len(plan) else None


def _repeat(lanes: _Lanes, buckets: list[_Bucket]) -> Launch:
    def repeat(scalars: Scalars, step_seed: int, grads: list[int]) -> None:
        def work(number: int, _: torch.Tensor) -> None:
            transfer, launch, offsets = buckets[number]
            transfer.upload()
            launch(scalars, step_seed, [grads[position] + offset for position, offset in offsets])
            transfer.download()

        lanes.run(len(buckets), work)

    return repeat


def _state_bytes(job: Job, layout: Layout) -> int:
    """Of a part of the job, with room to align each tensor."""
    corrections = layout.rows * layout.cols * (job.master_bits - 16) // 8
    moments = sum(layout.nbytes(moment.codec) for moment in job.moments)
    return moments + corrections + len(job.state) * pinned.ALIGNMENT


def _fill_buckets(jobs: Sequence[Job]) -> Iterator[Pieces]:
    """A large job is cut into parts of about a quarter of a bucket."""
    pieces: Pieces = []
    room = BUCKET_BYTES
    for position, job in enumerate(jobs):
        elements = BUCKET_BYTES // 4 * job.weight.numel() // _state_bytes(job, job.layout)
        for region in regions(job.layout, max(elements // LARGEST_BLOCK, 1) * LARGEST_BLOCK):
            size = _state_bytes(job, Layout((region.rows, region.cols), job.layout.block_size))
            if size > room:
                yield pieces
                pieces, room = [], BUCKET_BYTES
            pieces.append((position, region))
            room -= size
    yield pieces
