"""Float32 operations that PyTorch lacks, or does not round as the compiled backends do."""

import torch
from torch import Tensor

ONE = 0x3F800000  # the bits of 1.0


def to_bits(values: Tensor) -> Tensor:
    return values.view(torch.int32)


def to_float(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def high_bits(random: Tensor, count: int) -> Tensor:
    return (random >> (32 - count)).int()


def divide(a: Tensor | float, b: Tensor | float) -> Tensor:
    """One correctly rounded division. With a plain number PyTorch may use a reciprocal."""
    if not isinstance(a, Tensor):
        return torch.full_like(torch.as_tensor(b), a) / b
    return a / torch.full_like(a, float(b))


def square_root(values: Tensor) -> Tensor:
    """Correctly rounded, which PyTorch's float32 root on a CPU is not."""
    return values.double().sqrt().float() if values.is_cpu else values.sqrt()
