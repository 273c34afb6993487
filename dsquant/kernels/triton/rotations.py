"""Rotating a tile. Each output is the reference's sum, of the same terms in the same order.

A checkpoint may bring any matrix, which costs a multiplication and an addition for each term. Most
bring a multiple of Sylvester's Hadamard matrix, whose entry (i, j) is negative where i & j has an
odd number of bits. Its terms need no multiplication, and the sum of the first 2^k of them depends
on the low k bits of j alone, so outputs share it. At size 128 that leaves 85 operations of 255.
"""

import triton
import triton.language as tl

from dsquant.kernels.triton.floats import unstack, widen
from dsquant.kernels.triton.primitives import SIGN, to_bits, to_float, to_word

THREADS, _PER_THREAD = tl.constexpr(128), tl.constexpr(32)


def tile_elements(size: int) -> int:
    return int(THREADS.value * min(size, _PER_THREAD.value))


@triton.jit
def sign_bit(row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Of an entry of Sylvester's matrix, up to size 128, where a float has it."""
    common = row & column
    common ^= common >> 4
    common ^= common >> 2
    return (common ^ (common >> 1)) << 31


@triton.jit
def is_hadamard(rotation_ptr: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Each program checks the matrix, since the host would have to wait for the device to."""
    ROWS: tl.constexpr = min(SIZE, 512 // SIZE)
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, SIZE)[None, :]
    corner = to_bits(tl.load(rotation_ptr)) ^ sign_bit(row, column)
    differences = tl.zeros((ROWS, SIZE), tl.int32)
    for first in tl.static_range(0, SIZE, ROWS):
        entries = to_bits(tl.load(rotation_ptr + row * SIZE + column + first * SIZE))
        differences |= entries ^ corner ^ sign_bit(first, column)
    return tl.max(to_word(differences)) == 0


@triton.jit
def by_hadamard(
    values_ptr: tl.tensor,
    corner: tl.tensor,
    count: tl.tensor,
    TILE: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """A thread has the outputs with one value of j's low bits, and the compiler merges the sums
    that they share.
    """
    HIGH: tl.constexpr = min(SIZE, _PER_THREAD)
    LOW: tl.constexpr = SIZE // HIGH
    WIDTH: tl.constexpr = 128 // values_ptr.dtype.element_ty.primitive_bitwidth
    thread, high = tl.arange(0, TILE // HIGH)[:, None], tl.arange(0, HIGH)[None, :]
    start = tl.minimum(thread // LOW * SIZE, count - SIZE)
    total = to_float(tl.full((TILE // HIGH, HIGH), SIGN, tl.int32))  # adding to it is exact
    for first in tl.static_range(0, SIZE, WIDTH):
        at = tl.multiple_of(start, (SIZE, SIZE))[:, :, None] + first + tl.arange(0, WIDTH)
        values = unstack(widen(tl.load(values_ptr + at)))
        for offset in tl.static_range(WIDTH):
            term = values[offset] * to_float(to_bits(corner) ^ sign_bit(offset, thread % LOW))
            negative = sign_bit((first + offset) // LOW, high) < 0
            total = tl.where(negative, total - term, total + term)
    return total.reshape(TILE // SIZE, LOW, HIGH).permute(0, 2, 1).reshape(TILE // SIZE, SIZE)


@triton.jit
def by_any_matrix(
    values_ptr: tl.tensor,
    rotation_ptr: tl.tensor,
    count: tl.tensor,
    TILE: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Term by term, since tl.dot sums in an order of its own.

    A thread has neighbouring outputs, as [fours, thread, 4]. Triton keeps that layout for what
    follows either rotation, so that a block is rounded by one thread.
    """
    WIDTH: tl.constexpr = 128 // values_ptr.dtype.element_ty.primitive_bitwidth
    EACH: tl.constexpr = TILE // THREADS
    start = tl.minimum(tl.arange(0, THREADS) // (SIZE // EACH) * SIZE, count - SIZE)[:, None]
    terms_ptr = values_ptr + tl.multiple_of(start, (SIZE, SIZE)) + tl.arange(0, WIDTH)[None, :]
    four = tl.arange(0, TILE // 4)[:, None]
    row_ptr = rotation_ptr + four % (SIZE // EACH) * EACH + four // THREADS * 4 + tl.arange(0, 4)
    total = to_float(tl.full((EACH // 4, THREADS, 4), SIGN, tl.int32))
    for first in range(0, SIZE, WIDTH):
        terms = unstack(widen(tl.load(terms_ptr + first)).reshape(1, THREADS, 1, WIDTH))
        for offset in tl.static_range(WIDTH):
            row = tl.load(row_ptr + first * SIZE + offset * SIZE)
            total += terms[offset] * row.reshape(total.shape)
    return total.permute(1, 0, 2).reshape(TILE // SIZE, SIZE)


@triton.jit
def load_rotated(
    values_ptr: tl.tensor,
    rotation_ptr: tl.tensor,
    elements: tl.tensor,
    TILE: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """As [TILE // SIZE, SIZE]. Groups past the end repeat the last."""
    first = tl.program_id(0).to(tl.int64) * TILE
    count = tl.minimum(elements - first, TILE).to(tl.int32)
    if is_hadamard(rotation_ptr, SIZE):
        rotated = by_hadamard(values_ptr + first, tl.load(rotation_ptr), count, TILE, SIZE)
    else:
        rotated = by_any_matrix(values_ptr + first, rotation_ptr, count, TILE, SIZE)
    return rotated
