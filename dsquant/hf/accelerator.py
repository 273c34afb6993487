"""Patches of accelerate. They change nothing in a job that does not use dsquant."""

import importlib
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from wrapt import wrap_function_wrapper as wrap

from dsquant.config import read_config, refuse_near_miss
from dsquant.fsdp import flat_parameters
from dsquant.hf import disk_offload, launch_config, packed_broadcast
from dsquant.optim.base import QuantizedOptimizer
from dsquant.optim.build import replace
from dsquant.utils import log

Method = Callable[..., Any]


def install(accelerate: Any) -> None:
    wrap(accelerate.Accelerator, "prepare", _prepare)
    wrap(_utils("deepspeed").HfDeepSpeedConfig, "__init__", _read_config)
    wrap(_utils("fsdp_utils"), "fsdp2_load_full_state_dict", packed_broadcast.load_full_state_dict)
    disk_offload.install(_utils("offload"))


def _utils(name: str) -> Any:
    """accelerate imports some of these only if the library that they serve is installed."""
    return importlib.import_module(f"accelerate.utils.{name}")


def quantize_every_optimizer(accelerate: Any, bits: int) -> None:
    """For `dsquant.run --bits`: quantize each optimizer that accelerate prepares from now on."""
    block = replace.read_block({"bits": bits}, "--bits")

    def read_config(original: Method, instance: Any, args: Any, kwargs: Any) -> None:
        """Wraps `HfDeepSpeedConfig.__init__`: under DeepSpeed, the config's block quantizes."""
        original(*args, **kwargs)
        instance.config = replace.with_bits(instance.config, bits)

    def prepare_optimizer(original: Method, accelerator: Any, args: Any, kwargs: Any) -> Any:
        """Wraps `Accelerator.prepare_optimizer`, which optimizers pass under all other engines."""
        optimizer = args[0] if args else kwargs["optimizer"]
        is_prepared = isinstance(optimizer, accelerate.optimizer.AcceleratedOptimizer)
        if not is_prepared and accelerator.distributed_type != "DEEPSPEED":
            replace.quantize(optimizer, block)
            if accelerator.is_main_process:
                log.announce(f"this {type(optimizer).__name__} keeps its state in {bits} bits")
        return original(*args, **kwargs)

    wrap(_utils("deepspeed").HfDeepSpeedConfig, "__init__", read_config)
    wrap(accelerate.Accelerator, "prepare_optimizer", prepare_optimizer)


def _read_config(original: Method, instance: Any, args: Any, kwargs: Any) -> None:
    """Wraps `HfDeepSpeedConfig.__init__`, which reads only strict JSON, and no block from YAML."""
    source = args[0] if args else kwargs["config_file_or_dict"]
    is_json_text = isinstance(source, str) and source.lstrip().startswith("{")
    is_path = isinstance(source, str | os.PathLike) and not is_json_text
    original(read_config(source) if is_path else source)
    if (block := launch_config.block()) is not None:
        instance.config.setdefault("dsquant", block)
    _check_block(instance.config)


def _check_block(config: Mapping[str, Any]) -> None:
    """Report a mistake now, before the script loads its model."""
    for key in config:
        refuse_near_miss(key, ["dsquant"], "the DeepSpeed config")
    if replace.is_asked_for(config):
        importlib.import_module("dsquant.deepspeed.config.block").read_optimizer(config)


def _prepare(original: Method, accelerator: Any, args: Any, kwargs: Any) -> Any:
    """Wraps `Accelerator.prepare`, which under offload turns any optimizer into DeepSpeed's."""
    if accelerator.distributed_type == "DEEPSPEED":
        config = accelerator.deepspeed_plugin.deepspeed_config
        _check_block(config)
        optimizers = [each for each in args if isinstance(each, torch.optim.Optimizer)]
        is_ours = any(isinstance(each, QuantizedOptimizer) for each in optimizers)
        if is_ours or (optimizers and "optimizer" in config.get("dsquant", {})):
            importlib.import_module("dsquant.deepspeed")
            config["zero_force_ds_cpu_optimizer"] = False
    prepared = original(*args, **kwargs)
    plugin = getattr(accelerator.state, "fsdp_plugin", None)
    for each in args if plugin and "SHARDED" in str(plugin.state_dict_type) else ():
        optimizer = getattr(each, "optimizer", each)  # Trainer may have prepared it before
        if isinstance(optimizer, QuantizedOptimizer):
            _make_state_under_fsdp1(optimizer)
    return prepared


def _make_state_under_fsdp1(optimizer: QuantizedOptimizer[Any]) -> None:
    """accelerate loads a sharded checkpoint only into state that exists, and drops the rest."""
    for param, settings in optimizer.each_parameter():
        if flat_parameters.is_flattened(param) and param.requires_grad and param.numel():
            optimizer.ensure_state(param, settings)
