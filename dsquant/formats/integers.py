"""Group-wise INT8 and INT4. The arithmetic is defined in kernels/reference/integers.py."""

import dataclasses
import functools
import math
from typing import Self

import torch

from dsquant.errors import ConfigError
from dsquant.formats.packing import IntegerGrid, Packing, Part

BITS = {"int4": 4, "int8": 8}
DEFAULT_GROUP_SIZE = 64


@dataclasses.dataclass(frozen=True)
class IntegerPacking(Packing):
    """`codes`, `scales` and, unless symmetric, `mins`. The asymmetric form is DeepSpeed's."""

    KERNELS = "integers"

    group_size: int
    group_dim: int
    symmetric: bool
    # How codes are chosen does not change what they mean, so this is neither compared nor stored.
    deepspeed_codes: bool = dataclasses.field(default=False, compare=False, repr=False)

    @classmethod
    def create(
        cls,
        format: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        *,
        input_dim: int,
        group_size: int | None,
        group_dim: int | None = None,
        symmetric: bool = False,
        deepspeed_codes: bool = False,
    ) -> Self:
        group_dim = input_dim if group_dim is None else group_dim
        if type(group_dim) is int and -len(shape) <= group_dim < 0:
            group_dim += len(shape)
        group_size = DEFAULT_GROUP_SIZE if group_size is None else group_size
        return cls(format, shape, dtype, group_size, group_dim, symmetric, deepspeed_codes)

    def __post_init__(self) -> None:
        super().__post_init__()
        size, dim = self.group_size, self.group_dim
        if type(size) is not int or size < 1:
            raise ConfigError(f"group_size={size!r}: should be a positive integer")
        if type(dim) is not int or not 0 <= dim < len(self.shape):
            raise ConfigError(f"group_dim={dim!r}: should be a dimension of shape {self.shape}")
        for name in ("symmetric", "deepspeed_codes"):
            if type(value := getattr(self, name)) is not bool:
                raise ConfigError(f"{name}={value!r}: should be true or false")
        if self.shape[dim] % size:
            raise ConfigError(
                f"group_size={size} does not divide dimension {dim} of shape {self.shape}; "
                f"{math.gcd(size, self.shape[dim])} would"
            )
        if self.bits == 4 and self.shape[-1] % 2:
            raise ConfigError(f"int4 packs pairs, so shape {self.shape} must end in an even size")

    @property
    def bits(self) -> int:
        return BITS[self.format]

    @property
    def zero_code(self) -> int:
        """The code that stands for a group's minimum, or for zero if symmetric."""
        return 1 << (self.bits - 1) if self.symmetric else 0

    @property
    def integer_grid(self) -> IntegerGrid:
        return IntegerGrid(self.bits, self.group_size, self.group_dim, self.symmetric)

    @property
    def top_code(self) -> int:
        return (1 << self.bits) - 1

    @property
    def nearest_codes(self) -> bool:
        """At 4 bits or in float32, DeepSpeed's way to choose a code is as good as the nearest."""
        return self.bits == 8 and self.dtype.itemsize == 2 and not self.deepspeed_codes

    @property
    def folded(self) -> tuple[int, int, int]:
        """The shape as (outer, group_size, inner), where a group is `[i, :, j]`."""
        split, size = self.group_dim + 1, self.group_size
        return math.prod(self.shape[:split]) // size, size, math.prod(self.shape[split:])

    @functools.cached_property
    def parts(self) -> dict[str, Part]:
        zero_byte = self.zero_code * (0x11 if self.bits == 4 else 1)
        parts = {
            "codes": self.part(torch.uint8, -1, 8 // self.bits, zero_byte),
            "scales": self.part(self.dtype, self.group_dim, self.group_size, 1),
        }
        if not self.symmetric:
            parts["mins"] = self.part(self.dtype, self.group_dim, self.group_size)
        return parts
