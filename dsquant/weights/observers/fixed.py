"""An observer that is told its parameters."""

from typing import Any, Self

import torch
import torch.distributed as dist

from dsquant.errors import ConfigError
from dsquant.weights.observers.base import Observer
from dsquant.weights.observers.grid import Range, ZeroPointDomain


class FixedObserver(Observer):
    """Gives `scale` (1) and `zero_point` (0), whatever it sees: one of each, or one a block."""

    learns = False
    scale: torch.Tensor
    zero_point: torch.Tensor

    def __init__(
        self,
        *args: Any,
        scale: torch.Tensor | float | None = None,
        zero_point: torch.Tensor | float | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(*args, **settings)
        self.set_qparams(torch.ones(1) if scale is None else scale, zero_point)

    def set_qparams(
        self, scale: torch.Tensor | float, zero_point: torch.Tensor | float | None = None
    ) -> None:
        try:
            scales = torch.as_tensor(scale).detach()
            scales = scales if scales.is_floating_point() else scales.float()
            zero = torch.zeros_like(scales) if zero_point is None else zero_point
            zeros = torch.as_tensor(zero, device=scales.device).detach()
            scales, zeros = torch.broadcast_tensors(scales, zeros)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ConfigError(
                f"{self._name}: scale and zero_point should be numbers of one shape: {error}"
            ) from None
        self._typed(scales, zeros, scales.dtype, zeros.dtype)
        self.register_buffer("scale", scales.clone(memory_format=torch.contiguous_format))
        self.register_buffer("zero_point", zeros.clone(memory_format=torch.contiguous_format))

    def fresh(self, **defaults: Any) -> Self:
        defaults.pop("zero_point_domain", None)  # it would change what the zero point means
        return super().fresh(**defaults)

    def forward(self, input: torch.Tensor, importance: torch.Tensor | None = None) -> torch.Tensor:
        return input

    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        return self._typed(self.scale, self.zero_point, self.scale.dtype, self.zero_point.dtype)

    def calculate_range(self) -> Range:
        has_zero = self.settings.zero_point_domain is not ZeroPointDomain.NONE
        scale = self.calculate_qparams()[0].float()
        return self.settings.ends(scale, self.zero_point.float() * has_zero)

    def reset(self) -> None:
        """It keeps no statistics."""

    def all_reduce(self, group: dist.ProcessGroup | None = None) -> None:
        """It keeps no statistics."""
