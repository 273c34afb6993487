"""The steps of an engine's set-up at which weights are quantized, checked and made flat."""

from collections.abc import Iterator, Mapping
from typing import Any

import deepspeed
import torch
from deepspeed.moe.layer import MoE
from torch import nn

from dsquant.deepspeed import internals
from dsquant.deepspeed.config import block
from dsquant.deepspeed.patching import Method, Patches
from dsquant.deepspeed.weights import partitions, preparing, quantized_init
from dsquant.errors import ConfigError, UnsupportedError
from dsquant.import_hooks.deepspeed import IN_OUR_SET_UP
from dsquant.weights.flat_parameter import layout_of

PATCHES = Patches(when=internals.is_joined)


@PATCHES.wraps("Engine._do_sanity_check")
def _choose(original: Method, engine: Any) -> None:
    """Refuses what cannot work, before DeepSpeed replaces any layer."""
    original(engine)
    model, trains = engine.dsquant_model, bool(engine.client_optimizer or engine.optimizer_name())
    chosen = engine.dsquant_chosen = preparing.choose(model, engine.config, trains)
    if (chosen or preparing.has_packed(model)) and (
        reasons := list(_refusals(engine, model, chosen, trains))
    ):
        raise UnsupportedError(f"quantized weights cannot work here: {' '.join(reasons)}")


@PATCHES.wraps("Engine._configure_distributed_model")
def _prepare(original: Method, engine: Any, model: nn.Module) -> None:
    """Quantizes and flattens the weights before DeepSpeed casts, moves and broadcasts them."""
    if (chosen := vars(engine).pop("dsquant_chosen")) or preparing.has_packed(model):
        dtype = engine.get_data_types()[0]
        dtype = None if dtype == torch.float32 else dtype  # in which case nothing is cast
        quantized_init.finish(model)
        preparing.quantize(model, chosen, dtype)
        preparing.flatten(model, dtype)
        _settle(model, dtype)
        if deepspeed.comm.get_rank() == 0:
            preparing.announce(model)
    partitions.move_buffers(model, engine.device)
    original(engine, model)


def _settle(model: nn.Module, dtype: torch.dtype | None) -> None:
    is_partitioned = any(map(partitions.is_partitioned, model.parameters()))
    for name, param in model.named_parameters():
        partitions.set_name(param, name)
        if layout_of(param):
            param.requires_grad_(False)
        elif dtype and is_partitioned and not partitions.is_partitioned(param):
            # DeepSpeed casts nothing in such a model, and peft makes its adapters in float32.
            param.data = param.data.to(dtype) if param.is_floating_point() else param.data
    partitions.forget_replaced(model)


def _refusals(
    engine: Any, model: nn.Module, chosen: preparing.Choice, trains: bool
) -> Iterator[str]:
    config, given = engine._config, engine._config._param_dict
    matmuls = given.get("quantization") or {}
    if engine.zero_optimization_partition_weights():
        yield from partitions.computing_settings(config.zero_config, partitions.COMPUTING_SETTINGS)
    rewrites = {
        "PipelineModule": internals.is_pipeline(engine),
        "tensor_parallel.autotp_size": engine.autotp_size() > 1,
        "expert_parallel": (given.get("expert_parallel") or {}).get("enabled"),
        "hybrid_engine": config.hybrid_engine.enabled,
        "compile.deepcompile": config.compile_config.deepcompile,
        "quantization.subchannel": (matmuls.get("subchannel") or {}).get("enabled"),
        "quantization.torchao": any((matmuls.get("torchao") or {}).values()),
    }
    for setting in filter(rewrites.get, rewrites):
        yield f"{setting} reads the layers' weights as floats. Remove it."
    to_be_packed = {slot.module for slot, _ in chosen.values()}
    for name, moe in model.named_modules():
        if isinstance(moe, MoE) and moe.ep_size > 1:
            experts = moe.deepspeed_moe.experts
            if preparing.has_packed(experts) or not to_be_packed.isdisjoint(experts.modules()):
                yield (
                    f"{name or 'The model'} has other experts on each rank, and DeepSpeed would "
                    'replace quantized ones with those of rank 0. Exclude "deepspeed_experts".'
                )
                break
    for name, param in model.named_parameters():
        if trains and param.requires_grad and partitions.is_packed(param):
            yield f"{name} is quantized, and cannot be trained. Freeze it."
            break


@PATCHES.wraps("Engine._configure_optimizer")
def _keep_from_optimizer(
    original: Method, engine: Any, client_optimizer: Any, model_parameters: Any
) -> None:
    """A list that was made before the weights were replaced would keep the old ones in memory."""
    if preparing.has_packed(engine.module):
        plain = {param for param in engine.module.parameters() if not layout_of(param)}

        def kept(params: Any) -> list[Any]:
            params = [params] if torch.is_tensor(params) else params
            pairs = ((entry, entry[1] if isinstance(entry, tuple) else entry) for entry in params)
            return [entry for entry, param in pairs if param.requires_grad or param in plain]

        for group in getattr(client_optimizer, "param_groups", ()):
            group["params"] = kept(group["params"])
        if any(isinstance(entry, Mapping) for entry in model_parameters):
            model_parameters = [
                {**group, "params": kept(group["params"])} for group in model_parameters
            ]
        else:
            model_parameters = kept(model_parameters)
    original(engine, client_optimizer, model_parameters)


@PATCHES.wraps("Init._convert_to_zero_parameters", when=lambda _: IN_OUR_SET_UP.get())
def _flatten_given_module(original: Method, init: Any, *args: Any, **kwargs: Any) -> None:
    """For `zero.Init(module=model)`, whose list of parameters is a generator not yet started."""
    if init.module is not None and not vars(init).get("dsquant_flattened"):
        init.dsquant_flattened = True
        preparing.flatten(init.module, None)
    original(init, *args, **kwargs)


def post_init_quant(model: nn.Module, ds_config: Mapping[str, Any]) -> nn.Module:
    """Quantize as "weight_quantization" says, with or without an engine to follow."""
    if not (by_key := block.read_post_init(ds_config)):
        raise ConfigError("the config has no weight_quantization.post_init_quant that is enabled")
    quantized_init.finish(model)
    preparing.quantize(model, preparing.choose_by_substring(model, by_key, trains=False), None)
    partitions.forget_replaced(model)
    return model
