"""Group-wise INT8 and INT4 in C++: one library for each codec, and one for each product."""

import ctypes
import functools
import math
from ctypes import c_bool, c_int, c_int64, c_void_p
from typing import Any

import torch

from dsquant.formats.groups import DEFAULT_GROUP_SIZE, GroupedPacking
from dsquant.formats.integers import IntegerPacking
from dsquant.formats.packing import Parts, Ranges
from dsquant.kernels.cpu import build
from dsquant.kernels.reference import integers as reference

_MOST_LANES = 16
_SIZES: list[Any] = [c_int64, c_int64, c_int64, c_int]  # three dimensions and the threads


def _prelude(bits: int, dtype: torch.dtype, zero_point: bool) -> str:
    return (
        f'#include "weights.h"\nusing Weight = {str(dtype).removeprefix("torch.")};\n'
        f"constexpr int kBits = {bits};\nconstexpr bool kZeroPoint = {zero_point:d};\n"
    )


@functools.cache
def codec_library(bits: int, dtype: torch.dtype, zero_point: bool) -> ctypes.CDLL:
    library = build.load(f'{_prelude(bits, dtype, zero_point)}#include "integers.cpp"\n')
    library.quantize.argtypes = [*[c_void_p] * 6, c_bool, *_SIZES]
    library.dequantize.argtypes = library.look_up.argtypes = [*[c_void_p] * 4, *_SIZES]
    library.quantize.restype = library.dequantize.restype = library.look_up.restype = None
    return library


@functools.cache
def product_library(
    variant: tuple[int, torch.dtype, bool], group_words: int, half: bool
) -> ctypes.CDLL:
    library = build.load(
        f"{_prelude(*variant)}constexpr int kGroupWords = {group_words};\n"
        f'#define HALF_INPUTS {half:d}\n#include "integer_product.cpp"\n'
    )
    for function in (library.multiply_rows, library.multiply_columns):
        function.argtypes = [c_void_p, c_void_p, c_int64, *[c_void_p] * 3, *_SIZES]
        function.restype = None
    return library


def _variant(packing: IntegerPacking) -> tuple[int, torch.dtype, bool]:
    return packing.bits, packing.dtype, packing.ZERO_POINT


def _addresses(packing: IntegerPacking, parts: Parts) -> list[int | None]:
    names = "codes", "scales", packing.offsets
    return [parts[name].data_ptr() if name in parts else None for name in names]


def splits_bytes(packing: GroupedPacking) -> bool:
    _, size, inner = packing.folded
    return packing.bits == 4 and inner == 1 and size % 2 == 1


def quantize(
    packing: IntegerPacking, values: torch.Tensor, ranges: Ranges | None, out: Parts
) -> None:
    if splits_bytes(packing):
        return reference.quantize(packing, values, ranges, out)
    ends = [end.data_ptr() for end in ranges] if ranges else [None, None]
    sizes = *packing.folded, torch.get_num_threads()
    codec_library(*_variant(packing)).quantize(
        values.data_ptr(), *ends, *_addresses(packing, out), packing.nearest_codes, *sizes
    )


def dequantize(packing: IntegerPacking, parts: Parts, out: torch.Tensor) -> None:
    if splits_bytes(packing):
        return reference.dequantize(packing, parts, out)
    codec_library(*_variant(packing)).dequantize(
        out.data_ptr(), *_addresses(packing, parts), *packing.folded, torch.get_num_threads()
    )


def can_multiply(packing: IntegerPacking, input_dim: int) -> bool:
    whole_words = packing.group_size * packing.bits % 32 == 0
    return input_dim == packing.group_dim and (input_dim == 0 or whole_words)


def multiply(
    packing: IntegerPacking, inputs: torch.Tensor, parts: Parts, bias: torch.Tensor | None
) -> torch.Tensor:
    size = packing.group_size if packing.group_dim else DEFAULT_GROUP_SIZE  # columns take any
    words = math.gcd(size * packing.bits // 32, _MOST_LANES)
    library = product_library(_variant(packing), words, inputs.itemsize == 2)
    function = library.multiply_rows if packing.group_dim else library.multiply_columns
    wide = inputs.float().contiguous()
    out = wide.new_zeros(len(wide), packing.shape[1 - packing.group_dim])
    sizes = *packing.shape, packing.group_size, torch.get_num_threads()
    function(wide.data_ptr(), out.data_ptr(), len(wide), *_addresses(packing, parts), *sizes)
    return (out if bias is None else out.add_(bias)).to(inputs.dtype)
