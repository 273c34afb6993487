"""Save a model with quantized weights, reading it one tensor at a time."""

import argparse
from pathlib import Path

from dsquant.cli.arguments import add_data_arguments, add_model_arguments, at_least


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(
        parser, "int4 (the default), int8, int4_zp, int8_zp, nf4, fp8, mxfp4, nvfp4"
    )
    add = parser.add_argument
    add("--output", type=Path, required=True, metavar="DIR", help="a folder that holds no model")
    add("--config", type=Path, metavar="YAML", help="the weights' settings; arguments replace them")
    add("--include", nargs="+", metavar="PATTERN", help="default: all linear layers but the head")
    add("--exclude", nargs="+", metavar="PATTERN", help="layers to leave as they are")
    add("--observer", choices=("minmax", "mse"), help="default: minmax, or mse with --data")
    add = parser.add_argument_group("calibration").add_argument
    add_data_arguments(add)
    add("--tokens", type=at_least(1), default=4096, metavar="N", help="how many to run (4096)")


def run(arguments: argparse.Namespace) -> None:
    from dsquant.cli.quantize import command  # a slow import, which --help does not need

    command.run(arguments)
