"""The set-ups that a plan compares."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from dsquant.config import unknown_name
from dsquant.errors import ConfigError

Offload = Literal["cpu", "nvme"] | None


class SetUp(NamedTuple):
    engine: Literal["zero1", "zero2", "zero3", "fsdp2"]
    bits: int = 8
    bf16_master: bool = False
    optimizer_on: Offload = None
    weights_on: Offload = None
    frozen: str | None = None  # the format of the weights under LoRA

    @property
    def name(self) -> str:
        if self.frozen:
            words = [self.engine, "lora", self.frozen, self.weights_on]
        else:
            words = [self.engine, f"{self.bits}bit", self.optimizer_on]
            words += [self.weights_on and "all", "bf16master" if self.bf16_master else None]
        return "-".join(filter(None, words))

    @property
    def suffix(self) -> str:
        """Of its config file."""
        return ".yaml" if self.engine == "fsdp2" else ".json"


# From the fastest and most exact to the smallest. Within a tier, the least traffic comes first.
_FULL_TIERS: Sequence[Sequence[SetUp]] = (
    (SetUp("zero2"), SetUp("zero1"), SetUp("zero3"), SetUp("fsdp2")),
    (
        SetUp("zero2", bf16_master=True),
        SetUp("zero3", bf16_master=True),
        SetUp("fsdp2", bf16_master=True),
    ),
    (
        SetUp("zero2", optimizer_on="cpu"),
        SetUp("zero3", optimizer_on="cpu"),
        SetUp("zero3", optimizer_on="cpu", weights_on="cpu"),
        SetUp("fsdp2", optimizer_on="cpu", weights_on="cpu"),
    ),
    (SetUp("zero3", bf16_master=True, optimizer_on="cpu"),),
    (SetUp("zero3", optimizer_on="nvme"), SetUp("zero3", optimizer_on="nvme", weights_on="nvme")),
    (SetUp("zero3", bf16_master=True, optimizer_on="nvme"),),
)
_LORA_TIERS: Sequence[Sequence[SetUp]] = (
    (SetUp("zero2"), SetUp("zero3"), SetUp("fsdp2")),
    (SetUp("zero3", weights_on="cpu"),),
    (SetUp("zero3", weights_on="nvme"),),
)


def _best_first() -> Iterator[SetUp]:
    for tier in _FULL_TIERS:
        yield from (setup._replace(bits=bits) for bits in (8, 4, 32) for setup in tier)
    for alike in _LORA_TIERS:
        yield from (setup._replace(frozen=name) for name in ("int8", "int4") for setup in alike)


ALL = {setup.name: setup for setup in _best_first()}


def select(only: Sequence[str]) -> list[SetUp]:
    """The set-up of that name, or those whose names have all these words; the best first."""
    if len(only) == 1 and only[0].lower() in ALL:
        return [ALL[only[0].lower()]]
    words = {word for text in only for word in text.lower().split("-")}
    known = {word for name in ALL for word in name.split("-")}
    for word in sorted(words - known):
        raise unknown_name("word", word, known, "--only")
    found = [setup for name, setup in ALL.items() if words <= set(name.split("-"))]
    if not found:
        raise ConfigError(f"--only: no set-up has all of {', '.join(sorted(words))} in its name")
    return found
