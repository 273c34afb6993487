"""Loading and storing a weight's floats. bfloat16 is passed as int16."""

from typing import Any

import torch
import triton
import triton.language as tl

from dsquant.kernels.triton.primitives import INTERPRETED, NAN, to_bits, to_float

_AS_BITS = {torch.bfloat16: torch.int16, torch.bool: torch.uint8}


def as_argument(value: Any) -> Any:
    bits = _AS_BITS.get(value.dtype) if isinstance(value, torch.Tensor) else None
    return value if bits is None else value.view(bits)


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    if values.dtype == tl.int16:
        values = to_float(values.to(tl.int32) << 16)
    return values.to(tl.float32)


@triton.jit
def load_floats(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return widen(tl.load(pointers, mask, other=0))


@triton.jit
def to_bfloat16(values: tl.tensor) -> tl.tensor:
    """The bits of the nearest one."""
    if INTERPRETED:  # where the cast does not round to nearest even
        bits = tl.minimum(to_bits(values), NAN)  # a NaN's payload could carry into the sign
        nearest = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16)
    else:
        nearest = values.to(tl.bfloat16).to(tl.int16, bitcast=True)
    return nearest


@triton.jit
def store_floats(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.int16:
        values = to_bfloat16(values)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask)


@triton.jit
def unstack(values: tl.tensor) -> tl.tuple:
    """The slices along the last axis, whose size is a power of two."""
    if values.shape[-1] == 2:
        slices = tl.split(values)
    else:
        PAIRS: tl.constexpr = values.shape[-1] // 2
        even, odd = values.reshape(values.shape[:-1] + (PAIRS, 2)).split()  # noqa: RUF005
        evens, odds, slices = unstack(even), unstack(odd), ()
        for index in tl.static_range(len(evens)):
            slices += (evens[index], odds[index])
    return slices
