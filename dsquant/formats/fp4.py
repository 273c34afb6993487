"""Weights in MXFP4 and NVFP4. Blocks run along the last dimension, so any rows are a weight."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from dsquant.errors import ConfigError, UnsupportedError
from dsquant.formats.packing import FEW_TOKENS, Packing, Part, Parts, device_of, for_kernel
from dsquant.kernels import minifloats
from dsquant.kernels.minifloats import BlockCodec
from dsquant.kernels.rotations import KINDS, rotate, rotation_matrix

FOREIGN = "foreign"  # a checkpoint's rotation that is none of KINDS, and that only its layer holds
_CODECS = {
    ("mxfp4", "search"): minifloats.MXFP4._replace(below=1, above=1),
    ("mxfp4", "abs_max"): minifloats.MXFP4_ABS_MAX,
    ("mxfp4", "quest"): minifloats.MXFP4_QUEST,
    ("nvfp4", "search"): minifloats.NVFP4._replace(below=2, above=6),
    ("nvfp4", "abs_max"): minifloats.NVFP4,
}
_ROW_TARGET = 6 * 256  # a row's largest scale is 256, which leaves the search room up to 448


class Importance(NamedTuple):
    """What each column's squared error counts in the search."""

    columns: Tensor | None


@dataclasses.dataclass(frozen=True)
class Fp4Packing(Packing):
    """`codes`, `scales` and, for NVFP4, each row's `global_scales`."""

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
            raise ConfigError(f"groups of {block} do not divide its {shape[input_dim]} inputs")
        # Measured: a rotation lowers the loss only where inputs are rounded to MXFP4.
        rotated = activations and format == "mxfp4" and input_dim == len(shape) - 1
        rotation = "hadamard" if rotated else "identity"
        return cls(format, shape, dtype, "search", rotation, block, activations)

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = minifloats.ROTATION_SIZES
        if (self.format, self.method) not in _CODECS:
            raise ConfigError(f"method={self.method!r}: {self.format} has no such method")
        if self.rotation not in (*KINDS, FOREIGN) or self.rotation_size not in sizes:
            raise ConfigError(f"no rotation is {self.rotation!r} of size {self.rotation_size!r}")
        if type(self.activations) is not bool:
            raise ConfigError(f"activations={self.activations!r}: should be true or false")
        if self.shape[-1] % self._group:
            raise ConfigError(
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
        *rows, width = self.shape

        def part(dtype: torch.dtype, covered: int, zero: int) -> Part:
            return Part((*rows, width // covered), dtype, (*[1] * len(rows), covered), zero)

        parts = {"codes": part(torch.uint8, 2, 0), "scales": part(torch.uint8, self.codec.block, 0)}
        if self.format == "nvfp4":
            parts["global_scales"] = part(torch.float32, max(1, width), 1)
        return parts

    def unit(self, dim: int) -> int:
        last = dim in (-1, len(self.shape) - 1)
        return max(super().unit(dim), self._group if last else 1)

    def searched(self, importance: Tensor | None) -> Importance:
        """What `quantize` takes in place of ranges. Conv1D's is the same all along a block."""
        by_column = importance is not None and importance.shape[-1] == self.shape[-1]
        return Importance(importance if by_column and self.rotation == "identity" else None)

    def _quantize(self, values: Tensor, ranges: Any) -> Parts:
        if not isinstance(ranges, Importance | None):
            raise ConfigError(f"{self.format} chooses its own scales, and takes no ranges")
        rows = values.view(-1, self.shape[-1])
        global_scale: Tensor | float = self._fixed_global_scale
        if self.format == "nvfp4":
            if self.method != "search":
                raise UnsupportedError(
                    "this weight's global scale belongs to its FPQuantLinear. Give new values "
                    "to the layer's load_state_dict."
                )
            global_scale = _filling(_ROW_TARGET, rows)
        matrix, importance = self._matrix(values.device), ranges.columns if ranges else None
        stored = minifloats.quantize(rows, self.codec, global_scale, matrix, importance)
        return self.assemble(*stored, global_scale)

    def assemble(self, codes: Tensor, scales: Tensor, global_scale: Tensor | float) -> Parts:
        parts = {"codes": codes, "scales": scales}
        if self.format == "nvfp4":
            each_row = codes.new_empty(len(codes), dtype=torch.float32)
            parts["global_scales"] = each_row.copy_(torch.as_tensor(global_scale))
        return {name: part.view(self.parts[name].shape) for name, part in parts.items()}

    @property
    def _fixed_global_scale(self) -> float:
        return minifloats.ABS_MAX_GLOBAL_SCALE if self.method == "abs_max" else 1.0

    def stored(self, parts: Parts) -> tuple[Tensor, Tensor, BlockCodec, Tensor | float]:
        """As `minifloats.dequantize` takes them."""
        rows = {name: part.view(-1, part.shape[-1]) for name, part in for_kernel(parts).items()}
        global_scale = rows.get("global_scales", self._fixed_global_scale)
        return rows["codes"], rows["scales"], self.codec, global_scale

    def _matrix(self, device: torch.device) -> Tensor | None:
        if self.rotation == FOREIGN:
            raise UnsupportedError(
                "this weight was rotated by a matrix of its checkpoint's own, so only its "
                "FPQuantLinear can read or write it"
            )
        return (
            None if self.rotation == "identity" else _on(device, self.rotation, self.rotation_size)
        )

    def _dequantize(self, parts: Parts) -> Tensor:
        if (matrix := self._matrix(device_of(parts))) is None:
            return minifloats.dequantize(*self.stored(parts), self.dtype).view(self.shape)
        rotated = minifloats.dequantize(*self.stored(parts))
        return rotate(rotated, matrix.T).to(self.dtype).view(self.shape)

    def _is_sound(self, parts: Parts) -> bool:
        global_scales = parts.get("global_scales", torch.ones(1))
        if not (global_scales.isfinite() & (global_scales > 0)).all():
            return False
        unrotated = dataclasses.replace(self, rotation="identity")
        return Packing._is_sound(unrotated, parts)

    def product(
        self, inputs: Tensor, parts: Parts, input_dim: int, bias: Tensor | None = None
    ) -> Tensor:
        """Gradients pass straight through the rounding of the inputs."""
        matrix = self._matrix(inputs.device) if input_dim else None  # only rows were rotated
        if self.activations and self.format == "nvfp4":
            global_scale = _filling(minifloats.NVFP4_LARGEST, inputs)
            inputs = minifloats.fake_quantize(inputs, minifloats.NVFP4, global_scale, matrix)[0]
        elif self.activations:
            codec, fixed = minifloats.MXFP4_ABS_MAX, minifloats.ABS_MAX_GLOBAL_SCALE
            inputs = minifloats.fake_quantize(inputs, codec, fixed, matrix)[0]
        elif matrix is not None:
            return super().product(inputs, parts, input_dim, bias)
        if input_dim == 0 or inputs.dtype not in minifloats.DTYPES or 0 in self.shape:
            return super().product(inputs, parts, input_dim, bias)
        return self.rotated_product(inputs, parts, bias)

    def rotated_product(self, inputs: Tensor, parts: Parts, bias: Tensor | None) -> Tensor:
        """For inputs that were rotated as the rows were."""
        if len(inputs) > FEW_TOKENS:
            weight = minifloats.dequantize(*self.stored(parts), inputs.dtype)
            return torch.nn.functional.linear(inputs, weight, bias)
        return minifloats.multiply(inputs, *self.stored(parts), bias)


def _filling(target: float, rows: Tensor) -> Tensor:
    """The global scale that takes each row's largest magnitude to `target`."""
    low, high = rows.aminmax(dim=1)
    largest = torch.maximum(-low, high).float().clamp(min=2.0**-100)
    return torch.full_like(largest, target) / largest


@functools.cache
def _on(device: torch.device, kind: str, size: int) -> Tensor:
    with torch.inference_mode(False):
        return rotation_matrix(kind, size).to(device)
