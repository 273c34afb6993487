"""Group-wise INT8 and INT4. The arithmetic is defined in reference/integers.py."""

import dataclasses
import functools
import math
from typing import Any, Self

import torch

from dsquant.errors import ConfigError
from dsquant.formats.packing import FEW_TOKENS, Packing, Part, Parts, Ranges, device_of, for_kernel
from dsquant.kernels.backends import family_for
from dsquant.kernels.dispatch import WEIGHT_DTYPES

BITS = {"int4": 4, "int8": 8}
DEFAULT_GROUP_SIZE = 64


@dataclasses.dataclass(frozen=True)
class IntegerPacking(Packing):
    """`codes`, `scales` and, unless symmetric, `mins`. The asymmetric form is DeepSpeed's."""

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
    def top_code(self) -> int:
        return (1 << self.bits) - 1

    @property
    def zero_code(self) -> int:
        """The code that stands for a group's minimum, or for zero if symmetric."""
        return 1 << (self.bits - 1) if self.symmetric else 0

    @property
    def nearest_codes(self) -> bool:
        """Elsewhere the dtype is much finer than the codes, and DeepSpeed's are as good."""
        return self.bits == 8 and self.dtype.itemsize == 2 and not self.deepspeed_codes

    @property
    def groups_shape(self) -> tuple[int, ...]:
        return self.parts["scales"].shape

    @property
    def folded(self) -> tuple[int, int, int]:
        """The shape as (outer, group_size, inner), where a group is `[i, :, j]`."""
        inner = math.prod(self.shape[self.group_dim + 1 :])
        return math.prod(self.groups_shape[: self.group_dim + 1]), self.group_size, inner

    @functools.cached_property
    def parts(self) -> dict[str, Part]:
        def part(dtype: torch.dtype, dim: int, covered: int, zero: int) -> Part:
            span = tuple(covered if at == dim else 1 for at in range(len(self.shape)))
            shape = tuple(size // step for size, step in zip(self.shape, span, strict=True))
            return Part(shape, dtype, span, zero)

        zero_byte = self.zero_code * (0x11 if self.bits == 4 else 1)
        parts = {
            "codes": part(torch.uint8, len(self.shape) - 1, 8 // self.bits, zero_byte),
            "scales": part(self.dtype, self.group_dim, self.group_size, 1),
        }
        if not self.symmetric:
            parts["mins"] = part(self.dtype, self.group_dim, self.group_size, 0)
        return parts

    def _quantize(self, values: torch.Tensor, ranges: Ranges | None) -> Parts:
        out = {
            name: values.new_empty(part.shape, dtype=part.dtype)
            for name, part in self.parts.items()
        }
        ranges = None if ranges is None else self._per_group(ranges, values.device)
        _kernels(values.device).quantize(self, values, ranges, out)
        return out

    def _per_group(self, ranges: Ranges, device: torch.device) -> Ranges:
        try:
            low, high = (
                end.detach().to(device, self.dtype).expand(self.groups_shape).contiguous()
                for end in ranges
            )
        except RuntimeError:
            shapes = [tuple(end.shape) for end in ranges]
            raise ConfigError(f"ranges of {shapes} do not fit {self.groups_shape} groups") from None
        if not (low.isfinite() & high.isfinite() & (low <= high)).all():
            raise ConfigError(f"ranges must be finite in {self.dtype}, and run from low to high")
        return low, high

    def _dequantize(self, parts: Parts) -> torch.Tensor:
        out = torch.empty(self.shape, dtype=self.dtype, device=device_of(parts))
        _kernels(out.device).dequantize(self, parts, out)
        return out

    def _is_sound(self, parts: Parts) -> bool:
        """An infinite scale is sound: DeepSpeed writes one for a constant group."""
        scales = parts["scales"]
        farthest = (self.zero_code or self.top_code) / scales.float()
        farthest = farthest.to(self.dtype) + parts.get("mins", 0)
        return bool(((scales > 0) & farthest.isfinite()).all())

    def product(
        self, inputs: torch.Tensor, parts: Parts, input_dim: int, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        if self._is_direct(inputs, input_dim):
            kernels = _kernels(inputs.device)
            if kernels.can_multiply(self):
                out: torch.Tensor = kernels.multiply(self, inputs, for_kernel(parts), bias)
                return out
        return super().product(inputs, parts, input_dim, bias)

    def _is_direct(self, inputs: torch.Tensor, input_dim: int) -> bool:
        """Kernels do not round decoded values to this dtype, which finer inputs would show."""
        return (
            0 < len(inputs) <= FEW_TOKENS
            and input_dim == self.group_dim
            and inputs.dtype in WEIGHT_DTYPES
            and torch.finfo(inputs.dtype).eps >= torch.finfo(self.dtype).eps
            and not (inputs.is_meta or 0 in self.shape)
        )


def _kernels(device: torch.device) -> Any:
    return family_for(device, "integers")
