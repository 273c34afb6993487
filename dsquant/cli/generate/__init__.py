"""Continue a prompt with a quantized model: in memory, or from NVMe if the config says so."""

import argparse
from pathlib import Path

from dsquant.cli.arguments import add_model_arguments, at_least


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, "as for quantize, or none; default: as saved, or else int4")
    add = parser.add_argument
    add("--prompt", required=True, help="the text to continue")
    add("--chat", action="store_true", help="answer the prompt, through the model's chat template")
    add("--adapter", type=Path, metavar="DIR", help="adapters in peft's format")
    add("--deepspeed_config", type=Path, metavar="JSON", help="run under ZeRO-3, and its offload")
    add("--max-new-tokens", type=at_least(1), default=64, metavar="N", help="at most (64)")
    add("--temperature", type=at_least(0, float), default=0.0, help="0, the default, is greedy")
    add("--seed", type=at_least(0), default=0, help="for sampling (0)")


def run(arguments: argparse.Namespace) -> None:
    from dsquant.cli.generate import command  # a slow import, which --help does not need

    command.run(arguments)
