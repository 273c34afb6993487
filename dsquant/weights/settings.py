"""The arguments of `quantize_weights`, as JSON, YAML and the command line give them."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict

from dsquant.config import Integer, Steps, parse, refuse_near_miss, unknown_name
from dsquant.errors import ConfigError
from dsquant.formats.packing import Packing, packing_for
from dsquant.weights.observers.min_max import MinMaxObserver
from dsquant.weights.observers.mse import MSEObserver
from dsquant.weights.quantize import slot_packing
from dsquant.weights.slots import Slot

_OBSERVERS = {"minmax": MinMaxObserver, "mse": MSEObserver}


class WeightSettings(BaseModel):
    """Further keys are the format's own options."""

    model_config = ConfigDict(frozen=True, extra="allow")

    format: str = "int4"
    group_size: Steps | None = None
    include: str | list[str] | None = None
    exclude: str | list[str] | None = None
    experts: bool | None = None
    observer: Literal["minmax", "mse"] | None = None

    def arguments(self) -> dict[str, Any]:
        """For `quantize_weights` and `load_model`."""
        return self.model_dump() | {"observer": self.observer and _OBSERVERS[self.observer]}

    def packing(self, name: str, slot: Slot, dtype: torch.dtype | None = None) -> Packing:
        options = self.model_extra or {}
        return slot_packing(name, slot, self.format, self.group_size, dtype, **options)


class _TypedOptions(BaseModel):
    """The formats' options that need parsing, since a config may give them as text."""

    symmetric: bool = False
    deepspeed_codes: bool = False
    activations: bool = False
    group_dim: Integer | None = None


def read_weight_settings(values: Any, where: str) -> WeightSettings:
    """Checked as far as they can be without a model."""
    if not isinstance(values, Mapping):
        raise ConfigError(f"{where} should be an object of settings, not {values!r}")
    typed = parse(_TypedOptions, values, where).model_dump(exclude_unset=True)
    settings = parse(WeightSettings, {**values, **typed}, where)
    options = settings.model_extra or {}
    for key in options:
        refuse_near_miss(key, WeightSettings.model_fields, where)
        if key in ("shape", "dtype", "input_dim"):  # these come from the layer
            raise unknown_name("key", key, WeightSettings.model_fields, where)
    try:  # every group size divides an empty weight
        packing_for(
            settings.format, (0, 0), torch.float32, group_size=settings.group_size, **options
        )
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}") from None
    return settings
