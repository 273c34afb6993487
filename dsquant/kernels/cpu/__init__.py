"""The CPU backend: vectorized, threaded C++ behind a C ABI, one small library per variant."""

import ctypes
import functools
from array import array
from collections.abc import Sequence
from ctypes import c_int, c_int64, c_uint32, c_void_p

import numpy as np
import torch

from dsquant.formats import state
from dsquant.formats.state import Codec, Encoded
from dsquant.kernels import noise
from dsquant.kernels.cpu import build
from dsquant.kernels.jobs import GRAD_COLUMN, Job, Launch, Variant
from dsquant.kernels.rules import Scalars

NAME = "cpu"

# The constants have one definition, in Python.
_PRELUDE = f"""
#include <cstdint>
#include <tuple>
constexpr int kLargestBlock = {state.LARGEST_BLOCK};
constexpr float kSmallestSignedScale = {state.SMALLEST_SIGNED_SCALE.hex()};
constexpr float kSmallestUnsigned = {state.SMALLEST_UNSIGNED.hex()};
constexpr int kLowerOctaves = {state.LOWER_OCTAVES}, kUpperOctaves = {state.UPPER_OCTAVES};
constexpr int kSavedPerSpoiled = {state.SAVED_PER_SPOILED};
constexpr uint32_t kIndexMultiplier = {noise.INDEX_MULTIPLIER};
constexpr uint32_t kSeedMultiplier = {noise.SEED_MULTIPLIER};
constexpr uint32_t kStreamMultipliers[] = {{{", ".join(map(str, noise.STREAM_MULTIPLIERS))}}};
struct Scalars {{ float {", ".join(Scalars._fields)}; }};
#include "codecs.h"
#include "masters.h"
"""


def _codec_type(codec: Codec) -> str:
    if not codec.quantized:
        return "Plain"
    if codec.signed:
        return f"Signed<{codec.bits}, {codec.mantissa_bits}>"
    return f"Unsigned<{codec.bits}, {codec.octaves}, {int(codec.splits)}>"


@functools.cache
def codec_library(codec: Codec) -> ctypes.CDLL:
    library = build.load(f'{_PRELUDE}using Codec = {_codec_type(codec)};\n#include "codec.cpp"\n')
    for function in (library.quantize, library.dequantize):
        function.argtypes = [c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_int, c_int]
        function.restype = None
    return library


@functools.cache
def update_library(variant: Variant) -> ctypes.CDLL:
    weight = str(variant.weight_dtype).removeprefix("torch.")
    library = build.load(
        f"{_PRELUDE}"
        f"using Weight = Master<{weight}, {variant.master_bits}>;\n"
        f"using Grad = {str(variant.grad_dtype).removeprefix('torch.')};\n"
        f"using Copy = {str(variant.copy_dtype or 'void').removeprefix('torch.')};\n"
        f"using Codecs = std::tuple<{', '.join(map(_codec_type, variant.codecs))}>;\n"
        f"constexpr int kBlock = {variant.block_size};\n"
        f"constexpr bool kSettles = {int(variant.settles)};\n"
        f"#define RULE {variant.rule.name}\n"
        '#include "update.cpp"\n'
    )
    library.update.argtypes = [c_void_p, c_uint32, c_void_p, c_void_p, c_void_p, c_int64, c_int]
    library.update.restype = None
    return library


def _codec_arguments(values: torch.Tensor, encoded: Encoded) -> tuple[int, ...]:
    layout = encoded.layout
    pointers = (values.data_ptr(), encoded.codes.data_ptr(), encoded.scales.data_ptr())
    return (*pointers, layout.rows, layout.cols, layout.block_size, torch.get_num_threads())


def quantize(values: torch.Tensor, out: Encoded) -> None:
    codec_library(out.codec).quantize(*_codec_arguments(values, out))


def dequantize(encoded: Encoded, out: torch.Tensor) -> None:
    codec_library(encoded.codec).dequantize(*_codec_arguments(out, encoded))


def update(variant: Variant, scalars: Scalars, step_seed: int, jobs: Sequence[Job]) -> Launch:
    kernel = update_library(variant).update
    table = np.array([job.table_row() for job in jobs], dtype=np.int64)
    starts = np.cumsum([0, *(job.layout.blocks for job in jobs)], dtype=np.int64)
    copies = np.array([0 if job.copy is None else job.copy.data_ptr() for job in jobs], np.int64)

    def launch(scalars: Scalars, step_seed: int, grads: list[int]) -> None:
        table[:, GRAD_COLUMN] = grads
        coefficients, threads = array("f", scalars), torch.get_num_threads()
        addresses = table.ctypes.data, starts.ctypes.data, copies.ctypes.data
        kernel(coefficients.buffer_info()[0], step_seed, *addresses, len(table), threads)

    launch(scalars, step_seed, [job.grad.data_ptr() for job in jobs])
    return launch
