"""A plan as text, and as JSON."""

import json
import shlex
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from dsquant.cli.plan.estimate import KINDS, PLACES, Estimate, Machine
from dsquant.cli.plan.job import Job
from dsquant.optim.memory import format_bytes

_NAMES = {"gpu": "GPU", "host": "host", "disk": "disk"}
_FLAGS = {"host": "--host-memory", "disk": "--disk"}
_NEVER_COUNTED = "the CUDA context, the allocator's slack, data and checkpoints"
_OF_A_PASS = (
    "activations and logits, communication buckets, weights that are gathered ahead or kept for "
    "the backward pass"
)


class Plan(NamedTuple):
    source: str
    job: Job
    machine: Machine
    estimates: list[Estimate]
    unavailable: dict[str, str]  # why, by the set-up's name
    chosen: Estimate | None

    @property
    def parameters(self) -> int:
        return sum(weight.numel for weight in self.job.model.weights)

    @property
    def left_out(self) -> str:
        return _NEVER_COUNTED if self.job.batch.length else f"{_OF_A_PASS}, {_NEVER_COUNTED}"


def config_text(estimate: Estimate) -> str:
    if estimate.setup.suffix == ".yaml":
        return yaml.safe_dump(estimate.config, sort_keys=False)
    return json.dumps(estimate.config, indent=2) + "\n"


def as_json(plan: Plan) -> str:
    setups = {
        each.setup.name: {
            **{place: {kind: each.held[place, kind] for kind in KINDS} for place in PLACES},
            "in_a_pass": each.in_a_pass,
            "gpu_peak": each.total("gpu"),
            "fits": each.fits,
            "loading": each.loading,
            "loads": not each.too_small_to_load,
            "config": each.config,
        }
        for each in plan.estimates
    }
    fields = {
        "parameters": plan.parameters,
        "recommended": plan.chosen and plan.chosen.setup.name,
        "setups": setups,
        "unavailable": plan.unavailable,
        "left_out": plan.left_out,
    }
    return json.dumps(fields, indent=2)


def as_text(plan: Plan, output: Path | None) -> str:
    rows = [
        [each.setup.name, *(_size(each.total(place)) for place in PLACES), _verdict(each)]
        for each in plan.estimates
    ]
    paragraphs = [
        _heading(plan),
        _table([["Set-up", "Each GPU", "Host", "Disk", "Fits"], *rows]),
        "\n".join(textwrap.fill(note, 100, break_on_hyphens=False) for note in _notes(plan)),
    ]
    if plan.chosen:
        paragraphs += [_breakdown(plan.chosen), "\n".join(_next_steps(plan, plan.chosen, output))]
    else:
        least = min(plan.estimates, key=lambda each: (each.total("gpu"), each.total("host")))
        paragraphs.append(
            f"Nothing fits{', so no config was written' if output else ''}. {least.setup.name} "
            f"takes the least of each GPU, {_size(least.total('gpu'))} ({_verdict(least)})."
        )
    return "\n\n".join(paragraphs)


def _size(size: int | None) -> str:
    return format_bytes(size) if size else "-"


def _table(rows: Sequence[Sequence[str]]) -> str:
    """Figures are set right, between a name and a remark."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), remark]).rstrip()
        for name, *figures, remark in rows
    )


def _heading(plan: Plan) -> str:
    job, machine = plan.job, plan.machine
    sizes = {"of host memory": machine.host, "of disk": machine.disk}
    has = [f"{machine.gpus_per_node} GPU(s) of {_size(machine.gpu)}"]
    has += [f"{_size(size)} {what}" for what, size in sizes.items() if size]
    return (
        f"{plan.source}: {job.model.kind}, {plan.parameters:,} parameters; {job.optimizer}, bf16\n"
        f"{job.ranks // machine.gpus_per_node} node(s), each with {', '.join(has)}"
    )


def _verdict(estimate: Estimate) -> str:
    if estimate.too_small:
        return f"no: {', '.join(_NAMES[place] for place in estimate.too_small)}"
    if estimate.unknown:
        return f"give {' and '.join(_FLAGS[place] for place in estimate.unknown)}"
    return "yes*" if estimate.too_small_to_load else "yes"


def _notes(plan: Plan) -> Iterator[str]:
    yield "Host and disk are those of one node."
    yield (
        f"Left out: {plan.left_out}. For those, {format_bytes(plan.machine.headroom)} of each GPU "
        "(--headroom) and a tenth of host memory are kept free."
    )
    if not plan.job.batch.length:
        yield "Activations may need more. Give --sequence-length to have them counted."
    if any(each.fits and each.too_small_to_load for each in plan.estimates):
        yield (
            "* Only in a script of your own. With this set-up `dsquant train` first loads the "
            "whole model on every rank, which does not fit."
        )
    for reason in dict.fromkeys(plan.unavailable.values()):
        names = [name for name, why in plan.unavailable.items() if why == reason]
        yield f"Not planned: {', '.join(names)}: {reason}"


def _breakdown(chosen: Estimate) -> str:
    rows = [[kind, *(_size(chosen.held[place, kind]) for place in PLACES), ""] for kind in KINDS]
    for kind, size in chosen.in_a_pass.items():
        remark = "in a pass, in place of the three rows above" * (kind == "activations")
        rows.append([kind, _size(size), "-", "-", remark])
    if chosen.loading:
        remark = "earlier, in `dsquant train`"
        rows.append(["loading", *(_size(chosen.loading.get(place)) for place in PLACES), remark])
    mark = "*" if chosen.too_small_to_load else ""
    heading = [f"Recommended: {chosen.setup.name}{mark}", "Each GPU", "Host", "Disk", ""]
    return _table([heading, *rows])


def _next_steps(plan: Plan, chosen: Estimate, output: Path | None) -> Iterator[str]:
    setup, job = chosen.setup, plan.job
    if setup.frozen:
        yield f"This trains adapters of rank {job.lora_rank}, over frozen weights."
    if output is None:
        yield f"Add --output config{setup.suffix} to write its config."
        return
    yield f"Wrote {output}."
    flag = "--config" if setup.engine == "fsdp2" else "--deepspeed_config"
    config = f"{flag} {shlex.quote(str(output))}"
    if disk := chosen.total("disk"):
        yield f"Check each node:  dsquant doctor {config} --swap-size {-(-disk // 10**6)}MB"
    if not job.model.is_causal:
        yield "It is for a script of your own: `dsquant train` takes causal language models only."
    elif not chosen.too_small_to_load:
        per_node = plan.machine.gpus_per_node
        nodes = f" --nnodes {job.ranks // per_node} --rdzv_backend c10d --rdzv_endpoint HOST"
        launcher = f"torchrun{nodes * (job.ranks > per_node)} --nproc_per_node {per_node} -m "
        model = "MODEL" if Path(plan.source).is_file() else shlex.quote(plan.source)
        yield (
            f"Train:  {launcher * (job.ranks > 1)}dsquant train {config} --model {model} "
            "--data FILE"
            + f" --sequence-length {job.batch.length}" * bool(job.batch.length)
            + " --gradient-checkpointing" * job.batch.checkpointing
        )
