"""Blocks of small floats in Triton. kernels/reference/minifloats.py explains the arithmetic.

Small floats are converted on their bits, which every GPU can do. Quotients and roots are
correctly rounded, so that a GPU should give a CPU's codes.
"""

import triton
import triton.language as tl

from dsquant.formats import minifloats
from dsquant.formats.minifloats import Scaling
from dsquant.kernels.triton.primitives import MAGNITUDE, NAN, SIGN, to_bits, to_float
from dsquant.kernels.triton.products import RUN, half_to_float, load_each, load_words

INFINITY = tl.constexpr(0x7F800000)
SCALE_FLOOR = tl.constexpr(minifloats.SCALE_FLOOR)
QUEST_FACTOR = tl.constexpr(minifloats.QUEST_FACTOR)
MX, QUEST, NV = (tl.constexpr(int(kind)) for kind in (Scaling.MX, Scaling.QUEST, Scaling.NV))
E4M3 = tl.constexpr(tuple(minifloats.E4M3))
RUN_FACTOR = 2.0**14  # the exponent biases of float16 and E2M1 differ by 14


@triton.jit
def encode(
    values: tl.tensor, KIND: tl.constexpr, EVEN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The nearest codes and their values. KIND is (bits, mantissa bits, least exponent, largest).

    Adding a power of two whose last bit is the gap between codes makes the hardware round.
    """
    DROPPED: tl.constexpr = 23 - KIND[1]
    LEAST: tl.constexpr = (127 + KIND[2]) << 23
    largest = to_bits(tl.full([1, 1], KIND[3], tl.float32))
    magnitude = tl.minimum(to_bits(values) & MAGNITUDE, largest)
    if not EVEN:  # a tie moves toward zero, and nothing else reaches or crosses one
        magnitude = tl.maximum(magnitude - 1, 0) | 1
    octave = tl.maximum(magnitude & INFINITY, LEAST)
    shifter = to_float(octave + (DROPPED << 23))
    shifted, sign = to_float(magnitude) + shifter, to_bits(values) & SIGN
    code = to_bits(shifted) - to_bits(shifter) + ((octave - LEAST) >> DROPPED)
    code |= (sign >> 31) & (1 << (KIND[0] - 1))
    return code, to_float(to_bits(shifted - shifter) | sign)


@triton.jit
def decode(codes: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    magnitude = codes & ((1 << (KIND[0] - 1)) - 1)
    normal = to_float((magnitude << (23 - KIND[1])) + ((126 + KIND[2]) << 23))
    bits = to_bits(tl.minimum(normal, normal + normal - 2.0 ** KIND[2]))
    if KIND[0] == 8:
        bits = tl.where(magnitude == 0x7F, NAN, bits)
    return to_float(bits | ((codes ^ magnitude) << (32 - KIND[0])))


@triton.jit
def sum_halves(terms: tl.tensor) -> tl.tensor:
    """The second half onto the first, until one is left.

    Both halves keep each sum. Were the tensor to shrink, Triton would repeat the work that follows
    in every thread that had lost its share.
    """
    for step in tl.static_range(10):
        if terms.shape[1] >> step > 1:
            halves = terms.reshape(terms.shape[0], 1 << step, 2, terms.shape[1] >> step + 1)
            terms = (
                tl.sum(halves, 2, keep_dims=True).broadcast_to(halves.shape).reshape(terms.shape)
            )
    return to_float(tl.max(to_bits(terms), 1, keep_dims=True))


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
        found = encode(tl.div_rn(global_scale * size, largest), E4M3, 1)[0]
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
    codes, nearest = encode(scaled, KIND, EVEN)
    return scaled, codes, nearest * tl.div_rn(scale, global_scale)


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


@triton.jit
def decode_runs(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    mins_ptr: None,
    first: tl.tensor,
    run: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tuple:
    """For `products`: value * S / RUN_FACTOR. FORMAT is RULE and then the block's size.

    A code's bits, moved into a float16, read as its value over RUN_FACTOR, subnormal or not.
    Elements 0 to 3 of a word go with 4 to 7, a pair at a time.
    """
    PER_BLOCK: tl.constexpr = FORMAT[5] // RUN
    words = load_words(codes_ptr + first * (RUN // 2), run, None, RUN // 8)
    block = (run.to(tl.uint32) // PER_BLOCK).to(tl.int32)
    scale = scale_of(load_each(scales_ptr + first // PER_BLOCK, block).to(tl.int32), FORMAT)
    weights: tl.tuple = ()
    for at in tl.static_range(RUN):
        on_top = words[at // 8] << (12 - at % 4 * 4)
        pair = (on_top & -0x7FFF8000) | ((on_top >> 3) & 0x0E000E00)
        weights += (half_to_float(pair, at % 8 // 4) * scale,)
    return weights
