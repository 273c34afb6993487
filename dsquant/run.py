"""Run a script that never imports dsquant: `deepspeed --module dsquant.run SCRIPT ...`.

DeepSpeed and accelerate are joined when the script imports them, and no sooner, since they read
environment variables that a script may set first.
"""

import argparse
import os
import runpy
import sys
from importlib import import_module
from typing import Any

import torch
import wrapt
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dsquant.errors import ConfigError
from dsquant.hf import accelerator
from dsquant.import_hooks.deepspeed import Method, wrap
from dsquant.optim.base import QuantizedOptimizer
from dsquant.optim.build import replace

_RANK_FLAGS = ("--local_rank", "--local-rank")
_ADVICE = (
    'Add "dsquant": {"optimizer": {"bits": 8}} to the DeepSpeed config, or give dsquant.run '
    "--bits 8, which also reaches the optimizers of Trainer and accelerate under FSDP."
)


class _Watch:
    """Stops a job in which dsquant takes no part, as early as that shows."""

    def __init__(self, bits: int | None) -> None:
        self.bits, self.took_part = bits, False

    def install(self) -> None:
        register_optimizer_step_pre_hook(self._before_step)
        wrapt.register_post_import_hook(self._watch_engines, "deepspeed")
        if bits := self.bits:
            wrapt.register_post_import_hook(
                lambda module: accelerator.quantize_every_optimizer(module, bits), "accelerate"
            )

    def _watch_engines(self, deepspeed: Any) -> None:
        import_module("dsquant.deepspeed")
        wrap(deepspeed.DeepSpeedEngine, "__init__", self._make_engine)

    def _make_engine(self, original: Method, *args: Any, **kwargs: Any) -> None:
        parsed = kwargs["config_class"]
        config = parsed._param_dict
        if self.bits and parsed.optimizer_name:
            config = kwargs["config"] = replace.with_bits(config, self.bits)
        self.took_part |= "dsquant" in config
        original(*args, **kwargs)

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        self.took_part |= isinstance(optimizer, QuantizedOptimizer)
        if not self.took_part:
            raise ConfigError(
                f"dsquant.run: this {type(optimizer).__name__} is about to step with its state "
                f"unquantized. {_ADVICE} In a loop without either, use dsquant.AdamW."
            )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "dsquant.run",
        usage="%(prog)s [--bits BITS] (SCRIPT | -m MODULE) [ARGUMENT ...]",
        description='Run a script so that it understands the "dsquant" block of its config.',
        allow_abbrev=False,
    )
    parser.add_argument(
        "--bits", type=int, choices=(4, 8, 32), help="quantize the optimizer without a block"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    for flag in _RANK_FLAGS:
        parser.add_argument(flag, dest=flag, help=argparse.SUPPRESS)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _run(target: str, is_module: bool) -> None:
    if is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
        return
    if not sys.flags.safe_path:
        # Python put the working directory here for our module. runpy adds a folder itself.
        is_folder = os.path.isdir(target)
        sys.path[:1] = [] if is_folder else [os.path.dirname(os.path.realpath(target))]
    runpy.run_path(os.path.abspath(target), run_name="__main__")


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    if not options.command:
        parser.error("name the script to run")
    target, *arguments = options.command
    if not options.is_module and not os.path.exists(target):
        parser.error(f"there is no script {target}")
    # A launcher puts the rank right after the module's name, where the script expects it too.
    rank = [f"{flag}={value}" for flag in _RANK_FLAGS if (value := getattr(options, flag))]
    sys.argv = [target, *rank, *arguments]

    watch = _Watch(options.bits)
    watch.install()
    try:
        _run(target, options.is_module)
    except SystemExit as exit:
        if exit.code:
            raise
    if not watch.took_part and not {"-h", "--help"} & set(arguments):
        sys.exit(f"dsquant.run: {target} has ended, and dsquant took no part in it. {_ADVICE}")


if __name__ == "__main__":
    main()
