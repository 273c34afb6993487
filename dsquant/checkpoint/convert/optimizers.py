"""Recognising the optimizer that saved a state, and rewriting its groups for another."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from dsquant import optim
from dsquant.checkpoint.convert.conversion import ConvertOptions
from dsquant.config import MUON_NEEDS_8_BITS
from dsquant.errors import CheckpointError, ConfigError, UnsupportedError
from dsquant.kernels.rules import Moment
from dsquant.optim.state import master_weights

Group = dict[str, Any]
Moments = tuple[Moment, ...]

COUNTERS = ("step", "noise_key")
UNCOUNTED = 1  # for an SGD, Lion or Muon without a step count; any step after the first acts alike

# Settings of other optimizers that dsquant lacks, each with the value at which it does nothing.
_NEUTRAL = {"bias_correction": True, "max_coeff": None}


class Kind(NamedTuple):
    """An update rule, with dsquant's class for it and PyTorch's, if that has one."""

    name: str
    ours: Any
    plain: Any = None
    amsgrad: bool = False

    def moments_of(self, group: Group) -> Moments:
        moments: Moments = self.ours.moments_of({**group, "amsgrad": self.amsgrad})
        return moments


ADAM = Kind("Adam(W)", optim.Adam, torch.optim.Adam)
AMSGRAD = Kind("AMSGrad", optim.Adam, torch.optim.Adam, amsgrad=True)
ADEMAMIX = Kind("AdEMAMix", optim.AdEMAMix)
LION = Kind("Lion", optim.Lion)
SGD = Kind("SGD", optim.SGD, torch.optim.SGD)
MUON = Kind("Muon", optim.Muon, torch.optim.Muon)
_BY_BETAS_AND_EPS = {(2, True): ADAM, (3, True): ADEMAMIX, (2, False): LION}


def kind_of(groups: Sequence[Group], where: str) -> Kind:
    """Judged by the groups' settings and not by the state, so that a lost moment is noticed."""
    kinds = set(map(_kind_of_group, groups))
    if kinds == {ADAM, AMSGRAD}:
        raise UnsupportedError(f"{where} has amsgrad in some groups only, and cannot be converted")
    if len(kinds) != 1 or (kind := kinds.pop()) is None:
        raise UnsupportedError(
            f"{where} is not of Adam, AdamW or AdEMAMix, nor of Lion or SGD, nor of PyTorch's or "
            f"dsquant's Muon, which are all that can be converted: "
            f"its groups have {sorted({key for g in groups for key in g})}"
        )
    return kind


def _kind_of_group(group: Group) -> Kind | None:
    if "ns_coefficients" in group:  # which other Muons lack; their momentum has another scale
        return MUON
    if group.keys() >= {"momentum", "dampening", "nesterov"}:
        return SGD
    kind = _BY_BETAS_AND_EPS.get((len(group.get("betas", ())), "eps" in group))
    return AMSGRAD if kind is ADAM and group.get("amsgrad") else kind


def check_keys(keys: Collection[str], kind: Kind, group: Group, where: str) -> None:
    needed = {moment.name for moment in kind.moments_of(group)}
    if is_ours(group) or kind not in (LION, SGD, MUON):
        needed.add("step")
    if missing := needed - set(keys):
        raise CheckpointError(f"{where} lacks {sorted(missing)}; it has {sorted(keys)}")
    optional = {*COUNTERS, master_weights.KEY} if master_bits_of(group) > 16 else set(COUNTERS)
    if extra := set(keys) - needed - optional:
        raise UnsupportedError(f"{where} holds {sorted(extra)}, which converting would drop")


def counts_steps(kind: Kind, group: Group) -> bool:
    """Whether the optimizer that loads `group` has a step count in its state."""
    return is_ours(group) or kind not in (SGD, MUON)


def whole_number(value: Any, where: str) -> int:
    number = value.item() if torch.is_tensor(value) and value.numel() == 1 else value
    if not isinstance(number, int | float) or not 0 <= number < 2**63 or number != int(number):
        raise CheckpointError(f"{where} should be a whole number, not {value!r}")
    return int(number)


def is_ours(group: Mapping[str, Any]) -> bool:
    return "bits" in group


def bits_of(group: Mapping[str, Any]) -> int:
    return int(group.get("bits", 32))


def master_bits_of(group: Mapping[str, Any]) -> int:
    return int(group.get("master_bits", 16))


@functools.cache
def defaults(kind: Kind, ours: bool) -> Group:
    """A new optimizer's group. AdamW has Adam's keys, and ignores a loaded kind of decay."""
    make = kind.ours if ours else kind.plain
    settings = {"amsgrad": True} if kind.amsgrad else {}
    return (
        _without(make([torch.zeros(0, 0)], **settings).param_groups[0], ["params"]) if make else {}
    )


def convert_groups(groups: Sequence[Group], kind: Kind, options: ConvertOptions) -> list[Group]:
    """Drop the settings that only the old optimizer reads. Keep schedulers' and engines' keys."""
    was_ours = all(map(is_ours, groups))
    ours = options.optimizer == "dsquant" if options.optimizer else was_ours or bool(options.bits)
    if kind is SGD and ours != was_ours:
        for number in (number for number, group in enumerate(groups) if not group["momentum"]):
            raise UnsupportedError(
                f"group {number} has momentum=0, at which dsquant's SGD has state and PyTorch's "
                "has none. Load the weights alone."
            )
    if not ours:
        if set(options.bits or ()) - {32}:
            raise ConfigError("--optimizer torch keeps its state in 32 bits; leave out --bits")
        if kind.plain is None:
            loss = ", and its AdamW would drop the third moment" if kind is ADEMAMIX else ""
            raise UnsupportedError(
                f"PyTorch has no {kind.name}{loss}. Use --bits 32 for float32 state."
            )
        if kind is MUON and not all(group.get("use_muon", True) for group in groups):
            raise UnsupportedError(
                "PyTorch's Muon has no groups that take AdamW's step. Use --bits 32 for float32 "
                "state."
            )
        only_ours = {*defaults(kind, True), "master_bits"} - defaults(kind, False).keys()
        return [_without(group, only_ours) for group in groups]

    bits = options.bits or [bits_of(group) if was_ours else 8 for group in groups]
    if len(bits) not in (1, len(groups)):
        raise ConfigError(
            f"--bits has {len(bits)} values, and the optimizer {len(groups)} parameter group(s)"
        )
    converted = []
    for number, group in enumerate(groups):
        for key, neutral in _NEUTRAL.items():
            if group.get(key, neutral) != neutral:
                raise UnsupportedError(f"group {number} has {key}={group[key]}; dsquant has not")
        foreign = {*defaults(kind, False), *_NEUTRAL} - defaults(kind, True).keys()
        converted.append({**_without(group, foreign), "bits": bits[number % len(bits)]})
        is_muon = kind is MUON and converted[-1].setdefault("use_muon", True)
        if is_muon and converted[-1]["bits"] == 4:
            raise ConfigError(f"--bits, group {number}: {MUON_NEEDS_8_BITS}")
    return converted


def _without(group: Group, keys: Collection[str]) -> Group:
    return {key: value for key, value in group.items() if key not in keys}


def describe(groups: Sequence[Group], kind: Kind) -> str:
    if not all(map(is_ours, groups)):
        return f"plain {kind.name}"
    bits = (moment.codec(g["bits"]).bits for g in groups for moment in kind.moments_of(g))
    return f"dsquant {kind.name} in {'/'.join(map(str, dict.fromkeys(bits)))} bits"
