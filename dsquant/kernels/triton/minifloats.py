"""The Triton programs of MXFP4, NVFP4 and MXFP8. Each takes a tile of BLOCKS blocks at a time."""

from typing import Any

import torch
import triton
import triton.language as tl

from dsquant.formats.minifloats import BlockCodec
from dsquant.kernels.minifloats import Operands
from dsquant.kernels.triton import OPTIONS, _on, products, rotations
from dsquant.kernels.triton.floats import as_argument, load_floats, store_floats
from dsquant.kernels.triton.minifloat_codecs import (
    RUN_FACTOR,
    decode_runs,
    find_scale_bytes,
    load_decoded,
    round_blocks,
    sum_halves,
)
from dsquant.kernels.triton.rotations import load_rotated

_TILE_ELEMENTS = 2048
_SIZES = ["blocks", "blocks_per_row"]


@triton.jit
def find_blocks(
    global_scale_ptr: tl.tensor,
    blocks: tl.tensor,
    blocks_per_row: tl.tensor,
    BY_ROW: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each block's number, whether it exists, and its global scale."""
    first, slot = tl.program_id(0).to(tl.int64) * BLOCKS, tl.arange(0, BLOCKS)[:, None]
    present = slot < tl.minimum(blocks - first, BLOCKS).to(tl.int32)
    if BY_ROW:  # only the program's first block needs a division in 64 bits
        row = first // blocks_per_row
        later = (slot + (first - row * blocks_per_row)).to(tl.uint32) // blocks_per_row.to(
            tl.uint32
        )
        global_scale = tl.load(global_scale_ptr + row + later, present, other=1)
    else:
        global_scale = tl.load(global_scale_ptr)
    return first + slot, present, global_scale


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
    blocks_per_row: tl.int64,
    BY_ROW: tl.constexpr,
    KIND: tl.constexpr,
    RULE: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROTATION: tl.constexpr,
    EVEN: tl.constexpr,
    BELOW: tl.constexpr,
    ABOVE: tl.constexpr,
) -> None:
    number, present, global_scale = find_blocks(
        global_scale_ptr, blocks, blocks_per_row, BY_ROW, BLOCKS
    )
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


@triton.jit(do_not_specialize=_SIZES)
def dequantize_tile(
    global_scale_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    decoded_ptr: tl.tensor,
    blocks: tl.int64,
    blocks_per_row: tl.int64,
    BY_ROW: tl.constexpr,
    KIND: tl.constexpr,
    RULE: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    number, present, global_scale = find_blocks(
        global_scale_ptr, blocks, blocks_per_row, BY_ROW, BLOCKS
    )
    decoded = load_decoded(codes_ptr, scales_ptr, number, present, global_scale, KIND, RULE, BLOCK)
    store_floats(decoded_ptr + number * BLOCK + tl.arange(0, BLOCK)[None, :], decoded, present)


def arguments(program: Any, codec: BlockCodec, on: Operands) -> dict[str, Any]:
    """Those that `program` takes, by name."""
    rows, cols = on.shape(codec)
    blocks = rows * cols // codec.block
    named = {f"{name}_ptr": as_argument(part) for name, part in on._asdict().items()}
    tile = _TILE_ELEMENTS if on.rotation is None else rotations.tile_elements(len(on.rotation))
    named.update(
        blocks=blocks,
        blocks_per_row=blocks // rows,
        BY_ROW=len(on.global_scale) > 1,
        KIND=tuple(codec.element),
        RULE=_rule(codec),
        BLOCKS=max(1, tile // codec.block),
        BLOCK=codec.block,
        ROTATION=0 if on.rotation is None else len(on.rotation),
        EVEN=int(codec.ties_to_even),
        BELOW=codec.below,
        ABOVE=codec.above,
    )
    return {name: named[name] for name in program.arg_names}


def _rule(codec: BlockCodec) -> tuple[int, ...]:
    return int(codec.scaling), codec.headroom, *codec.scale_bytes


def _launch(program: Any, codec: BlockCodec, on: Operands) -> None:
    named = arguments(program, codec, on)
    with _on(on.global_scale.device):
        program[(-(-named["blocks"] // named["BLOCKS"]),)](**named, **OPTIONS)


def quantize(codec: BlockCodec, on: Operands) -> None:
    _launch(quantize_tile, codec, on)


def dequantize(codec: BlockCodec, on: Operands) -> None:
    _launch(dequantize_tile, codec, on)


def multiply(codec: BlockCodec, on: Operands, bias: torch.Tensor | None) -> torch.Tensor:
    assert on.values is not None
    assert on.codes is not None
    assert on.scales is not None
    format = {"DECODE": decode_runs, "FORMAT": (*_rule(codec), codec.block), "FACTOR": RUN_FACTOR}
    return products.multiply(on.values, bias, on.codes, on.scales, None, on.global_scale, **format)
