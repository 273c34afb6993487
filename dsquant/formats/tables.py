"""Formats in which x = table[code] * scale, with a float32 scale for each group."""

import dataclasses
import functools
from typing import Self

import torch

from dsquant.formats.groups import GroupedPacking
from dsquant.formats.packing import Part

# fmt: off
_NF4 = (  # quantiles of the normal distribution, from the QLoRA paper
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)
# fmt: on
_BNB_FP4 = tuple(sign * size / 12 for sign in (1, -1) for size in (0, 1 / 16, 8, 12, 4, 6, 2, 3))


@functools.cache
def table(format: str, device: torch.device) -> torch.Tensor:
    """The value of each code, in float32."""
    with torch.inference_mode(False):
        if format == "fp8":
            codes = torch.arange(256, dtype=torch.uint8, device="cpu")
            return codes.view(torch.float8_e4m3fn).float().to(device)
        return torch.tensor(
            _NF4 if format == "nf4" else _BNB_FP4, dtype=torch.float32, device=device
        )


@dataclasses.dataclass(frozen=True)
class TablePacking(GroupedPacking):
    """bitsandbytes' "nf4" and "bnb_fp4", and "fp8", whose codes are E4M3 floats."""

    KERNELS = "tables"
    VERSION = 2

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
    ) -> Self:
        return cls(format, shape, dtype, *cls.groups(shape, input_dim, group_size, group_dim))

    @property
    def bits(self) -> int:
        return 8 if self.format == "fp8" else 4

    @functools.cached_property
    def parts(self) -> dict[str, Part]:
        return {
            "codes": self.part(torch.uint8, -1, 8 // self.bits),
            "scales": self.part(torch.float32, self.group_dim, self.group_size),
        }
