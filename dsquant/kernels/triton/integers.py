"""Launching the programs of group-wise INT8 and INT4."""

import math
from typing import Any

import torch
import triton

from dsquant.formats.integers import IntegerPacking
from dsquant.formats.packing import Parts, Ranges
from dsquant.kernels.triton import OPTIONS, _on, products
from dsquant.kernels.triton import integer_programs as programs
from dsquant.kernels.triton.floats import as_argument

_TILE_ELEMENTS = 2048
_LONGEST_RUN = 8  # 16 bytes of 16-bit floats


def _launch(program: Any, count: int, /, *args: Any, **constants: Any) -> None:
    with _on(args[0].device):
        program[(count,)](*map(as_argument, args), **constants, **OPTIONS)


def _format(packing: IntegerPacking) -> tuple[int, ...]:
    return packing.bits, packing.zero_code, *packing.folded[1:], packing.ZERO_POINT


def _stored(packing: IntegerPacking, parts: Parts) -> tuple[Any, Any, Any]:
    return parts["codes"], parts["scales"], parts.get(packing.offsets)


def elementwise(
    program: Any, format: tuple[int, ...], values: torch.Tensor, *stored: Any, **constants: Any
) -> None:
    run = math.gcd(format[2], _LONGEST_RUN)
    runs, per_tile = values.numel() // run, _TILE_ELEMENTS // run
    constants.update(FORMAT=format, RUNS=per_tile, RUN=run)
    _launch(program, -(-runs // per_tile), values, *stored, runs, **constants)


def quantize(
    packing: IntegerPacking, values: torch.Tensor, ranges: Ranges | None, out: Parts
) -> None:
    width = min(triton.next_power_of_2(packing.group_size), 64)
    groups, per_program = out["scales"].numel(), _TILE_ELEMENTS // width
    stored = _stored(packing, out)
    _launch(
        programs.measure,
        triton.cdiv(groups, per_program),
        *(values, *(ranges or (None, None)), *stored[1:], groups),
        FORMAT=_format(packing),
        LIMIT=packing.smallest_scale if packing.ZERO_POINT else torch.finfo(packing.dtype).max,
        GROUPS=per_program,
        WIDTH=width,
    )
    elementwise(programs.encode, _format(packing), values, *stored, NEAREST=packing.nearest_codes)


def dequantize(packing: IntegerPacking, parts: Parts, out: torch.Tensor) -> None:
    elementwise(programs.dequantize, _format(packing), out, *_stored(packing, parts))


def can_multiply(packing: IntegerPacking, input_dim: int) -> bool:
    """Other layouts are decoded and then multiplied."""
    return input_dim == packing.group_dim == 1 and packing.group_size % products.RUN.value == 0


def multiply(
    packing: IntegerPacking, inputs: torch.Tensor, parts: Parts, bias: torch.Tensor | None
) -> torch.Tensor:
    format = {"DECODE": programs.decode_runs, "FORMAT": _format(packing), "FACTOR": 1.0}
    return products.multiply(inputs, bias, *_stored(packing, parts), None, **format)
