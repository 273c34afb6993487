"""Train a language model on text or chats. With no arguments: a small Llama, for about a minute."""

import argparse
from pathlib import Path

from dsquant.cli.arguments import at_least


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    engine = parser.add_mutually_exclusive_group().add_argument
    engine("--deepspeed_config", type=Path, metavar="JSON", help="default: ZeRO-2, 8-bit AdamW")
    engine("--config", type=Path, metavar="YAML", help="train under FSDP or DDP instead")
    add("--model", help="a hub name or a folder; default: a new Llama of a million parameters")
    add("--data", type=Path, help="text, JSON Lines or a JSON array; default: Python's reference")
    add("--field", default="text", help="the field of a JSON line that holds the text (text)")
    add("--chat-template", metavar="SOURCE", help="a Jinja file or a model; default: --model's")
    add("--gradient-checkpointing", action="store_true", help="recompute activations, to fit")
    add("--steps", type=at_least(1), default=400, help="optimizer steps in all (400)")
    add("--output", type=Path, metavar="DIR", help="default: a new folder in runs/")
    add("--resume", action="store_true", help="continue from the newest checkpoint in --output")
    add("--save-every", type=at_least(1), default=500, metavar="N", help="also at the end (500)")
    add("--sequence-length", type=at_least(2), metavar="N", help="tokens (128; 2048 for chats)")
    add("--lr", type=at_least(0, float), help="replaces the config's learning rate")
    add("--bits", type=int, choices=(4, 8, 32), help="replaces the config's bits")
    add("--seed", type=at_least(0), default=0, help="for new weights, data order and dropout (0)")
    # DeepSpeed's launcher passes the first; scripts written for it pass the second.
    add("--local_rank", type=int, help=argparse.SUPPRESS)
    add("--deepspeed", action="store_true", help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> None:
    from dsquant.cli.train import loop  # a slow import, which --help does not need

    loop.run(arguments)
