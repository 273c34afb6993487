"""Copy a ZeRO or DCP checkpoint to another world size, stage, precision or optimizer."""

import argparse
import dataclasses
from pathlib import Path

from dsquant.checkpoint.convert import output
from dsquant.checkpoint.convert.conversion import ConvertOptions, Plan
from dsquant.cli.arguments import at_least
from dsquant.errors import CheckpointError
from dsquant.utils.requirements import require


def _bits(text: str) -> tuple[int, ...]:
    if set(text.split(",")) - {"4", "8", "32"}:
        raise argparse.ArgumentTypeError(f"must be 4, 8 or 32, or a list such as 4,32, not {text}")
    return tuple(map(int, text.split(",")))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, help="a checkpoint's folder, or one whose `latest` names it")
    add("output", type=Path, help="a new folder")
    add("--bits", type=_bits, help="4, 8 or 32; or one for each parameter group, such as 4,32")
    add("--optimizer", choices=("dsquant", "torch"), help="torch serves DeepSpeed's Adam too")
    add("--dry-run", action="store_true", help="say how much disk it needs, and write nothing")
    add = parser.add_argument_group("ZeRO checkpoints").add_argument
    add("--world-size", type=at_least(1), metavar="N", help="the ranks that will resume")
    add("--stage", type=int, choices=(1, 2, 3), help="the ZeRO stage that will resume")
    add("--deepspeed_config", type=Path, metavar="JSON", help="take zero_optimization from this")
    add("--universal", action="store_true", help="export to DeepSpeed's universal format")
    add = parser.add_argument_group("DCP checkpoints").add_argument
    add("--wrapper", choices=("fsdp2", "fsdp1", "ddp"), help="what will resume; ddp if nothing")


def run(arguments: argparse.Namespace) -> None:
    names = (field.name for field in dataclasses.fields(ConvertOptions))
    options = ConvertOptions(**{name: getattr(arguments, name) for name in names})
    output.convert(arguments.input, arguments.output, options, _plan, arguments.dry_run)


def _plan(folder: Path, options: ConvertOptions) -> Plan:
    # Imported here, since each engine takes seconds to import.
    if any(folder.glob("*.distcp")) or (folder / ".metadata").exists():
        from dsquant.checkpoint.convert import dcp

        return dcp.plan(folder, options)
    if any(folder.glob("*_states.pt")) or (folder / "zero").is_dir():
        require("deepspeed", "converting a ZeRO checkpoint")
        from dsquant.checkpoint.convert import zero

        return zero.plan(folder, options)
    raise CheckpointError(
        f"{folder} holds no checkpoint: neither DeepSpeed's *_states.pt nor DCP's .metadata"
    )
