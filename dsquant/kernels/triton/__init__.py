"""The GPU backend. With TRITON_INTERPRET=1 it also runs on CPU tensors, for tests."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl

from dsquant.errors import UnsupportedError
from dsquant.kernels.formats import Encoded, Layout
from dsquant.kernels.jobs import GRAD_COLUMN, Job, Launch, Variant
from dsquant.kernels.rules import Scalars
from dsquant.kernels.triton import codecs, programs, rules, tiles

NAME = "triton"

# 16 elements of one block to a thread, which repeats all of the block's own arithmetic.
_TILE_ELEMENTS = 2048
# Multiply-adds are fused only where the source says so. The compiler's own choice could differ
# between the wide and the narrow form of a program, and results would depend on the sharding.
OPTIONS = {"enable_fp_fusion": False}
# Room for three programs on a multiprocessor. Left alone, ptxas spills to make room for more.
_REGISTERS = {} if torch.version.hip else {"maxnreg": 168}
_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


def tile_constants(block_size: int) -> dict[str, Any]:
    return {"BLOCKS": _TILE_ELEMENTS // block_size, "BLOCK": block_size}


def update_constants(variant: Variant) -> dict[str, Any]:
    return {
        "RULE": getattr(rules, variant.rule.name),
        "WEIGHT": _TYPES[variant.weight_dtype],
        "GRAD": _TYPES[variant.grad_dtype],
        "CORRECTION": {16: None, 24: tl.int8, 32: tl.int16}[variant.master_bits],
        "CODECS": tuple(map(codecs.constant, variant.codecs)),
        **tile_constants(variant.block_size),
        **_REGISTERS,
    }


def _tiles(layout: Layout, line: int) -> int:
    """`line` is the number of lanes that a block takes."""
    if layout.blocks >= 2**31 - _TILE_ELEMENTS:
        raise UnsupportedError(f"a tensor of shape {layout.shape} has too many blocks for Triton")
    return -(-layout.blocks * line // _TILE_ELEMENTS)


def _update_tiles(layout: Layout) -> int:
    piece = min(layout.block_size, tiles.PIECE.value)
    return _tiles(layout, piece if layout.cols <= tiles.PIECE.value else layout.block_size)


def _upload(table: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Through a pinned copy, so that the host does not wait for the device."""
    return table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table


def _on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _run_codec(program: Any, values: torch.Tensor, encoded: Encoded) -> None:
    codec, layout, codes, scales = encoded
    table = [layout.rows, layout.cols, values.data_ptr(), codes.data_ptr(), scales.data_ptr()]
    constants = {"CODEC": codecs.constant(codec), **tile_constants(layout.block_size), **OPTIONS}
    with _on(values.device):
        numbers = _upload(torch.tensor(table, device="cpu"), values.device)
        program[(_tiles(layout, layout.block_size),)](numbers, **constants)


def quantize(values: torch.Tensor, out: Encoded) -> None:
    _run_codec(programs.quantize, values, out)


def dequantize(encoded: Encoded, out: torch.Tensor) -> None:
    _run_codec(programs.dequantize, out, encoded)


class _Update:
    """The table that `programs.update` reads. It is uploaded again only when a gradient moves."""

    def __init__(self, variant: Variant, jobs: Sequence[Job]) -> None:
        starts = np.cumsum([0, *(_update_tiles(job.layout) for job in jobs)], dtype=np.int64)
        self._tiles, hints = int(starts[-1]), programs.HINTS.value
        shift = (self._tiles // hints).bit_length()
        hinted = np.searchsorted(starts[:-1], np.arange(hints + 1) << shift, side="right") - 1
        rows = np.array([[*job.table_row(), 0] for job in jobs], dtype=np.int64)
        self._table = np.concatenate([[shift], hinted, starts[:-1], rows.ravel()], dtype=np.int64)
        self._rows = self._table[-rows.size :].reshape(rows.shape)
        weights_corrections_and_codes = rows[:, [5, 7, *range(8, rows.shape[1] - 1, 2)]]
        self._fixed_addresses = np.bitwise_or.reduce(weights_corrections_and_codes, 1)
        self._device, self._constants = jobs[0].weight.device, update_constants(variant) | OPTIONS
        self._uploaded: tuple[Any, torch.Tensor] | None = None

    def __call__(self, scalars: Scalars, step_seed: int, grads: list[int]) -> None:
        rows, device = self._rows, self._device
        # Triton picks a number's type from its value, and compiles once for each type.
        arguments = len(rows), Scalars(*map(float, scalars)), step_seed - (step_seed >> 31 << 32)
        with _on(device):
            # An upload is in order, and its memory safe from reuse, on its own stream alone.
            valid_for = grads, device.type == "cuda" and torch.cuda.current_stream().cuda_stream
            if self._uploaded is None or self._uploaded[0] != valid_for:
                rows[:, GRAD_COLUMN] = grads
                rows[:, -1] = (self._fixed_addresses | rows[:, GRAD_COLUMN]) % 16 == 0
                self._uploaded = valid_for, _upload(torch.from_numpy(self._table), device)
            programs.update[(self._tiles,)](self._uploaded[1], *arguments, **self._constants)


def update(variant: Variant, scalars: Scalars, step_seed: int, jobs: Sequence[Job]) -> Launch:
    launch = _Update(variant, jobs)
    launch(scalars, step_seed, [job.grad.data_ptr() for job in jobs])
    return launch
