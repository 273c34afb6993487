"""Loading a model straight into ZeRO-3's partitions, and an engine that only runs it."""

import os
from collections.abc import Mapping
from typing import Any

import deepspeed
import torch
from torch import nn

from dsquant.deepspeed import block, internals
from dsquant.deepspeed.internals import partitions
from dsquant.errors import ConfigError
from dsquant.tensors import QuantizedWeight
from dsquant.weights.carrier import layout_of, to_carrier
from dsquant.weights.layers import replace_weight

_LAUNCHED = {"RANK", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}
_FOR_TRAINING = (
    "optimizer",
    "scheduler",
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
)


class Partitioner:
    """The `place` of `load_model`: each parameter goes to its partition, or to NVMe, when read.

    Every rank loads the same model, and later passes the same config to the engine.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        block.read_weights(config)
        config = _for_inference(config)
        if config.get("zero_optimization", {}).get("stage") != 3:
            raise ConfigError("only zero_optimization.stage 3 partitions a model's weights")
        _join_ranks()
        self._init = deepspeed.zero.Init(config_dict_or_path=config)
        self.dtype: torch.dtype = self._init.dtype

    def __call__(self, model: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if isinstance(parameter, QuantizedWeight):
            parameter = replace_weight(model, parameter, to_carrier(parameter, self.dtype))
        elif layout_of(parameter):
            partitions.view_as(parameter, self.dtype)
        elif parameter.is_floating_point():
            parameter.data = parameter.data.to(self.dtype)
        partitions.set_name(parameter, name)
        partitions.partition_new(self._init, parameter)


def inference_engine(model: nn.Module, config: Mapping[str, Any]) -> Any:
    """An engine without an optimizer, in eval mode. Generate with its `.module`."""
    _join_ranks()
    engine, *_ = deepspeed.initialize(model=model, config=_for_inference(config))
    engine.eval()
    return engine


def _join_ranks() -> None:
    """Without a launcher this process is the only rank, where DeepSpeed would look for MPI."""
    if not torch.distributed.is_initialized() and not _LAUNCHED & os.environ.keys():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        internals.skip_shared_memory_op()
        backend = deepspeed.get_accelerator().communication_backend_name()
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    deepspeed.init_distributed(verbose=False)


def _for_inference(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = _without_auto({key: config[key] for key in config if key not in _FOR_TRAINING})
    if isinstance(zero := kept.get("zero_optimization"), dict):
        zero.pop("offload_optimizer", None)
    return kept | {"train_micro_batch_size_per_gpu": 1}


def _without_auto(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Trainer would fill those in. Here DeepSpeed's defaults serve."""
    return {
        key: _without_auto(value) if isinstance(value, Mapping) else value
        for key, value in settings.items()
        if value != "auto"
    }
