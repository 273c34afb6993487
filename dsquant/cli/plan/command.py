"""`dsquant plan`, from its options to the config file."""

from argparse import Namespace
from pathlib import Path

from dsquant.cli.plan import report, setups
from dsquant.cli.plan.estimate import Machine, estimate, recommend
from dsquant.cli.plan.job import Job
from dsquant.errors import ConfigError, DSQuantError, UnsupportedError
from dsquant.hf import shapes
from dsquant.hf.activations import Pass
from dsquant.optim.memory import format_bytes

_SUFFIXES = {".json": ".json", ".yaml": ".yaml", ".yml": ".yaml"}


def run(options: Namespace) -> int:
    """The exit status: 1 if nothing fits."""
    plan = make(options)
    if options.output and plan.chosen:
        _write(options.output, report.config_text(plan.chosen))
    print(report.as_json(plan) if options.json else report.as_text(plan, options.output))
    return 0 if plan.chosen else 1


def make(options: Namespace) -> report.Plan:
    machine, candidates = _machine(options), _candidates(options)
    if options.amsgrad and options.optimizer != "AdamW":
        raise ConfigError(f"--amsgrad is for AdamW, not {options.optimizer}")
    if options.gradient_checkpointing and not options.sequence_length:
        raise ConfigError(
            "--gradient-checkpointing needs --sequence-length, to count what it saves"
        )
    batch = Pass(
        options.micro_batch_size, options.sequence_length or 0, options.gradient_checkpointing
    )
    model = shapes.read(options.model, options.lora_rank, batch if batch.length else None)
    job = Job(
        model,
        options.gpus,
        options.optimizer,
        options.lora_rank,
        options.nvme_path,
        options.amsgrad,
        batch,
    )
    estimates, unavailable = [], {}
    for setup in candidates:
        try:
            if setup.frozen and model.why_no_adapters:
                raise UnsupportedError(model.why_no_adapters)
            estimates.append(estimate(job, setup, machine))
        except DSQuantError as error:
            unavailable[setup.name] = str(error)
    if not estimates:
        raise UnsupportedError(f"{candidates[0].name}: {unavailable[candidates[0].name]}")
    return report.Plan(options.model, job, machine, estimates, unavailable, recommend(estimates))


def _machine(options: Namespace) -> Machine:
    if options.gpus % options.nodes:
        raise ConfigError(
            f"--gpus counts those of all nodes, and {options.gpus} do not divide among "
            f"{options.nodes}"
        )
    default = options.gpu_memory // (10 if options.sequence_length else 5)
    headroom = default if options.headroom is None else options.headroom
    if headroom >= options.gpu_memory:
        raise ConfigError(
            f"--headroom {format_bytes(headroom)} leaves nothing of --gpu-memory "
            f"{format_bytes(options.gpu_memory)}"
        )
    per_node = options.gpus // options.nodes
    return Machine(per_node, options.gpu_memory, options.host_memory, options.disk, headroom)


def _candidates(options: Namespace) -> list[setups.SetUp]:
    selected, output = setups.select(options.only), options.output
    if output is None:
        return selected
    if output.exists():
        raise ConfigError(f"{output} exists. Remove it, or give another --output.")
    suffix = _SUFFIXES.get(output.suffix.lower())
    if found := [setup for setup in selected if setup.suffix == suffix]:
        return found
    suffixes = " or ".join(dict.fromkeys(setup.suffix for setup in selected))
    raise ConfigError(
        f"--output {output} should end in {suffixes}: DeepSpeed's configs are JSON, and FSDP2's "
        "are YAML"
    )


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from error
