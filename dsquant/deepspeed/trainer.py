"""The recipes' config file, and their training engine, under DeepSpeed."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import deepspeed
import hjson
import pydantic
import torch
from deepspeed.runtime.config_utils import dict_raise_error_on_duplicate_keys

from dsquant.config import NonNegative, Steps, parse, refuse_near_miss
from dsquant.deepspeed import internals
from dsquant.deepspeed.loading import Partitioner
from dsquant.errors import CheckpointError, ConfigError, DSQuantError
from dsquant.optim import named
from dsquant.textfiles import read_text

# DeepSpeed passes over a top-level key that it does not know, and so over a misspelt one.
_COMMON_KEYS = (
    "zero_optimization",
    "gradient_clipping",
    "gradient_accumulation_steps",
    "scheduler",
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
)
_PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


class _Numbers(pydantic.BaseModel):
    """DeepSpeed does not check these, and would meet text or null in the middle of a step."""

    gradient_clipping: NonNegative = 0.0
    gradient_accumulation_steps: Steps | None = None
    train_batch_size: Steps | None = None
    train_micro_batch_size_per_gpu: Steps | None = None


def read_json(path: Path) -> Any:
    """JSON as DeepSpeed reads it, with comments and trailing commas, in any Unicode encoding."""
    if path.suffix.lower() in (".yaml", ".yml"):
        raise ConfigError(f"--deepspeed_config takes JSON; pass {path} as --config")
    try:
        return hjson.loads(read_text(path), object_pairs_hook=dict_raise_error_on_duplicate_keys)
    except ConfigError:
        raise
    except (ValueError, IndexError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from error


def read_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    if not isinstance(config, dict) or not isinstance(config.get("optimizer"), dict):
        raise ConfigError(f'{path} needs an "optimizer" block, such as {{"type": "DSQuantAdamW"}}')
    for key in config:
        refuse_near_miss(key, _COMMON_KEYS, str(path))
    if automatic := list(_automatic_keys(config)):
        raise ConfigError(f'{path}: give numbers in place of "auto" for {", ".join(automatic)}')
    if not (name := config["optimizer"].get("type")) or not isinstance(name, str):
        raise ConfigError(f'{path}: "optimizer" needs a "type", such as "DSQuantAdamW"')
    return config | parse(_Numbers, config, str(path)).model_dump(exclude_unset=True)


def _automatic_keys(block: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in block.items():
        if isinstance(value, dict):
            yield from _automatic_keys(value, f"{prefix}{key}.")
        elif value == "auto":
            yield prefix + key


def override(config: dict[str, Any], lr: float | None, bits: int | None) -> dict[str, Any]:
    """The config with the command line's settings, checked as far as it can be without a model."""
    config = copy.deepcopy(config)
    block = config["optimizer"]
    if named.is_ours(block.get("type")):
        named.check(block)
    elif bits is not None:
        raise ConfigError(
            f"--bits needs a DSQuant optimizer, and the config has {block.get('type')}"
        )
    settings = block["params"] = block.get("params") or {}
    if bits is not None:
        settings["bits"] = bits
    if lr is not None:
        settings["lr"] = lr
        scheduler = config.get("scheduler") or {}
        if "warmup_max_lr" in scheduler.get("params", {}):
            scheduler["params"]["warmup_max_lr"] = lr
        elif scheduler.get("type") in ("OneCycle", "LRRangeTest"):
            raise ConfigError(f"--lr has no effect under {scheduler['type']}; edit the config")
    return config


def start_ranks(share_gpu: bool) -> None:
    internals.skip_shared_memory_op()
    deepspeed.init_distributed("gloo" if share_gpu else None, verbose=False)


@contextlib.contextmanager
def named_refusals() -> Iterator[None]:
    try:
        yield
    except DSQuantError:
        raise
    except (AssertionError, ValueError) as error:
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
        self.fixed_settings: dict[str, Any] = {"precision": _PRECISIONS[dtype]}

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
