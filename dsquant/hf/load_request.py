"""What `load_model` is asked to quantize, beside what the checkpoint holds packed already."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from dsquant.errors import ConfigError
from dsquant.formats.packing import Packing
from dsquant.weights.selection import Patterns


@dataclass(frozen=True)
class LoadRequest:
    format: str | None
    group_size: int | None
    include: Patterns
    exclude: Patterns
    options: dict[str, Any]

    @property
    def _has_settings(self) -> bool:
        return bool(self.options) or (self.group_size, self.include, self.exclude) != (None,) * 3

    def resolved(self, packed: Iterable[Packing], is_saved: bool, chooses_ranges: bool) -> Self:
        """With "auto" replaced. `is_saved` says that the checkpoint is not a plain one."""
        plain = not (self._has_settings or chooses_ranges)
        if self.format is None and not plain:
            raise ConfigError("format=None quantizes nothing, so it takes no settings for that")
        if self.format != "auto":
            return self
        if is_saved and plain:
            return replace(self, format=None)
        return replace(self, format=next((packing.format for packing in packed), "int4"))

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        """From keywords of `load_model`: these four, and the format's options."""
        named = ("format", "group_size", "include", "exclude")
        options = {k: v for k, v in arguments.items() if k not in named and v is not None}
        return cls(*map(arguments.get, named), options)  # type: ignore[arg-type, call-arg]

    def replaced_by(self, settings: Mapping[str, Any]) -> Self:
        """For a `quantization_config`, beside which no other setting may be given."""
        if self.format not in ("auto", None) or self._has_settings:
            raise ConfigError(
                "quantization_config says how to quantize, so leave out format, "
                "group_size, include, exclude and the format's options"
            )
        return self.of(settings)

    def difference(self, saved: Packing) -> str | None:
        """The first setting in which a weight that is packed already differs from the request."""
        asked = {"format": self.format, "group_size": self.group_size, **self.options}
        asked.pop("deepspeed_codes", None)  # which is not stored
        for key, value in asked.items():
            if value is not None and (found := getattr(saved, key, value)) != value:
                return f"{key} {found}, not {value}"
        return None
