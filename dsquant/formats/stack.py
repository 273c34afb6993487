"""The experts of one projection: a 3-D weight whose matrices are each stored in one format."""

import dataclasses
import functools
from typing import Any, Self

from dsquant.errors import ConfigError
from dsquant.formats.packing import IntegerGrid, Packing, Part, Parts


@dataclasses.dataclass(frozen=True)
class StackPacking(Packing):
    """`matrix`'s parts, each with a leading dimension for the experts.

    `shape` is the parameter's: [experts, outputs, inputs], or if `transposed`, [experts, inputs,
    outputs]. An expert is stored as [outputs, inputs] either way, like a Linear's weight.
    """

    KERNELS = "stacks"
    VERSION = 2

    matrix: Packing
    transposed: bool

    @classmethod
    def create(cls, matrix: Packing, experts: int, transposed: bool) -> Self:
        shape = matrix.shape[::-1] if transposed else matrix.shape
        return cls(matrix.format, (experts, *shape), matrix.dtype, matrix, transposed)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.matrix, Packing):  # as `to_dict` describes it
            object.__setattr__(self, "matrix", Packing.from_dict(self.matrix, "its matrix"))
        matrix = self.matrix
        shape = self.shape[:0:-1] if self.transposed else self.shape[1:]
        fits = (self.format, shape, self.dtype) == (matrix.format, matrix.shape, matrix.dtype)
        if not fits or len(shape) != 2 or type(self.transposed) is not bool:
            raise ConfigError(f"{self} is not a stack of its matrix")

    def __getattr__(self, name: str) -> Any:
        """The format's settings, such as `group_size`."""
        matrix = vars(self).get("matrix")
        if name not in getattr(matrix, "__dataclass_fields__", ()):
            raise AttributeError(name)
        return getattr(matrix, name)

    @functools.cached_property
    def parts(self) -> dict[str, Part]:
        return {
            name: part._replace(shape=(self.shape[0], *part.shape), span=(1, *self.shape[1:]))
            for name, part in self.matrix.parts.items()
        }

    @property
    def integer_grid(self) -> IntegerGrid | None:
        return self.matrix.integer_grid

    def expert(self, parts: Parts, index: int) -> Parts:
        """Views of one expert's parts, as `matrix` describes them."""
        return {name: part[index] for name, part in parts.items()}

    def resized(self, dim: int, size: int) -> Self:
        if dim == 0:
            return super().resized(dim, size)
        matrix = self.matrix.resized(2 - dim if self.transposed else dim - 1, size)
        return self.create(matrix, self.shape[0], self.transposed)

    def narrow(self, parts: Parts, dim: int, start: int, length: int) -> tuple[Self, Parts]:
        """Only whole experts can be cut off: any other dimension is one `unit`."""
        return super().narrow(parts, dim, start, length) if dim == 0 else (self, parts)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"matrix": self.matrix.to_dict()}
