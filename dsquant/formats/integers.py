"""Group-wise INT8 and INT4. The arithmetic is defined in kernels/reference/integers.py."""

import dataclasses
import functools
from typing import ClassVar, Self

import torch

from dsquant.errors import ConfigError
from dsquant.formats.groups import GroupedPacking
from dsquant.formats.packing import IntegerGrid, Part

BITS = {"int4": 4, "int8": 8, "int4_zp": 4, "int8_zp": 8}


@dataclasses.dataclass(frozen=True)
class IntegerPacking(GroupedPacking):
    """x = code / scale + min, as in DeepSpeed. A symmetric weight has no `mins`."""

    KERNELS = "integers"
    ZERO_POINT: ClassVar[bool] = False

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
        groups = cls.groups(shape, input_dim, group_size, group_dim)
        return cls(format, shape, dtype, *groups, symmetric, deepspeed_codes)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("symmetric", "deepspeed_codes"):
            if type(value := getattr(self, name)) is not bool:
                raise ConfigError(f"{name}={value!r}: should be true or false")

    @property
    def bits(self) -> int:
        return BITS[self.format]

    @property
    def zero_code(self) -> int:
        """The code that stands for zero if symmetric, and else 0."""
        return 1 << (self.bits - 1) if self.symmetric else 0

    @property
    def top_code(self) -> int:
        return (1 << self.bits) - 1

    @property
    def smallest_scale(self) -> float:
        """With a zero point. GPUs may flush float32's subnormals to zero."""
        return 2.0**-24 if self.dtype == torch.float16 else 2.0**-126

    @property
    def nearest_codes(self) -> bool:
        """At 4 bits or in float32, DeepSpeed's way to choose a code is as good as the nearest."""
        return self.bits == 8 and self.dtype.itemsize == 2 and not self.deepspeed_codes

    @property
    def integer_grid(self) -> IntegerGrid:
        groups = self.group_size, self.group_dim
        return IntegerGrid(self.bits, *groups, self.symmetric, self.ZERO_POINT)

    @property
    def offsets(self) -> str:
        """The name of the part that an asymmetric weight adds."""
        return "zeros" if self.ZERO_POINT else "mins"

    @functools.cached_property
    def parts(self) -> dict[str, Part]:
        return self._grid_parts()

    def _grid_parts(self) -> dict[str, Part]:
        zero_byte = self.zero_code * (0x11 if self.bits == 4 else 1)
        parts = {
            "codes": self.part(torch.uint8, -1, 8 // self.bits, zero_byte),
            "scales": self.part(self.dtype, self.group_dim, self.group_size, 1),
        }
        if not self.symmetric:
            dtype = torch.uint8 if self.ZERO_POINT else self.dtype
            parts[self.offsets] = self.part(dtype, self.group_dim, self.group_size)
        return parts


@dataclasses.dataclass(frozen=True)
class ZeroPointPacking(IntegerPacking):
    """x = scale * (code - zero), as in GPTQ, AWQ and compressed-tensors.

    `zeros` has a byte for each group. A symmetric weight has none, and its zero is 2^(bits - 1).
    """

    VERSION = 2
    ZERO_POINT = True

    # GPTQ's act-order groups columns that are not neighbours. They are stored group by group, and
    # column k lies at k + order[k]. This many rows share an `order`; 0 means all of them.
    order_rows: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.deepspeed_codes:
            raise ConfigError(f"deepspeed_codes=True: DeepSpeed has no {self.format}")
        if (rows := self.order_rows) is not None:
            fits = type(rows) is int and rows >= 0 and not (rows and self.shape[0] % rows)
            if not fits or (len(self.shape), self.group_dim) != (2, 1):
                raise ConfigError(f"order_rows={rows!r} does not fit {self}")

    @property
    def KERNELS(self) -> str:  # type: ignore[override]
        return "integers" if self.order_rows is None else "act_order"

    @functools.cached_property
    def parts(self) -> dict[str, Part]:
        parts = self._grid_parts()
        if self.order_rows is not None:
            parts["order"] = self.part(torch.int32, 0, self.order_rows)
        return parts

    def unit(self, dim: int) -> int:
        return super().unit(dim) if dim == 0 or self.order_rows is None else max(1, self.shape[1])
