"""Launching the programs of group-wise INT8 and INT4."""

from typing import Any

import torch
import triton

from dsquant.kernels.integers import IntegerPacking
from dsquant.kernels.packing import Parts, Ranges
from dsquant.kernels.triton import OPTIONS, _on
from dsquant.kernels.triton import integer_programs as programs

_TILE_ELEMENTS = 2048
_ROWS, _WORDS = 4, 512  # four rows of 16 bytes for each of 128 threads
_OUTPUTS = 32


def _launch(program: Any, count: int, /, *args: Any, **constants: Any) -> None:
    """bfloat16 goes in as int16, and is converted by hand."""
    passed = (
        arg.view(torch.int16) if getattr(arg, "dtype", None) == torch.bfloat16 else arg
        for arg in args
    )
    with _on(args[0].device):
        program[(count,)](*passed, **constants)


def _format(packing: IntegerPacking) -> tuple[int, ...]:
    return packing.bits, packing.zero_code, *packing.folded[1:]


def _elementwise(program: Any, packing: IntegerPacking, values: torch.Tensor, parts: Parts) -> None:
    tensors = values, parts["codes"], parts["scales"], parts.get("mins")
    constants = {"FORMAT": _format(packing), "TILE": _TILE_ELEMENTS, **OPTIONS}
    tiles = triton.cdiv(values.numel(), _TILE_ELEMENTS)
    _launch(program, tiles, *tensors, values.numel(), **constants)


def quantize(
    packing: IntegerPacking, values: torch.Tensor, ranges: Ranges | None, out: Parts
) -> None:
    width = min(triton.next_power_of_2(packing.group_size), 64)
    groups, per_program = out["scales"].numel(), _TILE_ELEMENTS // width
    _launch(
        programs.measure,
        triton.cdiv(groups, per_program),
        *(values, *(ranges or (None, None)), out["scales"], out.get("mins"), groups),
        FORMAT=_format(packing),
        LARGEST=torch.finfo(packing.dtype).max,
        GROUPS=per_program,
        WIDTH=width,
        **OPTIONS,
    )
    _elementwise(programs.encode, packing, values, out)


def dequantize(packing: IntegerPacking, parts: Parts, out: torch.Tensor) -> None:
    _elementwise(programs.dequantize, packing, out, parts)


def can_multiply(packing: IntegerPacking) -> bool:
    return True


def multiply(
    packing: IntegerPacking, inputs: torch.Tensor, parts: Parts, bias: torch.Tensor | None
) -> torch.Tensor:
    (tokens, width), outputs = inputs.shape, packing.shape[1 - packing.group_dim]
    codes, per_word = parts["codes"], 32 // packing.bits
    out = inputs.new_empty(tokens, outputs)
    if packing.group_dim == 1 and packing.group_size % per_word == 0:
        program, per_program, words = programs.multiply_words, _ROWS, width // per_word
        by_code = inputs.unflatten(1, (words, per_word)).mT
        inputs = inputs.new_empty(by_code.shape, dtype=torch.float32).copy_(by_code)
        codes = (codes.clone() if codes.storage_offset() % 4 else codes).view(torch.int32)
        tile = {"WORDS": words, "ROWS": _ROWS, "WIDTH": min(_WORDS, triton.next_power_of_2(words))}
        tile["exponent"] = programs.TWO_TO_23.value
    else:
        program, per_program, inputs = programs.multiply_decoded, _OUTPUTS, inputs.contiguous()
        tile = {"INPUTS": width, "TRANSPOSED": packing.group_dim == 0, "OUTPUTS": _OUTPUTS}
        tile["WIDTH"] = _TILE_ELEMENTS // _OUTPUTS
    bias = None if bias is None else bias.contiguous()
    _launch(
        program,
        tokens * triton.cdiv(outputs, per_program),
        *(inputs, out, bias, codes, parts["scales"], parts.get("mins"), tokens, outputs),
        FORMAT=_format(packing),
        **tile,
    )
    return out
