"""`Packing`: how one weight is stored. Tensors, layers and engines know a format only by this."""

import abc
import dataclasses
import importlib
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch

from dsquant.config import require_known, unknown_name
from dsquant.errors import CheckpointError, ConfigError

VERSION = 2  # the newest that is read
FORMATS = {
    "int4": ("dsquant.formats.integers", "IntegerPacking"),
    "int8": ("dsquant.formats.integers", "IntegerPacking"),
    "int4_zp": ("dsquant.formats.integers", "ZeroPointPacking"),
    "int8_zp": ("dsquant.formats.integers", "ZeroPointPacking"),
    "nf4": ("dsquant.formats.tables", "TablePacking"),
    "bnb_fp4": ("dsquant.formats.tables", "TablePacking"),
    "fp8": ("dsquant.formats.tables", "TablePacking"),
    "mxfp4": ("dsquant.formats.fp4", "Fp4Packing"),
    "nvfp4": ("dsquant.formats.fp4", "Fp4Packing"),
}
_STACK = "dsquant.formats.stack", "StackPacking"  # experts, in any of those formats
WEIGHT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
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
    def is_shared(self) -> bool:
        """With a span of 0 rows it has one row, which every slice and every shard holds too."""
        return self.span[0] == 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class IntegerGrid(NamedTuple):
    """Evenly spaced codes, which every observer can choose ranges for."""

    bits: int
    group_size: int
    group_dim: int
    symmetric: bool
    zero_point: bool  # whether zero is always one of the values


@dataclasses.dataclass(frozen=True)
class Packing(abc.ABC):
    """A format's subclass adds fields that JSON can hold, and checks them in `__post_init__`."""

    KERNELS: ClassVar[str]  # the module with its arithmetic: see kernels/weights.py
    VERSION: ClassVar[int] = 1  # the oldest that can read this format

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
        """The stored tensors, in their flat order. "scales" has an entry for each group."""

    @property
    def integer_grid(self) -> IntegerGrid | None:
        """A format without one is calibrated by `kernels.weights.search`."""
        return None

    def part(self, dtype: torch.dtype, dim: int, covered: int, zero: float = 0) -> Part:
        """A part with one entry for every `covered` elements along `dim`."""
        span = [1] * len(self.shape)
        span[dim] = covered
        shape = tuple(
            size // step if step else 1 for size, step in zip(self.shape, span, strict=True)
        )
        return Part(shape, dtype, tuple(span), zero)

    def unit(self, dim: int) -> int:
        """The weight can be cut along `dim` at the multiples of this."""
        return math.lcm(*(part.span[dim] or 1 for part in self.parts.values()))

    def resized(self, dim: int, size: int) -> Self:
        if size == self.shape[dim]:
            return self
        return dataclasses.replace(self, shape=(*self.shape[:dim], size, *self.shape[dim + 1 :]))

    def narrow(self, parts: Parts, dim: int, start: int, length: int) -> tuple[Self, Parts]:
        """Views of a slice. `start` and `length` are multiples of `unit(dim)`."""
        views = {
            name: parts[name].narrow(dim, start // part.span[dim], length // part.span[dim])
            for name, part in self.parts.items()
            if part.span[dim]
        }
        return self.resized(dim, length), parts | views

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
        return {"version": self.VERSION, **fields, **described}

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
            kind = _imported(*_STACK) if "matrix" in fields else _implementation(fields["format"])
            return kind(**fields)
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
    """How `format` stores a weight whose inputs run along `input_dim`.

    `group_size=None` takes the format's default. `options` are the keywords of its `create`.
    """
    create = _implementation(format).create
    known = inspect.signature(create).parameters.keys() - {"format", "shape", "dtype", "input_dim"}
    require_known(options, known, format, "option")
    input_dim %= max(1, len(shape))
    return create(
        format, tuple(shape), dtype, input_dim=input_dim, group_size=group_size, **options
    )


def device_of(parts: Parts) -> torch.device:
    return next(iter(parts.values())).device


def _implementation(format: object) -> type[Packing]:
    if not isinstance(format, str) or format not in FORMATS:
        raise unknown_name("format", format, FORMATS, "weights")
    return _imported(*FORMATS[format])


def _imported(module: str, name: str) -> type[Packing]:
    implementation: type[Packing] = getattr(importlib.import_module(module), name)
    return implementation
