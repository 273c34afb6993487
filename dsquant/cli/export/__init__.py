"""Write a model, with or without its adapters, for transformers and inference servers."""

import argparse
from pathlib import Path

from dsquant.cli.arguments import add_data_arguments, at_least


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a hub name or a folder")
    add("--adapter", type=Path, metavar="DIR", help="LoRA adapters, in peft's format")
    add("--to", required=True, choices=("bf16", "compressed-tensors"))
    add("--output", type=Path, required=True, metavar="DIR", help="a folder that holds no model")
    add("--no-merge", dest="merge", action="store_false", help="put the adapters beside the model")
    add = parser.add_argument_group("compressed-tensors").add_argument
    add("--format", help="int8_zp, int4_zp or mxfp4; default: the packed bytes, or else int8_zp")
    add("--group-size", type=at_least(1), metavar="N", help="32, 64 or 128 (64)")
    add("--symmetric", action=argparse.BooleanOptionalAction, help="store no zero points")
    add("--exclude", nargs="+", metavar="PATTERN", help="layers to leave in floats")
    add = parser.add_argument_group("measuring, and calibrating --format").add_argument
    add_data_arguments(add)
    add("--tokens", type=at_least(2), default=4096, metavar="N", help="for each of the two (4096)")


def run(arguments: argparse.Namespace) -> None:
    from dsquant.cli.export import command  # a slow import, which --help does not need

    command.run(arguments)
