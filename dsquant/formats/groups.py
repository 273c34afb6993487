"""What the integer and table formats share: codes of 4 or 8 bits, in groups with a scale."""

import abc
import dataclasses
import math

from dsquant.errors import ConfigError, WidthError
from dsquant.formats.packing import Packing

DEFAULT_GROUP_SIZE = 64
_SMALLEST_DEFAULT = 16  # below it, the scales take as much as 4-bit codes


@dataclasses.dataclass(frozen=True)
class GroupedPacking(Packing):
    """At 4 bits, an even element of the last dimension is the high half of its byte."""

    group_size: int
    group_dim: int

    @staticmethod
    def groups(
        shape: tuple[int, ...], input_dim: int, size: int | None, dim: int | None
    ) -> tuple[int, int]:
        """`group_size` and `group_dim`. The default size shrinks to divide the width."""
        dim, width = input_dim if dim is None else dim, 0
        if type(dim) is int and -len(shape) <= dim < len(shape):
            dim, width = dim % len(shape), shape[dim]
        default = max(math.gcd(DEFAULT_GROUP_SIZE, width), _SMALLEST_DEFAULT)
        return default if size is None else size, dim

    def __post_init__(self) -> None:
        super().__post_init__()
        size, dim = self.group_size, self.group_dim
        if type(size) is not int or size < 1:
            raise ConfigError(f"group_size={size!r}: should be a positive integer")
        if type(dim) is not int or not 0 <= dim < len(self.shape):
            raise ConfigError(f"group_dim={dim!r}: should be a dimension of shape {self.shape}")
        if self.shape[dim] % size:
            raise WidthError(
                f"group_size={size} does not divide dimension {dim} of shape {self.shape}; "
                f"{math.gcd(size, self.shape[dim])} would"
            )
        if self.bits == 4 and self.shape[-1] % 2:
            raise WidthError(
                f"{self.format} packs pairs, so shape {self.shape} must end in an even size"
            )

    @property
    @abc.abstractmethod
    def bits(self) -> int: ...

    @property
    def folded(self) -> tuple[int, int, int]:
        """The shape as (outer, group_size, inner), where a group is `[i, :, j]`."""
        split, size = self.group_dim + 1, self.group_size
        return math.prod(self.shape[:split]) // size, size, math.prod(self.shape[split:])
