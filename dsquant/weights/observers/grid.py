"""An observer's settings, and the arithmetic from a range to a scale and a zero point."""

import enum
import functools
from typing import Annotated, Any, Self

import pydantic
import torch
from pydantic import BeforeValidator, Field

from dsquant.config import Integer, Real
from dsquant.weights.observers.granularity import Granularity, PerTensor

Range = tuple[torch.Tensor, torch.Tensor]

# An integer zero point outside the codes stays small enough for float32 to add it to them.
_FURTHEST_ZERO = 2**22


class MappingType(enum.Enum):
    SYMMETRIC = "symmetric"
    SYMMETRIC_NO_CLIPPING_ERR = "symmetric_no_clipping_err"
    ASYMMETRIC = "asymmetric"


class ZeroPointDomain(enum.Enum):
    INT = "int"  # x = (code - zero) * scale
    FLOAT = "float"  # x = (code - middle code) * scale + zero
    NONE = "none"  # x = code * scale


def _by_name(value: Any) -> Any:
    """Takes text, and another library's member of the same name."""
    value = value.name if isinstance(value, enum.Enum) else value
    return value.lower() if isinstance(value, str) else value


def _codes_of(dtype: torch.dtype) -> tuple[float, float]:
    kind, _, bits = str(dtype).removeprefix("torch.").partition("int")
    if bits.isdecimal() and kind in ("", "u"):  # torch.iinfo knows nothing below 8 bits
        count = 2 ** int(bits)
        return (0, count - 1) if kind == "u" else (-count // 2, count // 2 - 1)
    if dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2):
        return torch.finfo(dtype).min, torch.finfo(dtype).max
    raise ValueError(f"target_dtype should be an integer or float8 type, not {dtype}")


class Grid(pydantic.BaseModel):
    """The codes, and how they are laid over a range of values."""

    model_config = pydantic.ConfigDict(frozen=True, arbitrary_types_allowed=True)

    mapping_type: Annotated[MappingType, BeforeValidator(_by_name)] = MappingType.ASYMMETRIC
    target_dtype: torch.dtype = torch.uint8
    granularity: Granularity = PerTensor()
    quant_min: Integer | None = None
    quant_max: Integer | None = None
    eps: Annotated[Real, Field(gt=0)] | None = None
    scale_dtype: torch.dtype | None = None
    zero_point_dtype: torch.dtype | None = None
    preserve_zero: bool = True
    zero_point_domain: Annotated[ZeroPointDomain, BeforeValidator(_by_name)] = ZeroPointDomain.INT
    keepdim: bool = False

    @pydantic.model_validator(mode="after")
    def _settings_agree(self) -> Self:
        (least, most), (first, last) = _codes_of(self.target_dtype), self.codes
        if not least <= first < last <= most:
            raise ValueError(
                f"quant_min {first} and quant_max {last} should rise, and lie within "
                f"{self.target_dtype}'s {least} to {most}"
            )
        if self.scale_dtype is not None and not self.scale_dtype.is_floating_point:
            raise ValueError(f"scale_dtype should be a float type, not {self.scale_dtype}")
        if self.zero_point_domain is ZeroPointDomain.FLOAT:
            if self.symmetric:
                raise ValueError("zero_point_domain FLOAT needs mapping_type ASYMMETRIC")
            if self.zero_point_dtype is not None and not self.zero_point_dtype.is_floating_point:
                raise ValueError("zero_point_domain FLOAT needs a float zero_point_dtype")
        return self

    @functools.cached_property
    def codes(self) -> tuple[float, float]:
        """The first and the last."""
        least, most = _codes_of(self.target_dtype)
        return (
            least if self.quant_min is None else self.quant_min,
            most if self.quant_max is None else self.quant_max,
        )

    @property
    def middle(self) -> int:
        return int((sum(self.codes) + 1) / 2)

    @property
    def symmetric(self) -> bool:
        return self.mapping_type is not MappingType.ASYMMETRIC

    def widened(self, low: torch.Tensor, high: torch.Tensor) -> Range:
        return (low.clamp(max=0), high.clamp(min=0)) if self.preserve_zero else (low, high)

    def parameters(
        self, low: torch.Tensor, high: torch.Tensor, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The scale and the zero point for data of `dtype`, both in the dtype of the range."""
        (first, last), (low, high) = self.codes, self.widened(low, high)
        domain, scale_dtype = self.zero_point_domain, self.scale_dtype or dtype
        fixed_zero = 0 if domain is ZeroPointDomain.NONE else self.middle
        if self.mapping_type is MappingType.SYMMETRIC:
            scale = torch.maximum(-low, high) / ((last - first) / 2)
        elif self.symmetric:
            sides = (
                low / (first - fixed_zero or -torch.inf),
                high / (last - fixed_zero or torch.inf),
            )
            scale = torch.maximum(*sides)
        else:
            scale = (high - low) / (last - first)
            if domain is ZeroPointDomain.INT and not self.preserve_zero:
                scale = torch.maximum(scale, low.abs() / _FURTHEST_ZERO)
        least = self.eps or max(torch.finfo(kind).smallest_normal for kind in (dtype, scale_dtype))
        scale = scale.clamp(min=least).to(scale_dtype).to(low.dtype)
        if self.symmetric or domain is ZeroPointDomain.NONE:
            return scale, torch.full_like(scale, fixed_zero)
        if domain is ZeroPointDomain.FLOAT:
            return scale, low + (self.middle - first) * scale
        zero = first - (low / scale).round()
        # A range that leaves out 0 has its zero point outside the codes.
        return scale, zero.clamp(first, last) if self.preserve_zero else zero

    def code_of_zero(self, scale: torch.Tensor, zero: torch.Tensor) -> torch.Tensor:
        """In every domain, x = (code - this) * scale."""
        if self.zero_point_domain is ZeroPointDomain.FLOAT:
            return self.middle - zero / scale
        return zero

    def ends(self, scale: torch.Tensor, zero: torch.Tensor) -> Range:
        """The values of the first and the last code."""
        (first, last), origin = self.codes, self.code_of_zero(scale, zero)
        return (first - origin) * scale, (last - origin) * scale

    def nearest_code(self, positions: torch.Tensor) -> torch.Tensor:
        codes = positions.clamp(*self.codes)
        if self.target_dtype.is_floating_point:
            return codes.to(self.target_dtype).to(positions.dtype)
        return codes.round_()
