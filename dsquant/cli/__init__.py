"""The `dsquant` command."""

import argparse
import sys
from collections.abc import Sequence

import dsquant
from dsquant.cli import convert, generate, quantize, train
from dsquant.errors import DSQuantError


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="dsquant", description=dsquant.__doc__)
    parser.add_argument("--version", action="version", version=dsquant.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (train, generate, quantize, convert):
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    try:
        arguments.run(arguments)
    except DSQuantError as error:
        print(f"dsquant: error: {error}", file=sys.stderr)
        return 2
    return 0
