"""The `dsquant` command."""

import argparse
import sys
from collections.abc import Sequence

import dsquant
from dsquant import hf
from dsquant.cli import convert, doctor, export, generate, plan, quantize, train
from dsquant.errors import DSQuantError


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="dsquant", description=dsquant.__doc__)
    parser.add_argument("--version", action="version", version=dsquant.__version__)
    # DeepSpeed's launcher puts this before the command.
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (train, generate, quantize, export, convert, plan, doctor):
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        command.add_arguments(subparser)
        subparser.set_defaults(command=name, run=command.run)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    try:
        if arguments.command not in ("convert", "doctor"):
            hf.require_transformers(f"dsquant {arguments.command}")
        return arguments.run(arguments) or 0
    except DSQuantError as error:
        print(f"dsquant: error: {error}", file=sys.stderr)
        return 2
