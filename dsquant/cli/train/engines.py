"""The engine that the command line chooses. Each is imported only once it is chosen."""

import functools
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import torch

from dsquant.errors import ConfigError
from dsquant.hf import lora, models
from dsquant.hf.loading import Place
from dsquant.utils.requirements import require
from dsquant.weights.settings import WeightSettings

_FROM_SCRATCH_LR, _FINE_TUNING_LR = 2e-3, 5e-5


class Trainer(Protocol):
    """What the training loop needs from an engine. Every rank calls every method."""

    SET_BY: ClassVar[dict[str, str]]  # for errors: the config keys that decide a fixed setting
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    device: torch.device
    dtype: torch.dtype  # that the model computes in
    micro_batch_size: int
    accumulation_steps: int
    fixed_settings: dict[str, Any]  # those that a resumed run must keep

    def step(self, loss_of: Callable[[int], torch.Tensor]) -> bool:
        """One optimizer step; `loss_of(n)` runs the forward pass of micro-batch n.

        False, on every rank, if the gradients were not finite and nothing was updated.
        """

    def local_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """This rank's shard of each trained parameter, without a copy."""

    def trainable_weights(self) -> dict[str, torch.Tensor]:
        """Whole copies on the CPU, under their names in the model that the trainer was given."""

    def whole_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The model's state dict, each distinct tensor gathered in its turn."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...


class Engine(NamedTuple):
    name: str
    start_ranks: Callable[[bool], None]
    trainer: Callable[[torch.nn.Module], Trainer]
    lora: lora.LoraSettings | None
    weights: WeightSettings | None
    # For LoRA, after start_ranks: the `dtype` and `place` to load the frozen model with.
    destination: Callable[[], tuple[torch.dtype, Place | None]]
    # The same for a model that is trained in full. Without a `place`, each rank needs all of it.
    shards: Callable[[], tuple[torch.dtype, Place | None]]
    reentrant: bool = False  # the kind of activation checkpointing that works under it


def choose(options: Namespace) -> Engine:
    engine = _pytorch(options.config, options) if options.config else _deepspeed(options)
    if engine.weights and not engine.lora:
        raise ConfigError(
            f"{options.config or options.deepspeed_config}: quantized weights are frozen, so "
            'there would be nothing to train. Add a "lora" block.'
        )
    return engine


def _pytorch(path: Path, options: Namespace) -> Engine:
    from dsquant.cli.train import fsdp_engine, fsdp_settings

    config = fsdp_settings.read_config(path, options.lr, options.bits)
    keeper = functools.cache(lambda: fsdp_engine.row_keeper(config))
    return Engine(
        "PyTorch",
        lambda share_gpu: fsdp_engine.start_ranks(config, share_gpu),
        lambda model: fsdp_engine.FSDPTrainer(model, models.blocks(model), config, keeper()),
        None if config.lora is None else lora.read_settings(config.lora, f"{path}: lora"),
        config.weights,
        lambda: (fsdp_engine.DTYPES[config.precision] or torch.float32, None),
        lambda: (torch.bfloat16 if config.precision == "pure_bf16" else torch.float32, keeper()),
    )


def _deepspeed(options: Namespace) -> Engine:
    require("deepspeed", "dsquant train without --config")
    from dsquant.cli.train import deepspeed_engine
    from dsquant.deepspeed.config import block, settings

    path = options.deepspeed_config
    config = settings.for_training(
        settings.read(path) if path else settings.DEFAULT,
        lr=options.lr,
        bits=options.bits,
        auto_lr=_FINE_TUNING_LR if options.model else _FROM_SCRATCH_LR,
        steps=options.steps,
    )
    # The recipe quantizes as it loads, and on a resume that may be less than the engine would.
    weights, ours = block.read_weights(config), dict(config.get("dsquant", {}))
    if ours.pop("weights", None) is not None:
        config = config | {"dsquant": ours}
    return Engine(
        "DeepSpeed",
        deepspeed_engine.start_ranks,
        lambda model: deepspeed_engine.DeepSpeedTrainer(model, config),
        lora.read_settings(config["lora"], f"{path}: lora") if "lora" in config else None,
        weights,
        lambda: deepspeed_engine.destination(config),
        lambda: deepspeed_engine.destination(config),
        reentrant=True,  # the other kind would keep weights that ZeRO-3 has released again
    )
