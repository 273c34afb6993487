"""The Triton programs of MXFP4, NVFP4 and MXFP8. Each takes a tile of BLOCKS blocks at a time."""

import contextlib
from typing import Any

import torch
import triton
import triton.language as tl

from dsquant.kernels import triton as backend
from dsquant.kernels.minifloats import BlockCodec, Operands
from dsquant.kernels.triton.minifloat_codecs import (
    find_scale_bytes,
    load_decoded,
    load_floats,
    load_rotated,
    round_blocks,
    store_floats,
    sum_halves,
)


@triton.jit
def find_blocks(
    global_scale_ptr: tl.tensor,
    blocks: tl.tensor,
    blocks_per_scale: tl.tensor,
    BLOCKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each block's number, whether it exists, and its global scale."""
    number = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    present = number < blocks
    return number, present, tl.load(global_scale_ptr + number // blocks_per_scale, present, other=1)


_SIZES = ["blocks", "blocks_per_scale", "blocks_per_row"]


@triton.jit(do_not_specialize=_SIZES)
def quantize_tile(
    global_scale_ptr: tl.tensor,
    values_ptr: tl.tensor,
    rotation_ptr: tl.tensor,
    importance_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    decoded_ptr: tl.tensor,
    unclipped_ptr: tl.tensor,
    blocks: tl.int64,
    blocks_per_scale: tl.int64,
    blocks_per_row: tl.int64,
    KIND: tl.constexpr,
    RULE: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROTATION: tl.constexpr,
    EVEN: tl.constexpr,
    BELOW: tl.constexpr,
    ABOVE: tl.constexpr,
) -> None:
    number, present, global_scale = find_blocks(global_scale_ptr, blocks, blocks_per_scale, BLOCKS)
    lane = tl.arange(0, BLOCK)[None, :]
    element = number * BLOCK + lane
    if rotation_ptr is None:
        y = load_floats(values_ptr + element, present)
    else:
        elements = blocks.to(tl.int64) * BLOCK
        y = load_rotated(values_ptr, rotation_ptr, elements, BLOCKS * BLOCK, ROTATION)
        y = y.reshape(BLOCKS, BLOCK)

    best = find_scale_bytes(y, global_scale, KIND, RULE)
    if BELOW + ABOVE > 0:
        importance = 1.0
        if importance_ptr is not None:
            importance = tl.load(importance_ptr + number % blocks_per_row * BLOCK + lane)
        first = best
        difference = round_blocks(y, first, global_scale, KIND, RULE, EVEN)[2] - y
        least_error = sum_halves(difference * difference * importance)
        for offset in range(-BELOW, ABOVE + 1):
            candidate = tl.minimum(tl.maximum(first + offset, RULE[2]), RULE[3])
            difference = round_blocks(y, candidate, global_scale, KIND, RULE, EVEN)[2] - y
            error = sum_halves(difference * difference * importance)
            best = tl.where(error < least_error, candidate, best)
            least_error = tl.where(error < least_error, error, least_error)

    scaled, codes, decoded = round_blocks(y, best, global_scale, KIND, RULE, EVEN)
    if codes_ptr is not None:
        if KIND[0] == 4:
            even, odd = codes.reshape(BLOCKS, BLOCK // 2, 2).split()
            codes = even | (odd << 4)
        byte = number * codes.shape[1] + tl.arange(0, codes.shape[1])[None, :]
        tl.store(codes_ptr + byte, codes.to(tl.uint8), present)
        tl.store(scales_ptr + number, best.to(tl.uint8), present)
    if decoded_ptr is not None:
        store_floats(decoded_ptr + element, decoded, present)
    if unclipped_ptr is not None:
        tl.store(unclipped_ptr + element, (tl.abs(scaled) < KIND[3]).to(tl.uint8), present)


@triton.jit(do_not_specialize=_SIZES[:2])
def dequantize_tile(
    global_scale_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    decoded_ptr: tl.tensor,
    blocks: tl.int64,
    blocks_per_scale: tl.int64,
    KIND: tl.constexpr,
    RULE: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    number, present, global_scale = find_blocks(global_scale_ptr, blocks, blocks_per_scale, BLOCKS)
    decoded = load_decoded(codes_ptr, scales_ptr, number, present, global_scale, KIND, RULE, BLOCK)
    store_floats(decoded_ptr + number * BLOCK + tl.arange(0, BLOCK)[None, :], decoded, present)


@triton.jit(do_not_specialize=_SIZES)
def multiply_rows(
    global_scale_ptr: tl.tensor,
    values_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    product_ptr: tl.tensor,
    blocks: tl.int64,
    blocks_per_scale: tl.int64,
    blocks_per_row: tl.int64,
    KIND: tl.constexpr,
    RULE: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """ROWS rows of the weight times one token."""
    ALONG: tl.constexpr = BLOCKS // ROWS
    token, rows = tl.program_id(1).to(tl.int64), blocks // blocks_per_row
    first_row, slot = tl.program_id(0).to(tl.int64) * ROWS, tl.arange(0, BLOCKS)[:, None]
    row = first_row + slot // ALONG
    scale_index = row * blocks_per_row // blocks_per_scale
    global_scale = tl.load(global_scale_ptr + scale_index, row < rows, other=1)
    totals = tl.zeros([BLOCKS, BLOCK], tl.float32)
    done = token * 0
    while done < blocks_per_row:
        in_row = done + slot % ALONG
        number, present = row * blocks_per_row + in_row, (row < rows) & (in_row < blocks_per_row)
        weight = load_decoded(
            codes_ptr, scales_ptr, number, present, global_scale, KIND, RULE, BLOCK
        )
        element = (token * blocks_per_row + in_row) * BLOCK + tl.arange(0, BLOCK)[None, :]
        totals += weight * tl.load(values_ptr + element, present, other=0)
        done += ALONG
    written = first_row + tl.arange(0, ROWS)
    sums = tl.sum(totals.reshape(ROWS, ALONG * BLOCK), 1)
    tl.store(product_ptr + token * rows + written, sums, written < rows)


_PRODUCT_ROWS = 8
_AS_BITS = {torch.bfloat16: torch.int16, torch.bool: torch.uint8}


def arguments(
    program: Any, codec: BlockCodec, on: Operands, product: torch.Tensor | None = None
) -> dict[str, Any]:
    """Those that `program` takes, by name."""
    rows, cols = on.shape(codec)
    blocks = rows * cols // codec.block
    named: dict[str, Any] = {
        f"{name}_ptr": None if part is None else part.view(_AS_BITS.get(part.dtype, part.dtype))
        for name, part in on._asdict().items()
    }
    named.update(
        product_ptr=product,
        blocks=blocks,
        blocks_per_scale=blocks // len(on.global_scale),
        blocks_per_row=blocks // rows,
        KIND=tuple(codec.element),
        RULE=(int(codec.scaling), codec.headroom, *codec.scale_bytes),
        ROTATION=0 if on.rotation is None else len(on.rotation),
        EVEN=int(codec.ties_to_even),
        ROWS=_PRODUCT_ROWS,
        BELOW=codec.below,
        ABOVE=codec.above,
        **backend.tile_constants(codec.block),
    )
    return {name: named[name] for name in program.arg_names}


def _launch(
    program: Any, codec: BlockCodec, on: Operands, product: torch.Tensor | None = None
) -> None:
    named, device = arguments(program, codec, on, product), on.global_scale.device
    grid: tuple[int, ...] = (triton.cdiv(named["blocks"], named["BLOCKS"]),)
    if product is not None:
        grid = (triton.cdiv(product.shape[1], _PRODUCT_ROWS), len(product))
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        program[grid](**named, **backend.OPTIONS)


def quantize(codec: BlockCodec, on: Operands) -> None:
    _launch(quantize_tile, codec, on)


def dequantize(codec: BlockCodec, on: Operands) -> None:
    _launch(dequantize_tile, codec, on)


def multiply(codec: BlockCodec, on: Operands, product: torch.Tensor) -> None:
    _launch(multiply_rows, codec, on, product)
