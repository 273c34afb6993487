"""The training recipe's engine, under DeepSpeed."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import deepspeed
import torch

from dsquant.checkpoint import torch_files
from dsquant.cli.train import kept_settings
from dsquant.deepspeed import compat, internals
from dsquant.deepspeed.checkpoints import checkpoint_files, pickles, save_and_load
from dsquant.deepspeed.config import block, config_keys
from dsquant.deepspeed.optimizer import nonfinite
from dsquant.deepspeed.weights.loading import Partitioner
from dsquant.errors import CheckpointError, ConfigError, DSQuantError
from dsquant.hf import model_tensors
from dsquant.optim.build.replace import OptimizerBlock
from dsquant.utils.ranks import failing_together, local_rank

_PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


def start_ranks(share_gpu: bool) -> None:
    compat.skip_shared_memory_op()
    # DeepSpeed sets the device only in `initialize`, and our first collectives come earlier.
    accelerator = deepspeed.get_accelerator()
    accelerator.set_device(local_rank(needs_gpu=accelerator.device_name() != "cpu"))
    deepspeed.init_distributed("gloo" if share_gpu else None, verbose=False)


@contextlib.contextmanager
def named_refusals() -> Iterator[None]:
    """Turn what DeepSpeed raises for a bad config into a ConfigError."""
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
    SET_BY: ClassVar = {
        "precision": "bf16.enabled and fp16.enabled",
        "the batch size": "train_batch_size, or train_micro_batch_size_per_gpu and "
        "gradient_accumulation_steps",
        "weights": "dsquant.weights",
    }

    def __init__(self, model: torch.nn.Module, config: dict[str, Any]) -> None:
        self._adapters_only = "lora" in config  # a resumed run reads the frozen weights again
        if (config.get("checkpoint") or {}).get("load_universal"):
            raise ConfigError(
                "the recipe does not read universal checkpoints. Remove checkpoint.load_universal; "
                "`dsquant convert` makes a checkpoint for another number of ranks."
            )
        if int((config.get("tensor_parallel") or {}).get("autotp_size") or 1) > 1:
            raise ConfigError(
                "the recipe gives each rank other data, and tensor-parallel ranks need the same. "
                "Remove tensor_parallel.autotp_size, or train with Trainer or your own script."
            )
        if (config.get("expert_parallel") or {}).get("enabled"):
            raise ConfigError(
                "the recipe cannot gather the ranks' experts into the model that it saves. "
                "Remove expert_parallel, or train with Trainer or your own script."
            )
        if not config.get("managed_gradient_accumulation", True):
            raise ConfigError(
                "the recipe calls step() after each micro-batch, and leaves accumulation to "
                "DeepSpeed. Remove managed_gradient_accumulation."
            )
        with named_refusals():
            self._engine, *_ = deepspeed.initialize(model=model, config=config)
        save_and_load.join(self._engine)
        self.model: torch.nn.Module = self._engine
        self.optimizer: torch.optim.Optimizer = self._engine.basic_optimizer
        self.device: torch.device = self._engine.device
        self.micro_batch_size: int = self._engine.train_micro_batch_size_per_gpu()
        self.accumulation_steps: int = self._engine.gradient_accumulation_steps()
        self.dtype: torch.dtype = self._engine.get_data_types()[0]
        self.fixed_settings: dict[str, Any] = {
            "precision": _PRECISIONS[self.dtype],
            "optimizer.params.groups": config["optimizer"]["params"].get("groups"),
            "dsquant.optimizer.float32": (block.read_optimizer(config) or OptimizerBlock()).float32,
        }

    def step(self, loss_of: Callable[[int], torch.Tensor]) -> bool:
        for micro_step in range(self.accumulation_steps):
            self._engine.backward(loss_of(micro_step))
            with nonfinite.skipping(self._engine):
                self._engine.step()
        return bool(self._engine.was_step_applied())

    def local_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return nonfinite.local_weights(self._engine)

    def trainable_weights(self) -> dict[str, torch.Tensor]:
        weights = {}
        for name, param in self._engine.module.named_parameters():
            if param.requires_grad:
                with deepspeed.zero.GatheredParameters([param]):
                    weights[name] = param.detach().to("cpu", copy=True)
        return weights

    def whole_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in model_tensors.distinct(self._engine.module):
            with deepspeed.zero.GatheredParameters([tensor]):
                whole = tensor.detach().clone()
            yield name, whole

    def save(self, folder: Path) -> None:
        self._engine.save_checkpoint(
            folder.parent,
            folder.name,
            save_latest=False,
            exclude_frozen_parameters=self._adapters_only,
        )
        checkpoint_files.finish_save(self._engine)

    def load(self, folder: Path) -> None:
        engine = self._engine
        with failing_together():
            if engine.global_rank == 0:
                kept_settings.require_kept(_saved_config(folder), engine.config, folder)
        with pickles.restricted(folder), named_refusals():
            loaded, _ = engine.load_checkpoint(
                str(folder.parent), folder.name, load_module_strict=not self._adapters_only
            )
        if loaded is None:
            raise CheckpointError(f"{folder} holds no DeepSpeed checkpoint")
        if hasattr(engine.optimizer, "clip_grad"):  # stages 1 and 2 have loaded the old limit
            engine.optimizer.clip_grad = engine.gradient_clipping()


def _saved_config(folder: Path) -> dict[str, Any]:
    for stage_3_prefix in ("", "zero_pp_rank_0_"):
        if (path := folder / f"{stage_3_prefix}mp_rank_00_model_states.pt").exists():
            return dict(torch_files.check(path, internals.checkpoint_classes())["ds_config"])
    raise CheckpointError(f"{folder} holds no DeepSpeed checkpoint")
