"""Streaming state that lives in pinned host memory through the device, a bucket at a time.

Two lanes take turns, each a stream with a buffer. A lane uploads a bucket, updates it in one launch
and downloads it, so one's copies overlap the other's. The buffers never move, so later steps repeat
the same copies and launches.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from dsquant.formats.state import LARGEST_BLOCK, Layout, Region
from dsquant.kernels import pinned, staging
from dsquant.kernels.jobs import Job, Launch, Update, regions
from dsquant.kernels.rules import Scalars

BUCKET_BYTES = 2**25

Bucket = TypeVar("Bucket")


def applies_to(device: torch.device) -> bool:
    return device.type != "cpu"


class _Lanes:
    """Two streams with a buffer each, which all paged state of a device shares."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._runtime = device, torch.get_device_module(device)
        self._streams = [self._runtime.Stream(device) for _ in range(2)]
        self._buffers = torch.empty(2, BUCKET_BYTES, dtype=torch.uint8, device=device).unbind()
        self._lock = threading.Lock()

    def run(self, buckets: Iterable[Bucket], work: Callable[[Bucket, torch.Tensor], Any]) -> None:
        """Call `work(bucket, buffer)` on alternating lanes. Waits until the downloads are done,
        because any thread may read the host's copy next."""
        lanes = itertools.cycle(zip(self._streams, self._buffers, strict=True))
        with self._lock:
            for side in self._streams:
                side.wait_stream(self._runtime.current_stream(self._device))
            try:
                for bucket, (side, buffer) in zip(buckets, lanes, strict=False):
                    with self._runtime.stream(side):
                        work(bucket, buffer)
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

    def around(self, work: Callable[[], Launch | None]) -> Launch | None:
        """Upload the state, call `work`, and download the state."""
        for host, device in self._copies:
            device.copy_(host, non_blocking=True)
        result = work()
        for host, device in self._copies:
            host.copy_(device, non_blocking=True)
        return result


def stream(device: torch.device, jobs: Sequence[Job], update: Update) -> Launch | None:
    """Update every job. Returns a function that does so again, if `update` returns launches."""
    lanes = _LANES.get(device) or _LANES.setdefault(device, _Lanes(device))
    done: list[tuple[_Transfer, Any]] = []  # each bucket, with its launch

    def through(buffer: torch.Tensor, parts: list[Job]) -> None:
        transfer = _Transfer(parts, buffer)
        uploaded = [part.map_state(transfer.on_device) for part in parts]
        done.append((transfer, transfer.around(lambda: update(uploaded))))

    def repeat(scalars: Scalars, seed: int, grads: list[int]) -> None:
        lanes.run(done, lambda each, _: each[0].around(lambda: each[1](scalars, seed, grads)))

    lanes.run(
        _fill_buckets(jobs),
        lambda pieces, buffer: staging.update_regions(functools.partial(through, buffer), pieces),
    )
    return repeat if all(launch for _, launch in done) else None


def _state_bytes(job: Job, layout: Layout) -> int:
    """The state of a part of the job that has this layout, with room to align each tensor."""
    corrections = layout.rows * layout.cols * (job.master_bits - 16) // 8
    moments = sum(layout.nbytes(moment.codec) for moment in job.moments)
    return moments + corrections + len(job.state) * pinned.ALIGNMENT


def _fill_buckets(jobs: Sequence[Job]) -> Iterator[list[tuple[Job, Region]]]:
    """The pieces of each bucket. A large job is cut into pieces of about a quarter of one."""
    pieces: list[tuple[Job, Region]] = []
    room = BUCKET_BYTES
    for job in jobs:
        elements = BUCKET_BYTES // 4 * job.weight.numel() // _state_bytes(job, job.layout)
        for region in regions(job.layout, max(elements // LARGEST_BLOCK, 1) * LARGEST_BLOCK):
            size = _state_bytes(job, Layout((region.rows, region.cols), job.layout.block_size))
            if size > room:
                yield pieces
                pieces, room = [], BUCKET_BYTES
            pieces.append((job, region))
            room -= size
    yield pieces
