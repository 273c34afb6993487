"""`Packing`: how one weight is stored. Tensors, layers and engines know a format only by this."""

import abc
import dataclasses
import importlib
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch

from dsquant.config import require_known, unknown_name
from dsquant.errors import CheckpointError, ConfigError, UnsupportedError
from dsquant.kernels.dispatch import WEIGHT_DTYPES

VERSION = 1
FORMATS = {
    "int4": ("dsquant.formats.integers", "IntegerPacking"),
    "int8": ("dsquant.formats.integers", "IntegerPacking"),
    "mxfp4": ("dsquant.formats.fp4", "Fp4Packing"),
    "nvfp4": ("dsquant.formats.fp4", "Fp4Packing"),
}
FEW_TOKENS = 8  # up to here a product is bound by reading the weight
_TILE_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 25}
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in WEIGHT_DTYPES}

Parts = dict[str, torch.Tensor]
Ranges = tuple[torch.Tensor, torch.Tensor]


class Part(NamedTuple):
    """One stored tensor. It has as many dimensions as the weight."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    span: tuple[int, ...]  # how many of the weight's elements one entry covers, per dimension
    zero: float = 0  # its entries in a weight of zeros

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class Packing(abc.ABC):
    """A format's subclass adds fields that JSON can hold, and checks them in `__post_init__`."""

    format: str
    shape: tuple[int, ...]
    dtype: torch.dtype  # of the values that go in and come out

    def __post_init__(self) -> None:
        if self.dtype not in WEIGHT_DTYPES:
            raise ConfigError(f"a weight must be one of {', '.join(_DTYPES)}, not {self.dtype}")
        if not self.shape or not all(type(size) is int and size >= 0 for size in self.shape):
            raise ConfigError(f"a weight cannot have the shape {self.shape}")

    @classmethod
    @abc.abstractmethod
    def create(cls, *args: Any, **options: Any) -> Self:
        """Takes (format, shape, dtype, *, input_dim, group_size) and its own keywords."""

    @property
    @abc.abstractmethod
    def parts(self) -> dict[str, Part]:
        """The stored tensors, in their flat order."""

    @abc.abstractmethod
    def _quantize(self, values: torch.Tensor, ranges: Ranges | None) -> Parts:
        """`values` are contiguous, not empty, and have this shape and dtype."""

    @abc.abstractmethod
    def _dequantize(self, parts: Parts) -> torch.Tensor:
        """`parts` are contiguous and not empty."""

    def _is_sound(self, parts: Parts) -> bool:
        """Whether every value decodes to a finite number."""
        return all(bool(tile.isfinite().all()) for _, tile in self._tiles(parts))

    def quantize(self, values: torch.Tensor, ranges: Ranges | None = None) -> Parts:
        """`ranges` are the lowest and the highest value that each group is to represent."""
        if values.shape != self.shape or not values.is_floating_point():
            raise ConfigError(
                f"needs floats of shape {self.shape}, not {values.dtype} of {tuple(values.shape)}"
            )
        if values.is_meta or not values.numel():
            return self.zeros(values.device)
        cast = values.detach().to(self.dtype).contiguous()
        if not all(end.isfinite() for end in cast.aminmax()):
            raise ConfigError(f"cannot quantize values that are not finite in {self.dtype}")
        parts = self._quantize(cast, ranges)
        if not self._is_sound(parts):
            raise ConfigError(f"the range of the values is too wide to quantize in {self.dtype}")
        return parts

    def dequantize(self, parts: Parts) -> torch.Tensor:
        device = device_of(parts)
        if device.type == "meta" or 0 in self.shape:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        return self._dequantize(for_kernel(parts))

    def product(
        self, inputs: torch.Tensor, parts: Parts, input_dim: int, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        """[tokens, inputs] times the matrix, summed over its `input_dim`, in the inputs' dtype."""
        return self._decoded_product(inputs, parts, input_dim, bias)

    def input_gradient(self, grad: torch.Tensor, parts: Parts, input_dim: int) -> torch.Tensor:
        return self._decoded_product(grad, parts, 1 - input_dim, None)

    def _decoded_product(
        self, inputs: torch.Tensor, parts: Parts, dim: int, bias: torch.Tensor | None
    ) -> torch.Tensor:
        linear = torch.nn.functional.linear
        if len(inputs) > FEW_TOKENS or self._tile_rows(parts) >= self.shape[0]:
            weight = self.dequantize(parts).to(inputs.dtype)
            return linear(inputs, weight if dim else weight.T, bias)
        total = inputs.new_zeros(len(inputs), self.shape[1 - dim], dtype=_wide(inputs.dtype))
        for rows, decoded in self._tiles(parts):
            tile = decoded.to(inputs.dtype)
            if dim:
                total[:, rows] = linear(inputs, tile)
            else:
                total.addmm_(inputs[:, rows].to(total.dtype), tile.to(total.dtype))
        return (total if bias is None else total + bias).to(inputs.dtype)

    def _tile_rows(self, parts: Parts) -> int:
        elements = _TILE_ELEMENTS.get(device_of(parts).type, _TILE_ELEMENTS["cpu"])
        unit = self.unit(0)
        return max(1, elements // max(1, unit * math.prod(self.shape[1:]))) * unit

    def _tiles(self, parts: Parts) -> Iterator[tuple[slice, torch.Tensor]]:
        """The decoded weight, a few rows at a time."""
        step = self._tile_rows(parts)
        for start in range(0, self.shape[0], step):
            packing, tile = self.narrow(parts, 0, start, min(step, self.shape[0] - start))
            yield slice(start, start + step), packing.dequantize(tile)

    def take_rows(self, parts: Parts, indices: torch.Tensor) -> torch.Tensor:
        """The decoded rows at the 1-D `indices`."""
        unit = self.unit(0)
        if len(indices) * unit > self.shape[0]:
            return self.dequantize(parts).index_select(0, indices)
        runs = indices // unit
        taken = {
            name: part.unflatten(0, (self.shape[0] // unit, -1)).index_select(0, runs).flatten(0, 1)
            for name, part in parts.items()
        }
        rows = self.resized(0, len(indices) * unit).dequantize(taken)
        if unit == 1:
            return rows
        return rows[torch.arange(len(indices), device=indices.device) * unit + indices % unit]

    def unit(self, dim: int) -> int:
        """The weight can be cut along `dim` at the multiples of this."""
        return math.lcm(*(part.span[dim] for part in self.parts.values())) or 1

    def resized(self, dim: int, size: int) -> Self:
        if size == self.shape[dim]:
            return self
        return dataclasses.replace(self, shape=(*self.shape[:dim], size, *self.shape[dim + 1 :]))

    def narrow(self, parts: Parts, dim: int, start: int, length: int) -> tuple[Self, Parts]:
        """Views of a slice. `start` and `length` are multiples of `unit(dim)`."""
        views = {
            name: parts[name].narrow(dim, start // part.span[dim], length // part.span[dim])
            for name, part in self.parts.items()
        }
        return self.resized(dim, length), views

    def zeros(self, device: torch.device | str, pin_memory: bool = False) -> Parts:
        return {
            name: torch.full(shape, zero, dtype=dtype, device=device, pin_memory=pin_memory)
            for name, (shape, dtype, _, zero) in self.parts.items()
        }

    def check_layout(self, parts: Mapping[str, Any], name: str) -> None:
        """Kernels trust the parts' shapes, dtypes and devices. Errors start with `name`."""
        needed = {key: (part.shape, part.dtype) for key, part in self.parts.items()}
        found = {
            key: (tuple(part.shape), part.dtype) if torch.is_tensor(part) else type(part)
            for key, part in parts.items()
        }
        if found != needed:
            raise CheckpointError(f"{name}: {self.format} needs the parts {needed}, not {found}")
        if len({part.device for part in parts.values()}) > 1:
            raise CheckpointError(f"{name}: its parts are on different devices")

    def check(self, parts: Parts, name: str) -> None:
        """For parts that were read from a file."""
        self.check_layout(parts, name)
        if device_of(parts).type != "meta" and not self._is_sound(parts):
            raise CheckpointError(f"{name} is damaged: it holds scales that no quantizer writes")

    def _placed(self) -> Iterator[tuple[str, Part, int]]:
        """Each part with its offset in the flat bytes, which is a multiple of its item size."""
        offset = 0
        for name, part in self.parts.items():
            offset += -offset % part.dtype.itemsize
            yield name, part, offset
            offset += part.nbytes

    @property
    def nbytes(self) -> int:
        *_, (_, last, offset) = self._placed()
        return offset + last.nbytes

    def flat_numel(self, dtype: torch.dtype) -> int:
        return -(-self.nbytes // dtype.itemsize)

    def flatten(self, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
        """The parts' bytes one after another, viewed as `dtype`. They are not numbers."""
        flat = torch.zeros(self.flat_numel(dtype), dtype=dtype, device=device_of(parts))
        for name, view in self.unflatten(flat).items():
            view.copy_(parts[name])
        return flat

    def unflatten(self, flat: torch.Tensor) -> Parts:
        """The parts of what `flatten` gave: views, unless `flat` starts at an awkward address."""
        if flat.shape != (self.flat_numel(flat.dtype),):
            raise CheckpointError(
                f"a flat {self.format} weight of shape {self.shape} has "
                f"{self.flat_numel(flat.dtype)} elements of {flat.dtype}, not {tuple(flat.shape)}"
            )
        data, parts = flat.detach().contiguous().view(torch.uint8), {}
        for name, part, offset in self._placed():
            piece = data[offset : offset + part.nbytes]
            if piece.storage_offset() % part.dtype.itemsize:
                piece = piece.clone()
            parts[name] = piece.view(part.dtype).view(part.shape)
        return parts

    def to_dict(self) -> dict[str, Any]:
        described = {"shape": list(self.shape), "dtype": str(self.dtype).removeprefix("torch.")}
        stored = (field.name for field in dataclasses.fields(self) if field.compare)
        fields = {name: getattr(self, name) for name in stored}
        return {"version": VERSION, **fields, **described}

    @staticmethod
    def from_dict(described: Any, name: str = "a quantized weight") -> "Packing":
        """Check and read what `to_dict` gave. Errors start with `name`."""
        version = described.get("version") if isinstance(described, Mapping) else None
        if type(version) is not int or version < 1:
            raise CheckpointError(f"{name} has a description without a version: {described!r}")
        if version > VERSION:
            raise CheckpointError(
                f"{name} has format version {version}, and this dsquant reads up to {VERSION}. "
                "Upgrade dsquant."
            )
        try:
            fields = {key: value for key, value in described.items() if key != "version"}
            fields.update(shape=tuple(fields["shape"]), dtype=_DTYPES[fields["dtype"]])
            return _implementation(fields["format"])(**fields)
        except (KeyError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"{name} has a description that cannot be read ({error}): {described!r}"
            ) from None


def packing_for(
    format: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    *,
    input_dim: int = -1,
    group_size: int | None = None,
    **options: Any,
) -> Packing:
    """How `format` stores a weight whose inputs run along `input_dim`."""
    create = _implementation(format).create
    known = inspect.signature(create).parameters.keys() - {"format", "shape", "dtype", "input_dim"}
    require_known(options, known, format, "option")
    input_dim %= max(1, len(shape))
    return create(
        format, tuple(shape), dtype, input_dim=input_dim, group_size=group_size, **options
    )


def device_of(parts: Parts) -> torch.device:
    return next(iter(parts.values())).device


def for_kernel(parts: Parts) -> Parts:
    """Contiguous parts. Kernels take addresses, so they would not notice freed memory."""
    if not all(part.untyped_storage().nbytes() for part in parts.values()):
        raise UnsupportedError("this quantized weight was used after its engine had released it")
    return {name: part.contiguous() for name, part in parts.items()}


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _implementation(format: object) -> type[Packing]:
    if not isinstance(format, str) or format not in FORMATS:
        raise unknown_name("format", format, FORMATS, "weights")
    module, name = FORMATS[format]
    implementation: type[Packing] = getattr(importlib.import_module(module), name)
    return implementation
