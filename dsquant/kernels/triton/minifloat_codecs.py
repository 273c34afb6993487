"""Blocks of small floats in Triton. kernels/reference/minifloats.py explains the arithmetic.

Small floats are converted on their bits, which every GPU can do. Quotients and roots are
correctly rounded, so that a GPU should give a CPU's codes.
"""

import triton
import triton.language as tl

from dsquant.kernels import minifloats
from dsquant.kernels.minifloats import Scaling
from dsquant.kernels.triton.codecs import MAGNITUDE, NAN, to_bits, to_float

INFINITY = tl.constexpr(0x7F800000)
SCALE_FLOOR = tl.constexpr(minifloats.SCALE_FLOOR)
QUEST_FACTOR = tl.constexpr(minifloats.QUEST_FACTOR)
MX, QUEST, NV = (tl.constexpr(int(kind)) for kind in (Scaling.MX, Scaling.QUEST, Scaling.NV))
E4M3 = tl.constexpr(tuple(minifloats.E4M3))


@triton.jit
def encode(values: tl.tensor, KIND: tl.constexpr, EVEN: tl.constexpr) -> tl.tensor:
    """KIND is (bits, mantissa bits, least exponent, largest value)."""
    largest = to_bits(tl.full([1, 1], KIND[3], tl.float32))
    magnitude = tl.minimum(to_bits(values) & MAGNITUDE, largest)
    octave = (magnitude >> 23) - (127 + KIND[2])
    dropped = tl.minimum(tl.maximum(-octave, 0) + (23 - KIND[1]), 25)
    significand = magnitude & 0x7FFFFF | 0x800000
    half = (tl.full([1, 1], 1, tl.int32) << (dropped - 1)) - 1 + ((significand >> dropped) & EVEN)
    code = ((significand + half) >> dropped) + (tl.maximum(octave, 0) << KIND[1])
    return code | ((to_bits(values) >> 31) & (1 << (KIND[0] - 1)))


@triton.jit
def decode(codes: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    magnitude = codes & ((1 << (KIND[0] - 1)) - 1)
    normal = to_float((magnitude << (23 - KIND[1])) + ((126 + KIND[2]) << 23))
    bits = to_bits(tl.minimum(normal, normal + normal - 2.0 ** KIND[2]))
    if KIND[0] == 8:
        bits = tl.where(magnitude == 0x7F, NAN, bits)
    return to_float(bits | ((codes ^ magnitude) << (32 - KIND[0])))


@triton.jit
def load_floats(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """bfloat16 arrives as int16."""
    values = tl.load(pointers, mask, other=0)
    if values.dtype == tl.int16:
        values = to_float(values.to(tl.int32) << 16)
    return values.to(tl.float32)


@triton.jit
def store_floats(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.int16:
        bits = tl.minimum(to_bits(values) & MAGNITUDE, NAN)  # a NaN's payload could carry
        values = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16) | ((to_bits(values) >> 16) & 0x8000)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask)


@triton.jit
def load_rotated(
    values_ptr: tl.tensor,
    rotation_ptr: tl.tensor,
    elements: tl.tensor,
    TILE: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Term by term, since tl.dot sums in an order of its own."""
    start = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE // SIZE)[:, None] * SIZE
    row_ptr = rotation_ptr + tl.arange(0, SIZE)[None, :]
    total = load_floats(values_ptr + start, start < elements) * tl.load(row_ptr)
    for index in tl.static_range(1, SIZE):
        term = load_floats(values_ptr + start + index, start < elements)
        total += term * tl.load(row_ptr + index * SIZE)
    return total


@triton.jit
def sum_halves(terms: tl.tensor) -> tl.tensor:
    for _ in tl.static_range(10):
        if terms.shape[1] > 1:
            terms = tl.sum(terms.reshape(terms.shape[0], 2, terms.shape[1] // 2), 1)
    return terms


@triton.jit
def find_scale_bytes(
    blocks: tl.tensor, global_scale: tl.tensor, KIND: tl.constexpr, RULE: tl.constexpr
) -> tl.tensor:
    """RULE is (scaling, headroom, least byte, greatest byte, the byte of NaN)."""
    if RULE[0] == QUEST:
        mean = sum_halves(blocks) * (1.0 / blocks.shape[1])
        variance = sum_halves(blocks * blocks) * (1.0 / blocks.shape[1]) - mean * mean
        size = tl.sqrt_rn(tl.where(variance < 0, 0.0, variance)) * QUEST_FACTOR
    else:
        size = to_float(tl.max(to_bits(blocks) & MAGNITUDE, 1, keep_dims=True))
    if RULE[0] == NV:
        largest = tl.full(size.shape, KIND[3], tl.float32)
        found = encode(tl.div_rn(global_scale * size, largest), E4M3, 1)
    elif RULE[0] == MX:
        found = tl.where(size == 0, 127, tl.maximum((to_bits(size) >> 23) - RULE[1], RULE[2]))
    else:
        found = to_bits(size + SCALE_FLOOR) >> 23
    return tl.where((to_bits(size) & MAGNITUDE) < INFINITY, found, RULE[4])


@triton.jit
def scale_of(scale_bytes: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    if RULE[0] == NV:
        scale = decode(scale_bytes, E4M3)
    else:
        scale = to_float(tl.where(scale_bytes == 0xFF, NAN, tl.maximum(scale_bytes << 23, 1 << 22)))
    return scale


@triton.jit
def round_blocks(
    blocks: tl.tensor,
    scale_bytes: tl.tensor,
    global_scale: tl.tensor,
    KIND: tl.constexpr,
    RULE: tl.constexpr,
    EVEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The scaled values, their codes, and what those decode to."""
    scale = scale_of(scale_bytes, RULE)
    scaled = tl.where(scale > 0, blocks * tl.div_rn(global_scale, scale), 0.0)
    codes = encode(scaled, KIND, EVEN)
    return scaled, codes, decode(codes, KIND) * tl.div_rn(scale, global_scale)


@triton.jit
def load_decoded(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    number: tl.tensor,
    present: tl.tensor,
    global_scale: tl.tensor,
    KIND: tl.constexpr,
    RULE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    byte = number * (BLOCK * KIND[0] // 8) + tl.arange(0, BLOCK * KIND[0] // 8)[None, :]
    codes = tl.load(codes_ptr + byte, present, other=0).to(tl.int32)
    if KIND[0] == 4:
        codes = tl.join(codes & 15, codes >> 4).reshape(number.shape[0], BLOCK)
    scale = scale_of(tl.load(scales_ptr + number, present, other=0).to(tl.int32), RULE)
    return decode(codes, KIND) * tl.div_rn(scale, global_scale)
