"""The steps of accelerate that dsquant joins. Jobs without dsquant pass through."""

import importlib
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
import wrapt

from dsquant.config import read_config, refuse_near_miss
from dsquant.fsdp import flat_parameters
from dsquant.hf import launch_config, packed_broadcast
from dsquant.optim.base import QuantizedOptimizer
from dsquant.optim.build import replace
from dsquant.utils import log

Method = Callable[..., Any]


def install(accelerate: Any) -> None:
    wrapt.wrap_function_wrapper(accelerate.Accelerator, "prepare", _prepare)
    wrapt.wrap_function_wrapper(accelerate.utils.deepspeed.HfDeepSpeedConfig, "__init__", _read)
    wrapt.wrap_function_wrapper(
        accelerate.utils.fsdp_utils,
        "fsdp2_load_full_state_dict",
        packed_broadcast.load_full_state_dict,
    )


def quantize_every_optimizer(accelerate: Any, bits: int) -> None:
    """Whatever accelerate prepares from now on, under any engine."""
    request = replace.read_block({"bits": bits}, "--bits")

    def read(original: Method, instance: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        instance.config = replace.with_bits(instance.config, bits)

    def prepare_optimizer(original: Method, accelerator: Any, args: Any, kwargs: Any) -> Any:
        optimizer = args[0] if args else kwargs["optimizer"]
        is_prepared = isinstance(optimizer, accelerate.optimizer.AcceleratedOptimizer)
        if not is_prepared and not _uses_deepspeed(accelerator):
            replace.quantize(optimizer, request)
            if accelerator.is_main_process:
                log.announce(f"this {type(optimizer).__name__} keeps its state in {bits} bits")
        return original(*args, **kwargs)

    wrapt.wrap_function_wrapper(accelerate.utils.deepspeed.HfDeepSpeedConfig, "__init__", read)
    wrapt.wrap_function_wrapper(accelerate.Accelerator, "prepare_optimizer", prepare_optimizer)


def _uses_deepspeed(accelerator: Any) -> bool:
    return bool(accelerator.distributed_type == "DEEPSPEED")


def _read(original: Method, instance: Any, args: Any, kwargs: Any) -> None:
    """Trainer's configs come through here too. accelerate itself reads strict JSON only."""
    source = args[0] if args else kwargs["config_file_or_dict"]
    is_json_text = isinstance(source, str) and source.lstrip().startswith("{")
    if isinstance(source, str | os.PathLike) and not is_json_text:
        source = read_config(source)
    original(source)
    if (block := launch_config.block()) is not None:
        instance.config.setdefault("dsquant", block)
    _join_deepspeed_if_named(instance.config)


def _join_deepspeed_if_named(config: Mapping[str, Any]) -> None:
    for key in config:
        refuse_near_miss(key, ["dsquant"], "the DeepSpeed config")
    if replace.is_asked_for(config):
        # A mistake shows now, before the model is loaded.
        importlib.import_module("dsquant.deepspeed.config.block").read_optimizer(config)


def _prepare(original: Method, accelerator: Any, args: Any, kwargs: Any) -> Any:
    if _uses_deepspeed(accelerator):
        config = accelerator.deepspeed_plugin.deepspeed_config
        _join_deepspeed_if_named(config)
        optimizers = [each for each in args if isinstance(each, torch.optim.Optimizer)]
        is_ours = any(isinstance(each, QuantizedOptimizer) for each in optimizers)
        if is_ours or (optimizers and "optimizer" in config.get("dsquant", {})):
            importlib.import_module("dsquant.deepspeed")
            # With offload, accelerate would make a DeepSpeedCPUAdam of any optimizer.
            config["zero_force_ds_cpu_optimizer"] = False
    prepared = original(*args, **kwargs)
    plugin = getattr(accelerator.state, "fsdp_plugin", None)
    for each in args if plugin and "SHARDED" in str(plugin.state_dict_type) else ():
        optimizer = getattr(each, "optimizer", each)  # Trainer may have prepared it before
        if isinstance(optimizer, QuantizedOptimizer):
            _make_state_under_fsdp1(optimizer)
    return prepared


def _make_state_under_fsdp1(optimizer: QuantizedOptimizer[Any]) -> None:
    """accelerate reads a sharded checkpoint into the state that exists, and drops the rest."""
    for param, settings in optimizer.each_parameter():
        if flat_parameters.is_flattened(param) and param.requires_grad and param.numel():
            optimizer.ensure_state(param, settings)
