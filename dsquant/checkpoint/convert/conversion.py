"""The options of a conversion, and the plan that a converter makes from them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from dsquant.errors import ConfigError


@dataclass(frozen=True)
class ConvertOptions:
    """The command's options; see `dsquant convert --help`. None keeps what the input has."""

    bits: tuple[int, ...] | None = None
    optimizer: str | None = None
    world_size: int | None = None
    stage: int | None = None
    deepspeed_config: Path | None = None
    universal: bool = False
    wrapper: str | None = None

    def refuse(self, names: Collection[str], reason: str) -> None:
        """An option that would have no effect is an error."""
        for name in names:
            if getattr(self, name):
                flag = name if name == "deepspeed_config" else name.replace("_", "-")
                raise ConfigError(f"--{flag} does not apply: {reason}")


@dataclass(frozen=True)
class Plan:
    """A conversion whose input has been checked, and of which nothing is written yet."""

    before: str
    after: str
    replaced: Collection[str]  # the input folder's entries that `write` replaces
    size: int  # the most bytes that `write` leaves
    scratch: int  # further bytes that it needs while it runs
    write: Callable[[Path], None]
