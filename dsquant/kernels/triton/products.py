"""A few tokens times a packed weight: out[token, row] = sum(x[token] * w[row]) + bias[row].

A program takes ROWS rows. Each of its threads, or lanes, decodes a run of RUN weights in each row,
once, and multiplies it by every token in float32. Tensors are [tokens, rows, lanes], with the
first two axes in a thread's registers. A format supplies the function

    DECODE(codes_ptr, scales_ptr, offsets_ptr, first, run, FORMAT)

which gives the RUN floats of the runs numbered `first + run`, where `first` starts a row.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from dsquant.kernels.triton import _on
from dsquant.kernels.triton.floats import as_argument, load_floats, store_floats, unstack
from dsquant.kernels.triton.primitives import to_float

RUN = tl.constexpr(16)
ROWS = tl.constexpr(8)  # which share each input that is loaded
_NARROW = 1024  # columns, which would leave half the threads of four warps idle


@triton.jit
def load_each(data_ptr: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Triton deals out a flat load by lanes. Given three axes, it could deal out the rows."""
    return tl.load(data_ptr + index.reshape(index.numel)).reshape(index.shape)


@triton.jit
def load_words(
    data_ptr: tl.tensor, run: tl.tensor, mask: tl.tensor, WORDS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Each run's WORDS words of 32 bits, up to four in a load, which is flat as above."""
    WIDTH: tl.constexpr = min(WORDS, 4)
    words_ptr = data_ptr.to(tl.pointer_type(tl.int32)) + run.reshape(run.numel, 1) * WORDS
    words = ()
    for first in tl.static_range(0, WORDS, WIDTH):
        at = words_ptr + first + tl.arange(0, WIDTH)[None, :]
        if mask is None:
            loaded = tl.load(at)
        else:
            loaded = tl.load(at, mask.broadcast_to(run.shape).reshape(run.numel, 1), other=0)
        words += unstack(loaded.reshape(run.shape[0], run.shape[1], run.shape[2], WIDTH))
    return words


@triton.jit
def half_to_float(words: tl.tensor, HIGH: tl.constexpr) -> tl.tensor:
    """One of the two float16 values in each word."""
    return (words >> (16 * HIGH)).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def input_at(words: tl.tuple, AT: tl.constexpr, like_ptr: tl.tensor) -> tl.tensor:
    if like_ptr.dtype.element_ty == tl.float32:
        value = to_float(words[AT])
    elif like_ptr.dtype.element_ty == tl.float16:
        value = half_to_float(words[AT // 2], AT % 2)
    else:
        value = to_float((words[AT // 2] << (16 - AT % 2 * 16)) & -0x10000)
    return value


@triton.jit(
    do_not_specialize=["tokens", "rows", "runs", "divisor_stride"],
    do_not_specialize_on_alignment=["bias_ptr", "scales_ptr", "offsets_ptr", "divisors_ptr"],
)
def multiply_runs(
    out_ptr: tl.tensor,
    inputs_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    divisors_ptr: tl.tensor,
    tokens: tl.int32,
    rows: tl.int64,
    runs: tl.int32,
    divisor_stride: tl.int32,
    DECODE: tl.constexpr,
    FORMAT: tl.constexpr,
    FACTOR: tl.constexpr,
    TOKENS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A row has `runs` runs. Spare rows and tokens repeat the last, and are not stored."""
    INPUT_WORDS: tl.constexpr = RUN * inputs_ptr.dtype.element_ty.primitive_bitwidth // 32
    first_row = tl.program_id(0).to(tl.int64) * ROWS
    token, row = tl.arange(0, TOKENS)[:, None], tl.arange(0, ROWS)[None, :]
    last_row = tl.minimum(rows - first_row, ROWS).to(tl.int32) - 1
    row_start = tl.minimum(row, last_row)[:, :, None] * runs
    token_start = tl.minimum(token, tokens - 1)[:, :, None] * runs
    totals = tl.zeros((TOKENS, ROWS, LANES), tl.float32)
    done = runs * 0
    while done < runs:
        wanted = done + tl.arange(0, LANES)[None, None, :]
        run = tl.minimum(wanted, runs - 1)
        weights = DECODE(
            codes_ptr, scales_ptr, offsets_ptr, first_row * runs, row_start + run, FORMAT
        )
        words = load_words(inputs_ptr, token_start + run, wanted < runs, INPUT_WORDS)
        for at in tl.static_range(RUN):
            totals += weights[at] * input_at(words, at, inputs_ptr)
        done += LANES
    sums, output, exists = tl.sum(totals, 2), first_row + row, row <= last_row
    if divisors_ptr is not None:
        sums *= FACTOR / tl.load(divisors_ptr + output * divisor_stride, exists, other=1)
    if bias_ptr is not None:
        sums += load_floats(bias_ptr + output, exists)
    store_floats(out_ptr + token * rows + output, sums, exists & (token < tokens))


def _aligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def multiply(
    inputs: Tensor,
    bias: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    offsets: Tensor | None,
    divisors: Tensor | None,
    **format: Any,
) -> Tensor:
    """With `divisors`, one or one for each row, a sum is multiplied by FACTOR / divisor.

    It compiles for 1, 2, 4 and 8 tokens, and for narrow and wide rows.
    """
    (tokens, width), rows = inputs.shape, codes.shape[0]
    out, warps = inputs.new_empty(tokens, rows), 1 if width <= _NARROW else 4
    bias = None if bias is None else bias.contiguous()
    tensors = out, _aligned(inputs.contiguous()), bias, _aligned(codes), scales, offsets, divisors
    sizes = tokens, rows, width // RUN.value, int(divisors is not None and divisors.numel() > 1)
    with _on(inputs.device):
        multiply_runs[(-(-rows // ROWS.value),)](
            *map(as_argument, tensors),
            *sizes,
            TOKENS=1 << (tokens - 1).bit_length(),
            LANES=32 * warps,
            num_warps=warps,
            enable_fp_fusion=True,
            **format,
        )
    return out
