"""Which patches a job gets. `dsquant.import_hooks.deepspeed` calls this for jobs that use us."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from dsquant.deepspeed import compat, patching
from dsquant.deepspeed.config.misspellings import refuse_misspelt_keys
from dsquant.deepspeed.config.quoted import unquoted
from dsquant.deepspeed.patching import Method, Patches
from dsquant.optim.build import replace
from dsquant.tensors import QuantizedWeight
from dsquant.weights.layers import packed_slots

POST_INIT, LINEAR = Patches(), Patches()


def checked_config(config: Mapping[str, Any]) -> Any:
    if replace.is_asked_for(config):
        refuse_misspelt_keys(config, "the DeepSpeed config")
    return unquoted(config)


def join_engine(engine: Any, model: nn.Module, config: Mapping[str, Any]) -> None:
    compat.warn_if_untested()
    compat.refuse_mics(config)
    vars(engine)["dsquant_model"] = model  # the engine has no `module` until after its checks
    patching.install("the engine's set-up and checkpoints")
    _adopt_swappers(model)
    if _has_quantized_weights(model, config):
        patching.install("quantized weights")


def join_init(model: nn.Module | None, config: Mapping[str, Any]) -> None:
    compat.warn_if_untested()
    compat.refuse_mics(config)
    zero = config.get("zero_optimization")
    offload = zero.get("offload_param") if isinstance(zero, Mapping) else None
    if isinstance(offload, Mapping) and offload.get("device") == "nvme":
        patching.install("offload_param to NVMe")
    if _has_quantized_weights(model, config):
        patching.install("quantized weights")


def _adopt_swappers(model: nn.Module) -> None:
    """A zero.Init whose config did not ask for dsquant has made DeepSpeed's own."""
    if swappers := {getattr(param, "nvme_swapper", None) for param in model.parameters()} - {None}:
        patching.install("offload_param to NVMe")
        from dsquant.deepspeed.nvme.parameter_swapper import ParameterSwapper

        for swapper in swappers:
            ParameterSwapper.adopt(swapper, model.parameters())


def _has_quantized_weights(model: nn.Module | None, config: Mapping[str, Any]) -> bool:
    block = config.get("dsquant")
    is_asked = "weight_quantization" in config or (
        isinstance(block, Mapping) and "weights" in block
    )
    return is_asked or (model is not None and bool(packed_slots(model)))


@POST_INIT.wraps(
    "deepspeed.inference.quantization.quantization._init_group_wise_weight_quantization"
)
def _post_init_quant(original: Method, model: nn.Module, ds_config: Mapping[str, Any]) -> nn.Module:
    """Scripts call this themselves. DeepSpeed's takes fp16 only, and leaves the old swap files."""
    patching.install("quantized weights")
    _adopt_swappers(model)
    from dsquant.deepspeed.weights import weight_hooks

    return weight_hooks.post_init_quant(model, ds_config)


@LINEAR.wraps("deepspeed.runtime.zero.linear.LinearFunctionForZeroStage3.apply")
def _multiply_packed(original: Method, inputs: Any, weight: Any, *bias: Any) -> Any:
    """ZeRO-3 makes its function the process's `functional.linear`.

    That would decode the whole weight for one token, leave the inputs unrounded, and keep the
    gathered bytes until the backward pass.
    """
    linear = torch._C._nn.linear if isinstance(weight, QuantizedWeight) else original
    return linear(inputs, weight, *bias)
