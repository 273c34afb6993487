"""Check versions, the compiler, the kernels and what NVMe needs, and name each cure."""

import argparse
from pathlib import Path

from dsquant.cli.arguments import size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--deepspeed_config", type=Path, metavar="JSON", help="check its NVMe folders and buffers")
    add("--swap-folder", type=Path, nargs="+", default=[], metavar="DIR", help="or check these")
    add("--swap-size", type=size, metavar="SIZE", help="free space that they need, such as 500GB")


def run(arguments: argparse.Namespace) -> int:
    from dsquant.cli.doctor import command

    return command.run(arguments)
