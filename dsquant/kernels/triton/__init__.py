"""The GPU backend. With TRITON_INTERPRET=1 it also runs on CPU tensors, for tests."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl

from dsquant.errors import UnsupportedError
from dsquant.formats.state import Encoded, Layout
from dsquant.kernels.jobs import Job, Launch, Variant
from dsquant.kernels.rules import Scalars
from dsquant.kernels.triton import cache, codecs, programs, rules, tiles

NAME = "triton"

# Automatic FMA fusion is off, and the kernels call `fma` themselves. The compiler's own choice
# could differ between two variants of a program, and results would depend on the set-up.
OPTIONS = {"enable_fp_fusion": False}
_TILE_ELEMENTS = tiles.WARP.value * tiles.PER_THREAD.value
_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}

cache.install()


def _threads() -> int:
    return int(_TILE_ELEMENTS // tiles.PER_THREAD.value)


def program_constants(block_size: int) -> dict[str, Any]:
    return {"THREADS": _threads(), "BLOCK": block_size, "num_warps": 1, **OPTIONS}


def update_constants(variant: Variant) -> dict[str, Any]:
    """All but SCALES_GRAD, which depends on the step's scalars."""
    correction = [variant.master_bits - 16] if variant.master_bits > 16 else []
    floats = [8 * dtype.itemsize for dtype in (variant.grad_dtype, variant.weight_dtype)]
    bits = (*floats, *correction, *(codec.bits for codec in variant.codecs))
    return {
        "RULE": getattr(rules, variant.rule.name),
        "WEIGHT": _TYPES[variant.weight_dtype],
        "GRAD": _TYPES[variant.grad_dtype],
        "CORRECTION": {16: None, 24: tl.int8, 32: tl.int16}[variant.master_bits],
        "CODECS": tuple(map(codecs.constant, variant.codecs)),
        "BITS": bits,
        "VECTOR": 128 // max(bits),
        "SETTLES": variant.settles,
        **program_constants(variant.block_size),
        **({} if torch.version.hip else {"maxnreg": _registers(bits)}),
    }


def _registers(bits: Sequence[int]) -> int:
    """A limit that fits 16 warps on a multiprocessor, or 12 for wider types. Without one, ptxas
    spills registers to fit more. Blocks with two ranges need the most that still fits 16."""
    return (128 if 4 in bits else 112) if sum(bits) <= 48 else 168


def _count_tiles(grid: tiles.Grid) -> int:
    return -(-grid.blocks // (_threads() >> grid.team_bits))


def _checked_grid(layout: Layout) -> tiles.Grid:
    if layout.blocks >= 2**31 - _TILE_ELEMENTS:
        raise UnsupportedError(f"a tensor of shape {layout.shape} has too many blocks for Triton")
    return tiles.grid_of(layout)


def _upload(table: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Through a pinned copy, so that the host does not wait for the device."""
    return table if device.type == "cpu" else table.pin_memory().to(device, non_blocking=True)


def _on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return (
        contextlib.nullcontext()
        if device.type == "cpu"
        else torch.accelerator.device_index(device.index)
    )


def _run_codec(program: Any, values: torch.Tensor, encoded: Encoded) -> None:
    codec, layout, codes, scales = encoded
    grid = _checked_grid(layout)
    table = torch.tensor([t.data_ptr() for t in (values, codes, scales)] + list(grid), device="cpu")
    constants = {"CODEC": codecs.constant(codec), **program_constants(layout.block_size)}
    with _on(values.device):
        program[(_count_tiles(grid),)](_upload(table, values.device), **constants)


def quantize(values: torch.Tensor, out: Encoded) -> None:
    _run_codec(programs.quantize, values, out)


def dequantize(encoded: Encoded, out: torch.Tensor) -> None:
    _run_codec(programs.dequantize, out, encoded)


def _table_row(job: Job, bits: Sequence[int], vector: int) -> list[int]:
    """What `programs.update` reads of a job."""
    rows, cols, key, origin, row_stride, weight, grad, correction, *moments = job.table_row()
    elementwise = [weight, *([] if job.correction is None else [correction]), *moments[::2]]
    grid = _checked_grid(job.layout)
    if any(at % (vector * size // 8) for at, size in zip(elementwise, bits[1:], strict=True)):
        aligned_tiles = 0
    elif cols % vector == 0:
        aligned_tiles = _count_tiles(grid)
    else:  # a single row of any length is aligned up to its last tile
        aligned_tiles = _count_tiles(grid) - 1 if rows == 1 else 0
    return [*grid, aligned_tiles, key, origin, row_stride, grad, *elementwise, *moments[1::2]]


class _Update:
    """The table that `programs.update` reads. It is uploaded again only when a gradient moves."""

    def __init__(self, variant: Variant, jobs: Sequence[Job]) -> None:
        self._device, self._constants = jobs[0].weight.device, update_constants(variant)
        bits, vector = self._constants["BITS"], self._constants["VECTOR"]
        rows = np.array([_table_row(job, bits, vector) for job in jobs], dtype=np.int64)
        counts = (-(-_count_tiles(tiles.grid_of(j.layout)) // programs.TILES.value) for j in jobs)
        starts = np.cumsum([0, *counts], dtype=np.int64)
        self._programs, hints = int(starts[-1]), programs.HINTS.value
        shift = (self._programs // hints).bit_length()
        hinted = np.searchsorted(starts[:-1], np.arange(hints + 1) << shift, side="right") - 1
        self._table = np.concatenate([[shift], hinted, starts[:-1], rows.ravel()], dtype=np.int64)
        self._grads = self._table[-rows.size :].reshape(rows.shape)[:, programs.ADDRESSES.value]
        self._uploaded: tuple[Any, torch.Tensor] | None = None

    def __call__(self, scalars: Scalars, step_seed: int, grads: list[int]) -> None:
        device = self._device
        # Triton picks a number's type from its value, and compiles once for each type.
        signed_seed = step_seed - (step_seed >> 31 << 32)
        arguments = len(grads), Scalars._make(map(float, scalars)), signed_seed
        with _on(device):
            # Only the stream that uploaded the table may read it without synchronizing.
            valid_for = grads, None if device.type == "cpu" else torch.accelerator.current_stream()
            if self._uploaded is None or self._uploaded[0] != valid_for:
                self._grads[:] = grads
                self._uploaded = valid_for, _upload(torch.from_numpy(self._table), device)
            programs.update[(self._programs,)](
                self._uploaded[1], *arguments, SCALES_GRAD=scalars.grad_sign != 1, **self._constants
            )


def update(
    variant: Variant, scalars: Scalars, step_seed: int, jobs: Sequence[Job]
) -> Launch | None:
    launch = _Update(variant, jobs)
    launch(scalars, step_seed, [job.grad.data_ptr() for job in jobs])
    for job in jobs:
        if job.copy is not None:  # only offloaded weights have one, so it is not worth fusing
            job.copy.view(job.weight.shape).copy_(job.weight)
    return None if variant.copy_dtype else launch
