"""Say what each set-up takes in memory and on disk, which ones fit, and write the best's config."""

import argparse
from pathlib import Path

from dsquant.cli.arguments import at_least, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a hub name, a folder or a config.json; no weight is read")
    add("--output", type=Path, metavar="FILE", help="a new .json for DeepSpeed, or .yaml for FSDP2")
    add("--json", action="store_true", help="print every figure and config as JSON")
    add = parser.add_argument_group("the machines; a SIZE is 80GB, 1.5T or 81559MiB").add_argument
    add("--gpus", type=at_least(1), default=1, metavar="N", help="on all nodes together (1)")
    add("--nodes", type=at_least(1), default=1, metavar="N", help="with as many GPUs each (1)")
    add("--gpu-memory", type=size, required=True, metavar="SIZE", help="of each GPU")
    add("--host-memory", type=size, metavar="SIZE", help="of each node; offload needs it")
    add("--disk", type=size, metavar="SIZE", help="free on each node's NVMe")
    add("--headroom", type=size, metavar="SIZE", help="of each GPU, for what is not counted")
    add = parser.add_argument_group("the job").add_argument
    add("--only", nargs="+", default=[], metavar="WORD", help="a set-up's name, or words of names")
    add("--sequence-length", type=at_least(2), metavar="N", help="count activations and logits too")
    add("--micro-batch-size", type=at_least(1), default=1, metavar="N", help="on each GPU (1)")
    add("--gradient-checkpointing", action="store_true", help="as for train")
    add("--optimizer", choices=("AdamW", "AdEMAMix", "Muon"), default="AdamW", help="(AdamW)")
    add("--amsgrad", action="store_true", help="AdamW also keeps its second moment's maximum")
    add("--lora-rank", type=at_least(1), default=16, metavar="N", help="of the adapters (16)")
    add("--nvme-path", default="nvme", metavar="DIR", help="the swap folder in the config (nvme)")


def run(arguments: argparse.Namespace) -> int:
    from dsquant.cli.plan import command  # takes seconds, which --help should not

    return command.run(arguments)
