"""MXFP4, NVFP4 and MXFP8 in C++: one library for each kind of element and size of block."""

import ctypes
import functools
from array import array
from ctypes import c_int64, c_void_p

import torch

from dsquant.formats.minifloats import QUEST_FACTOR, SCALE_FLOOR, BlockCodec, Scaling
from dsquant.formats.packing import WEIGHT_DTYPES
from dsquant.kernels.cpu import build
from dsquant.kernels.minifloats import Operands

_POINTER_TYPES = {
    "global_scale": "const float",
    "values": "const void",
    "rotation": "const float",
    "importance": "const float",
    "codes": "uint8_t",
    "scales": "uint8_t",
    "decoded": "void",
    "unclipped": "uint8_t",
}
# `_call` fills this in order.
_PRELUDE = f"""
#include <cstdint>
constexpr float kScaleFloor = {SCALE_FLOOR}, kQuestFactor = {QUEST_FACTOR};
enum Scaling {{ {", ".join(f"k{kind.name} = {kind.value}" for kind in Scaling)} }};
struct Call {{
  {" ".join(f"{_POINTER_TYPES[name]}* {name};" for name in Operands._fields)}
  int64_t rows, cols, dtype, global_scale_stride, rotation_size, threads;
  int64_t scaling, headroom, ties_to_even, below, above, least_byte, greatest_byte, nan_byte;
}};
"""


@functools.cache
def _library(bits: int, block: int) -> ctypes.CDLL:
    library = build.load(
        f"{_PRELUDE}#define Element {'E2M1' if bits == 4 else 'E4M3'}\n"
        f'constexpr int kBlock = {block};\n#include "minifloats.cpp"\n'
    )
    library.quantize.argtypes = library.dequantize.argtypes = [c_void_p]
    library.multiply.argtypes = [c_void_p, c_void_p, c_int64]
    return library


def _call(kernel: str, codec: BlockCodec, on: Operands, *more: int) -> None:
    call = array("q", [0 if tensor is None else tensor.data_ptr() for tensor in on])
    call.extend([*on.shape(codec), WEIGHT_DTYPES.index(on.dtype), len(on.global_scale) > 1])
    call.extend([0 if on.rotation is None else len(on.rotation), torch.get_num_threads()])
    call.extend([codec.scaling, codec.headroom, codec.ties_to_even, codec.below, codec.above])
    call.extend(codec.scale_bytes)
    getattr(_library(codec.element.bits, codec.block), kernel)(call.buffer_info()[0], *more)


def quantize(codec: BlockCodec, on: Operands) -> None:
    _call("quantize", codec, on)


def dequantize(codec: BlockCodec, on: Operands) -> None:
    _call("dequantize", codec, on)


def multiply(codec: BlockCodec, on: Operands, bias: torch.Tensor | None) -> torch.Tensor:
    assert on.values is not None
    inputs = on.values.float()
    product = inputs.new_empty(len(inputs), on.shape(codec)[0])
    _call("multiply", codec, on._replace(values=inputs), product.data_ptr(), len(product))
    return (product if bias is None else product + bias).to(on.dtype)
