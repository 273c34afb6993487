"""The GPU backend. With TRITON_INTERPRET=1 it also runs on CPU tensors, for tests."""

import contextlib
from array import array
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl

from dsquant.errors import UnsupportedError
from dsquant.kernels.formats import Encoded, Layout
from dsquant.kernels.jobs import Job, Variant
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
        "CODECS": tuple(map(codecs.constant, variant.codecs)),
        **tile_constants(variant.block_size),
    }


def _tiles(layout: Layout) -> int:
    if layout.blocks >= 2**31 - _TILE_ELEMENTS:
        raise UnsupportedError(f"a tensor of shape {layout.shape} has too many blocks for Triton")
    return -(-layout.blocks * layout.block_size // _TILE_ELEMENTS)


def _launch(
    program: Any,
    tiles: int,
    table: "array[int]",
    device: torch.device,
    *args: Any,
    **constants: Any,
) -> None:
    numbers = torch.frombuffer(table, dtype=torch.int64)
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        if device.type == "cuda":  # pinned, so that the copy does not wait for the device
            numbers = numbers.pin_memory().to(device, non_blocking=True)
        program[(tiles,)](numbers, *args, **constants, **OPTIONS)


def _run_codec(program: Any, values: torch.Tensor, encoded: Encoded) -> None:
    codec, layout, codes, scales = encoded
    table = [layout.rows, layout.cols, values.data_ptr(), codes.data_ptr(), scales.data_ptr()]
    constants = {"CODEC": codecs.constant(codec), **tile_constants(layout.block_size)}
    _launch(program, _tiles(layout), array("q", table), values.device, **constants)


def quantize(values: torch.Tensor, out: Encoded) -> None:
    _run_codec(programs.quantize, values, out)


def dequantize(encoded: Encoded, out: torch.Tensor) -> None:
    _run_codec(programs.dequantize, out, encoded)


def update(variant: Variant, scalars: Scalars, step_seed: int, jobs: Sequence[Job]) -> None:
    first_tiles, rows, tiles = array("q"), array("q"), 0
    for job in jobs:
        first_tiles.append(tiles)
        tiles += _tiles(job.layout)
        row = job.table_row()
        rows.extend(row)
        rows.append(not any(address % 16 for address in (row[5], row[6], *row[7::2])))
    # Triton picks a number's type from its value, and compiles once for each type.
    signed_seed = step_seed - (step_seed >> 31 << 32)
    arguments = (len(jobs), Scalars(*map(float, scalars)), signed_seed)
    device = jobs[0].weight.device
    _launch(
        programs.update, tiles, first_tiles + rows, device, *arguments, **update_constants(variant)
    )
