"""The training recipe's engine, under DeepSpeed."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import deepspeed
import torch

from dsquant.collectives import local_rank
from dsquant.deepspeed import block, internals, pickles
from dsquant.deepspeed.internals import config_keys
from dsquant.deepspeed.loading import Partitioner
from dsquant.errors import CheckpointError, ConfigError, DSQuantError
from dsquant.optim.standin import Request

_PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


def start_ranks(share_gpu: bool) -> None:
    internals.skip_shared_memory_op()
    # DeepSpeed leaves this to the engine, and the recipe's collectives come before that.
    accelerator = deepspeed.get_accelerator()
    accelerator.set_device(local_rank(needs_gpu=accelerator.device_name() != "cpu"))
    deepspeed.init_distributed("gloo" if share_gpu else None, verbose=False)


@contextlib.contextmanager
def named_refusals() -> Iterator[None]:
    try:
        yield
    except DSQuantError:
        raise
    except (AssertionError, ValueError, TypeError, config_keys.Refusal) as error:
        raise ConfigError(f"DeepSpeed refuses the config: {error}") from error


def destination(config: dict[str, Any]) -> tuple[torch.dtype, Partitioner | None]:
    """The dtype to load a model in, and under ZeRO-3 what partitions it as it is read."""
    with named_refusals():
        settings = deepspeed.DeepSpeedConfig(config)
        if settings.zero_optimization_stage == 3:
            partitioner = Partitioner(config)
            return partitioner.dtype, partitioner
    if settings.float16_config.enabled:
        return torch.float16, None
    return torch.bfloat16 if settings.bfloat16_config.enabled else torch.float32, None


class DeepSpeedTrainer:
    def __init__(self, model: torch.nn.Module, config: dict[str, Any]) -> None:
        self._adapters_only = "lora" in config  # a resumed run loads the frozen weights anew
        with named_refusals():
            self._engine, *_ = deepspeed.initialize(model=model, config=config)
        self.model: torch.nn.Module = self._engine
        self.optimizer: torch.optim.Optimizer = self._engine.basic_optimizer
        self.device: torch.device = self._engine.device
        self.micro_batch_size: int = self._engine.train_micro_batch_size_per_gpu()
        self.accumulation_steps: int = self._engine.gradient_accumulation_steps()
        dtype = self._engine.get_data_types()[0]
        self.fixed_settings: dict[str, Any] = {
            "precision": _PRECISIONS[dtype],
            "optimizer.params.groups": config["optimizer"]["params"].get("groups"),
            "dsquant.optimizer.float32": (block.read_optimizer(config) or Request()).float32,
        }

    def step(self, loss_of: Callable[[int], torch.Tensor]) -> None:
        for micro_step in range(self.accumulation_steps):
            self._engine.backward(loss_of(micro_step))
            self._engine.step()

    def trainable_weights(self) -> dict[str, torch.Tensor]:
        weights = {}
        for name, param in self._engine.module.named_parameters():
            if param.requires_grad:
                with deepspeed.zero.GatheredParameters([param]):
                    weights[name] = param.detach().to("cpu", copy=True)
        return weights

    def save(self, folder: Path) -> None:
        self._engine.save_checkpoint(
            folder.parent,
            folder.name,
            save_latest=False,
            exclude_frozen_parameters=self._adapters_only,
        )

    def load(self, folder: Path) -> None:
        self._require_same_partitions(folder)
        with pickles.restricted(folder):
            loaded, _ = self._engine.load_checkpoint(
                str(folder.parent), folder.name, load_module_strict=not self._adapters_only
            )
        if loaded is None:
            raise CheckpointError(f"{folder} holds no DeepSpeed checkpoint")

    def _require_same_partitions(self, folder: Path) -> None:
        """Without the files that it looks for, DeepSpeed may go on with fresh optimizer state."""
        stage = self._engine.zero_optimization_stage()
        ranks = len(list(folder.glob("*zero_pp_rank_*_optim_states.pt")))
        saved_stage = 3 if any(folder.glob("zero_pp_rank_*_model_states.pt")) else min(ranks, 1)
        saved, ours = _layout(saved_stage, ranks), _layout(stage, self._engine.dp_world_size)
        if saved != ours:
            raise CheckpointError(
                f"{folder} was saved by {saved}, and this run is {ours}. DeepSpeed resumes only "
                "the layout that it saved; `dsquant convert` makes another."
            )


def _layout(stage: int, ranks: int) -> str:
    return f"ZeRO-{3 if stage == 3 else '1 or 2'} on {ranks} rank(s)" if stage else "ZeRO-0"
