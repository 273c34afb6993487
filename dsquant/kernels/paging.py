"""Streaming state that lives in pinned host memory through the device.

Two streams take turns. Each uploads a chunk, updates it and downloads it, in that order, so one's
copies overlap the other's, and each holds one chunk at a time.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from dsquant.kernels.formats import Region
from dsquant.kernels.jobs import Job, regions
from dsquant.kernels.staging import Staged

CHUNK_ELEMENTS = 2**24


def applies_to(device: torch.device) -> bool:
    return device.type != "cpu"


@functools.cache
def _streams(device: torch.device) -> list[Any]:
    """Kept, since the allocator reuses memory only within a stream."""
    return [torch.get_device_module(device).Stream(device) for _ in range(2)]


def stream(device: torch.device, jobs: Iterable[Job], update: Callable[[list[Job]], Any]) -> None:
    """Returns once the host's copy is current, since any thread may read that next."""
    runtime, streams = torch.get_device_module(device), _streams(device)
    for side in streams:
        side.wait_stream(runtime.current_stream(device))
    try:
        for side, chunk in zip(itertools.cycle(streams), _chunks(jobs), strict=False):
            with runtime.stream(side), Staged() as staged:
                update([staged.add(job, region, move_state=True) for job, region in chunk])
    finally:
        for side in streams if device.type != "cpu" else ():
            side.synchronize()


def _chunks(jobs: Iterable[Job]) -> Iterator[list[tuple[Job, Region]]]:
    chunk: list[tuple[Job, Region]] = []
    room = CHUNK_ELEMENTS
    for job in jobs:
        for region in regions(job.layout, CHUNK_ELEMENTS):
            if region.rows * region.cols > room:
                yield chunk
                chunk, room = [], CHUNK_ELEMENTS
            chunk.append((job, region))
            room -= region.rows * region.cols
    yield chunk
