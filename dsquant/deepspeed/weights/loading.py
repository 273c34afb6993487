"""Loading a model straight into ZeRO-3's partitions, and an engine that only runs it."""

import os
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import deepspeed
import torch
from torch import nn

from dsquant.config import read_config, without_auto
from dsquant.deepspeed import compat, patching
from dsquant.deepspeed.config import block
from dsquant.deepspeed.weights import partitions
from dsquant.errors import ConfigError
from dsquant.import_hooks.deepspeed import our_set_up
from dsquant.tensors import QuantizedWeight
from dsquant.weights.flat_parameter import layout_of, to_flat_parameter
from dsquant.weights.layers import replace_weight
from dsquant.weights.slots import Slot

Config = str | os.PathLike[str] | Mapping[str, Any]

_LAUNCHED = {"RANK", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}
_FOR_TRAINING = (
    "optimizer",
    "scheduler",
    "train_batch_size",
    "gradient_accumulation_steps",
    "dsquant.optimizer",
    "zero_optimization.offload_optimizer",
)


class Partitioner:
    """The `place` of `load_model`: each parameter goes to its partition, or to NVMe, when read.

    Every rank loads the same model, and later passes the same config to the engine.
    """

    def __init__(self, config: Config) -> None:
        config = _for_inference(config)
        block.read_weights(config)
        zero = config.get("zero_optimization")
        if not isinstance(zero, Mapping) or str(zero.get("stage")) != "3":
            raise ConfigError("only zero_optimization.stage 3 partitions a model's weights")
        _join_ranks()
        patching.install("quantized weights")
        with our_set_up():
            self._init = deepspeed.zero.Init(config_dict_or_path=config)
        self.dtype: torch.dtype = self._init.dtype
        self._surveys: WeakKeyDictionary[nn.Module, _Survey] = WeakKeyDictionary()

    def __call__(self, model: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if model not in self._surveys or not self._surveys[model].places(model, name, parameter):
            self._surveys[model] = _Survey(model, self._init)
        survey = self._surveys[model]
        if isinstance(parameter, QuantizedWeight):
            places = survey.places(model, name, parameter)
            holders = {id(parameter): places} if places else None
            parameter = replace_weight(
                model, parameter, to_flat_parameter(parameter, self.dtype), holders
            )
        elif layout_of(parameter):
            partitions.view_as(parameter, self.dtype)
        elif parameter.is_floating_point():
            parameter.data = parameter.data.to(survey.dtype_of(name))
        partitions.set_name(parameter, name)
        partitions.partition_new(self._init, parameter)


class _Survey:
    """What one walk of a model shows. It holds names only, so that the model can be freed."""

    def __init__(self, model: nn.Module, init: Any) -> None:
        self._dtype, self._in_float32 = init.dtype, partitions.kept_in_float32(init, model)
        by_parameter: dict[int, list[str]] = {}
        self._ties: dict[str, list[str]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self._ties[name] = by_parameter.setdefault(id(parameter), [])
            self._ties[name].append(name)

    def places(self, model: nn.Module, name: str, parameter: nn.Parameter) -> list[Slot]:
        """Where the parameter is registered; nowhere if the model has changed since the walk."""
        paths = (tied.rpartition(".") for tied in self._ties.get(name, ()))
        places = [Slot(model.get_submodule(path), attribute) for path, _, attribute in paths]
        holds = all(slot.parameter is parameter for slot in places)
        return places if holds else []

    def dtype_of(self, name: str) -> Any:
        return torch.float32 if self._in_float32 and self._in_float32.search(name) else self._dtype


def inference_engine(model: nn.Module, config: Config) -> Any:
    """An engine without an optimizer, in eval mode. Generate with its `.module`."""
    _join_ranks()
    engine, *_ = deepspeed.initialize(model=model, config={"dsquant": {}} | _for_inference(config))
    engine.eval()
    return engine


def _join_ranks() -> None:
    """Without a launcher this process is the only rank, where DeepSpeed would look for MPI."""
    if not torch.distributed.is_initialized() and not _LAUNCHED & os.environ.keys():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        compat.skip_shared_memory_op()
        backend = deepspeed.get_accelerator().communication_backend_name()
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    deepspeed.init_distributed(verbose=False)


def _for_inference(config: Config) -> dict[str, Any]:
    """Where Trainer would fill in "auto", DeepSpeed's defaults serve."""
    kept = without_auto(read_config(config))
    for path in _FOR_TRAINING:
        parent, _, key = path.rpartition(".")
        if isinstance(settings := kept.get(parent) if parent else kept, dict):
            settings.pop(key, None)
    return kept | {"train_micro_batch_size_per_gpu": 1}
