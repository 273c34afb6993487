"""A set-up's bytes on a given machine, and whether they fit."""

from collections import Counter
from typing import Any, NamedTuple, get_args

from dsquant.cli.plan import fsdp, zero
from dsquant.cli.plan.job import BF16, FP32, Bytes, Job, Kind, Place, frozen_bytes
from dsquant.cli.plan.setups import SetUp

PLACES: tuple[Place, ...] = get_args(Place)
KINDS: tuple[Kind, ...] = get_args(Kind)
_HOST_SHARE = 0.9  # the rest is for the system and the processes themselves


class Machine(NamedTuple):
    """Host memory and disk are those of one node, and None where the user did not say."""

    gpus_per_node: int
    gpu: int
    host: int | None
    disk: int | None
    headroom: int  # of each GPU, for what the plan leaves out

    def room(self, place: Place) -> int | None:
        host = self.host and int(self.host * _HOST_SHARE)
        return {"gpu": self.gpu - self.headroom, "host": host, "disk": self.disk}[place]


class Estimate(NamedTuple):
    """Bytes on one GPU, and in one node's memory and on its disk."""

    setup: SetUp
    config: dict[str, Any]
    held: Bytes  # in the optimizer's step
    in_a_pass: dict[str, int]  # on the GPU, beside weights and state; empty without a length
    loading: dict[Place, int]  # while `dsquant train` starts
    too_small: list[Place]
    unknown: list[Place]  # needed, and of a size that was not given
    too_small_to_load: list[Place]

    @property
    def fits(self) -> bool:
        return not (self.too_small or self.unknown)

    def total(self, place: Place) -> int:
        return _total(self.held, self.in_a_pass, place)


def estimate(job: Job, setup: SetUp, machine: Machine) -> Estimate:
    engine = fsdp if setup.engine == "fsdp2" else zero
    held: Bytes = Counter()
    for (place, kind), size in engine.training(job, setup).items():
        held[place, kind] = size * (1 if place == "gpu" else machine.gpus_per_node)
    in_a_pass = {}
    if job.batch.length:
        peak = job.model.under_lora if setup.frozen else job.model.in_full
        in_a_pass = {**peak._asdict(), "engine": engine.in_a_pass(job, setup, held)}
    needed = {place: size for place in PLACES if (size := _total(held, in_a_pass, place))}
    loading = _loading(job, setup, machine)
    return Estimate(
        setup,
        engine.config(job, setup),
        held,
        in_a_pass,
        loading,
        too_small=_exceeded(needed, machine),
        unknown=[place for place in needed if machine.room(place) is None],
        too_small_to_load=_exceeded(loading, machine._replace(headroom=0)),
    )


def recommend(estimates: list[Estimate]) -> Estimate | None:
    """The first that fits; if there is a choice, one that `dsquant train` can also load."""
    fitting = [each for each in estimates if each.fits]
    return min(fitting, key=lambda each: bool(each.too_small_to_load), default=None)


def _total(held: Bytes, in_a_pass: dict[str, int], place: Place) -> int:
    """The larger of the step and the backward pass."""
    always = held[place, "weights"] + held[place, "state"]
    return max(
        sum(held[place, kind] for kind in KINDS),
        always + sum(in_a_pass.values()) * (place == "gpu"),
    )


def _exceeded(needed: dict[Place, int], machine: Machine) -> list[Place]:
    rooms = {place: machine.room(place) for place in needed}
    return [place for place, room in rooms.items() if room is not None and needed[place] > room]


def _loading(job: Job, setup: SetUp, machine: Machine) -> dict[Place, int]:
    """Below ZeRO-3, and for LoRA under FSDP2, every rank reads the whole model."""
    if setup.engine == "zero3" or (setup.engine == "fsdp2" and not setup.frozen):
        return {}
    if setup.frozen:
        return {
            "host": sum(frozen_bytes(*pair) for pair in job.frozen(setup)) * machine.gpus_per_node
        }
    parameters = sum(weight.numel for weight in job.model.weights)
    return {"gpu": BF16 * parameters, "host": FP32 * parameters * machine.gpus_per_node}
