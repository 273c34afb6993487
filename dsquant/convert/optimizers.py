"""Which optimizer saved a state, and how its groups read for the one that will load it."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from dsquant import optim
from dsquant.convert.request import Request
from dsquant.errors import CheckpointError, ConfigError, UnsupportedError
from dsquant.kernels.rules import Moment

Group = dict[str, Any]
Moments = tuple[Moment, ...]

ADAM: Moments = optim.Adam._moments
ADEMAMIX: Moments = optim.AdEMAMix._moments
COUNTERS = ("step", "noise_key")

# Settings of other optimizers that dsquant lacks, each with the value at which it does nothing.
_NEUTRAL = {"amsgrad": False, "bias_correction": True, "max_coeff": None}


def moments_of(groups: Sequence[Group], where: str) -> Moments:
    """The groups say what the state must hold, so a moment that was lost is noticed."""
    counts = {len(group.get("betas", ())) if "eps" in group else 0 for group in groups}
    if counts not in ({2}, {3}):
        raise UnsupportedError(
            f"{where} is not of Adam, AdamW or AdEMAMix, which are all that can be converted: "
            f"its groups have {sorted({key for group in groups for key in group})}"
        )
    return ADAM if counts == {2} else ADEMAMIX


def check_keys(keys: Collection[str], moments: Moments, where: str) -> None:
    needed = {"step", *(moment.name for moment in moments)}
    if missing := needed - set(keys):
        raise CheckpointError(f"{where} lacks {sorted(missing)}; it has {sorted(keys)}")
    if extra := set(keys) - needed - set(COUNTERS):
        raise UnsupportedError(f"{where} holds {sorted(extra)}, which converting would drop")


def whole_number(value: Any, where: str) -> int:
    number = value.item() if torch.is_tensor(value) and value.numel() == 1 else value
    if not isinstance(number, int | float) or not 0 <= number < 2**63 or number != int(number):
        raise CheckpointError(f"{where} should be a whole number, not {value!r}")
    return int(number)


def is_ours(group: Mapping[str, Any]) -> bool:
    return "bits" in group


def bits_of(group: Mapping[str, Any]) -> int:
    return int(group.get("bits", 32))


@functools.cache
def defaults(ours: bool) -> Group:
    """A new Adam's group. AdamW has the same keys, and ignores a loaded kind of decay."""
    return dict((optim.Adam if ours else torch.optim.Adam)([torch.zeros(0)]).defaults)


def convert_groups(groups: Sequence[Group], moments: Moments, request: Request) -> list[Group]:
    """Settings that only the old optimizer reads go; those of schedulers and engines stay."""
    was_ours = all(map(is_ours, groups))
    ours = request.optimizer == "dsquant" if request.optimizer else was_ours or bool(request.bits)
    if not ours:
        if set(request.bits or ()) - {32}:
            raise ConfigError("--optimizer torch keeps its state in 32 bits; leave out --bits")
        if moments != ADAM:
            raise UnsupportedError(
                "PyTorch has no AdEMAMix, and its AdamW would drop the third moment. "
                "Use --bits 32 for float32 state."
            )
        return [_without(group, defaults(True).keys() - defaults(False)) for group in groups]

    bits = request.bits or [bits_of(group) if was_ours else 8 for group in groups]
    if len(bits) not in (1, len(groups)):
        raise ConfigError(
            f"--bits has {len(bits)} values, and the optimizer {len(groups)} parameter group(s)"
        )
    converted = []
    for number, group in enumerate(groups):
        for key, neutral in _NEUTRAL.items():
            if group.get(key, neutral) != neutral:
                raise UnsupportedError(f"group {number} has {key}={group[key]}; dsquant has not")
        foreign = {*defaults(False), *_NEUTRAL} - defaults(True).keys()
        converted.append({**_without(group, foreign), "bits": bits[number % len(bits)]})
    return converted


def _without(group: Group, keys: Collection[str]) -> Group:
    return {key: value for key, value in group.items() if key not in keys}


def describe(groups: Sequence[Group], moments: Moments) -> str:
    name = "Adam(W)" if moments == ADAM else "AdEMAMix"
    if not all(map(is_ours, groups)):
        return f"plain {name}"
    return f"dsquant {name} in {'/'.join(dict.fromkeys(str(g['bits']) for g in groups))} bits"
