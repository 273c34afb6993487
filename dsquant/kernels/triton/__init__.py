"""The GPU backend. With TRITON_INTERPRET=1 it also runs on CPU tensors, for tests."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl

from dsquant.errors import UnsupportedError
from dsquant.kernels.formats import Encoded, Layout
from dsquant.kernels.jobs import GRAD_COLUMN, Job, Launch, Variant
from dsquant.kernels.rules import Scalars
from dsquant.kernels.triton import codecs, programs, rules

NAME = "triton"

_TILE_ELEMENTS = 1024
# Fused multiply-adds could round differently in the wide and the narrow form of a program, which
# would make results depend on how a tensor is sharded.
OPTIONS = {"enable_fp_fusion": False}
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
    }


def _tiles(layout: Layout) -> int:
    if layout.blocks >= 2**31 - _TILE_ELEMENTS:
        raise UnsupportedError(f"a tensor of shape {layout.shape} has too many blocks for Triton")
    return -(-layout.blocks * layout.block_size // _TILE_ELEMENTS)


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
        program[(_tiles(layout),)](numbers, **constants)


def quantize(values: torch.Tensor, out: Encoded) -> None:
    _run_codec(programs.quantize, values, out)


def dequantize(encoded: Encoded, out: torch.Tensor) -> None:
    _run_codec(programs.dequantize, out, encoded)


class _Update:
    """The table holds each job's first tile, then a row per job that ends in an alignment flag."""

    def __init__(self, variant: Variant, jobs: Sequence[Job]) -> None:
        *first_tiles, self._tiles = itertools.accumulate(
            (_tiles(j.layout) for j in jobs), initial=0
        )
        rows = np.array([[*job.table_row(), 0] for job in jobs], dtype=np.int64)
        self._table = np.concatenate([np.array(first_tiles, dtype=np.int64), rows.ravel()])
        self._rows = self._table[len(jobs) :].reshape(rows.shape)
        # The weight, the correction and the codes.
        self._fixed_addresses = np.bitwise_or.reduce(
            rows[:, [5, 7, *range(8, rows.shape[1] - 1, 2)]], 1
        )
        self._device, self._constants = jobs[0].weight.device, update_constants(variant) | OPTIONS

    def __call__(self, scalars: Scalars, step_seed: int, grads: list[int]) -> None:
        rows = self._rows
        rows[:, GRAD_COLUMN] = grads
        rows[:, -1] = (self._fixed_addresses | rows[:, GRAD_COLUMN]) % 16 == 0
        # Triton picks a number's type from its value, and compiles once for each type.
        arguments = len(rows), Scalars(*map(float, scalars)), step_seed - (step_seed >> 31 << 32)
        with _on(self._device):
            table = _upload(torch.from_numpy(self._table), self._device)
            programs.update[(self._tiles,)](table, *arguments, **self._constants)


def update(variant: Variant, scalars: Scalars, step_seed: int, jobs: Sequence[Job]) -> Launch:
    launch = _Update(variant, jobs)
    launch(scalars, step_seed, [job.grad.data_ptr() for job in jobs])
    return launch
