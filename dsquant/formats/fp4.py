"""Weights in MXFP4 and NVFP4. Blocks run along the last dimension, so any rows are a weight."""

import dataclasses
import functools
from typing import Self

import torch
from torch import Tensor

from dsquant.errors import ConfigError, WidthError
from dsquant.formats import minifloats
from dsquant.formats.minifloats import ROTATION_SIZES, ROTATIONS, BlockCodec
from dsquant.formats.packing import Packing, Part, Parts

FOREIGN = "foreign"  # a checkpoint's rotation that is none of ROTATIONS: only its layer holds it
_CODECS = {
    ("mxfp4", "search"): minifloats.MXFP4._replace(below=1, above=1),
    ("mxfp4", "abs_max"): minifloats.MXFP4_ABS_MAX,
    ("mxfp4", "quest"): minifloats.MXFP4_QUEST,
    ("nvfp4", "search"): minifloats.NVFP4._replace(below=2, above=6),
    ("nvfp4", "abs_max"): minifloats.NVFP4,
}


@dataclasses.dataclass(frozen=True)
class Fp4Packing(Packing):
    """`codes`, `scales` and, for NVFP4, each row's `global_scales`."""

    KERNELS = "fp4_weights"

    method: str  # "search" for the least squared error, or FP-Quant's "abs_max" or "quest"
    rotation: str  # what the rows were multiplied by before they were rounded
    rotation_size: int
    activations: bool  # whether a product rounds its inputs too

    @classmethod
    def create(
        cls,
        format: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        *,
        input_dim: int,
        group_size: int | None,
        activations: bool = False,
    ) -> Self:
        block = _CODECS[format, "search"].block
        if group_size not in (None, block):
            raise ConfigError(f"group_size={group_size!r}: {format} has groups of {block} only")
        if activations and shape[input_dim] % block:
            raise WidthError(f"groups of {block} do not divide its {shape[input_dim]} inputs")
        # Measured: a rotation lowers the loss only where inputs are rounded to MXFP4.
        rotated = activations and format == "mxfp4" and input_dim == len(shape) - 1
        rotation = "hadamard" if rotated else "identity"
        return cls(format, shape, dtype, "search", rotation, block, activations)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.format, self.method) not in _CODECS:
            raise ConfigError(f"method={self.method!r}: {self.format} has no such method")
        if self.rotation not in (*ROTATIONS, FOREIGN) or self.rotation_size not in ROTATION_SIZES:
            raise ConfigError(f"no rotation is {self.rotation!r} of size {self.rotation_size!r}")
        if type(self.activations) is not bool:
            raise ConfigError(f"activations={self.activations!r}: should be true or false")
        if self.shape[-1] % self._group:
            raise WidthError(
                f"{self.format}'s groups of {self._group} do not divide the width of shape "
                f"{self.shape}. Exclude the layer."
            )

    @property
    def codec(self) -> BlockCodec:
        return _CODECS[self.format, self.method]

    @property
    def _group(self) -> int:
        return max(self.codec.block, self.rotation_size)

    @functools.cached_property
    def parts(self) -> dict[str, Part]:
        parts = {
            "codes": self.part(torch.uint8, -1, 2),
            "scales": self.part(torch.uint8, -1, self.codec.block),
        }
        if self.format == "nvfp4":
            parts["global_scales"] = self.part(torch.float32, -1, max(1, self.shape[-1]), 1)
        return parts

    def unit(self, dim: int) -> int:
        last = dim in (-1, len(self.shape) - 1)
        return max(super().unit(dim), self._group if last else 1)

    def assemble(self, codes: Tensor, scales: Tensor, global_scale: Tensor | float) -> Parts:
        parts = {"codes": codes, "scales": scales}
        if self.format == "nvfp4":
            each_row = codes.new_empty(len(codes), dtype=torch.float32)
            parts["global_scales"] = each_row.copy_(torch.as_tensor(global_scale))
        return {name: part.view(self.parts[name].shape) for name, part in parts.items()}

    @property
    def fixed_global_scale(self) -> float:
        return minifloats.ABS_MAX_GLOBAL_SCALE if self.method == "abs_max" else 1.0
