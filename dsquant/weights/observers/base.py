"""What all observers share."""

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist

from dsquant.config import parse, require_known
from dsquant.errors import ConfigError
from dsquant.weights.observers.granularity import Granularity
from dsquant.weights.observers.grid import Grid, MappingType, Range, ZeroPointDomain


class Factory(functools.partial["Observer"]):
    """Makes a fresh observer on each call."""

    def with_args(self, *args: Any, **kwargs: Any) -> "Factory":
        return Factory(self.func, *self.args, *args, **{**self.keywords, **kwargs})


class Observer(torch.nn.Module, ABC):
    """Passes its input on unchanged, and gives the parameters that would quantize what it saw.

    Args:
        mapping_type: `ASYMMETRIC` by default.
        target_dtype: an integer type, such as `torch.int4`, or a float8 type; `torch.uint8`.
        granularity: `PerTensor()` by default.
        settings: `quant_min`, `quant_max`, `eps`, `scale_dtype`, `zero_point_dtype`,
            `preserve_zero`, `zero_point_domain` and `keepdim`.
    """

    learns: ClassVar[bool] = True  # whether its result depends on its inputs
    uses_importance: ClassVar[bool] = False
    _schema: ClassVar[type[Grid]] = Grid

    def __init__(
        self,
        mapping_type: MappingType | str | None = None,
        target_dtype: torch.dtype | None = None,
        granularity: Granularity | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        require_known(settings, self._schema.model_fields, self._name, "argument")
        first = dict(mapping_type=mapping_type, target_dtype=target_dtype, granularity=granularity)
        self._given = {key: value for key, value in first.items() if value is not None} | settings
        self.settings = parse(self._schema, self._given, self._name)

    @classmethod
    def with_args(cls, *args: Any, **kwargs: Any) -> Factory:
        return Factory(cls, *args, **kwargs)

    def fresh(self, **defaults: Any) -> Self:
        """A copy that has seen nothing, with `defaults` for the arguments that were not given."""
        twin = copy.deepcopy(self)
        twin.settings = parse(self._schema, defaults | self._given, self._name)
        twin.reset()
        return twin

    @abstractmethod
    def forward(self, input: torch.Tensor, importance: torch.Tensor | None = None) -> torch.Tensor:
        """`importance` broadcasts against `input`, and weighs each element's squared error."""

    @abstractmethod
    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Each block's scale and zero point. Domain `NONE` has no zero point."""

    @abstractmethod
    def calculate_range(self) -> Range:
        """The values of each block's first and last code, in float32 or wider."""

    @abstractmethod
    def reset(self) -> None:
        """Forget what was seen."""

    @abstractmethod
    def all_reduce(self, group: dist.ProcessGroup | None = None) -> None:
        """Give each rank of `group` what all have seen. All must call it, with data or without."""

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self._given.items())

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _typed(
        self, scale: torch.Tensor, zero: torch.Tensor, scale_dtype: torch.dtype, zero_dtype: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """In the dtypes of the settings, or else in those given."""
        grid = self.settings
        scale = scale.to(grid.scale_dtype or scale_dtype, copy=True)
        if not (scale.double().isfinite() & (scale.double() > 0)).all():
            raise ConfigError(f"{self._name}: each scale must be above 0 and fit {scale.dtype}")
        if grid.zero_point_domain is ZeroPointDomain.NONE:
            return scale, None
        typed = zero.to(grid.zero_point_dtype or zero_dtype, copy=True)
        exact = grid.zero_point_domain is ZeroPointDomain.INT
        if not typed.double().isfinite().all() or (exact and (typed.double() != zero).any()):
            raise ConfigError(
                f"{self._name}: {typed.dtype} cannot hold the zero points; set zero_point_dtype"
            )
        return scale, typed

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Follow a model to its device, but not to its dtype, which would round the statistics."""
        super()._apply(lambda tensor: tensor.to(fn(tensor.new_empty(0)).device), recurse)
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Shapes and dtypes come from the data, so a fresh observer takes the saved ones."""
        for name, buffer in list(self.named_buffers(recurse=False)):
            if torch.is_tensor(saved := state_dict.get(prefix + name)):
                setattr(self, name, torch.empty_like(saved, device=buffer.device))
        super()._load_from_state_dict(state_dict, prefix, *args)
