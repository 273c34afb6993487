"""Frozen and packed weights in DeepSpeed's checkpoints and consolidated saves."""

import contextlib
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from deepspeed.checkpoint.constants import FROZEN_PARAM_FRAGMENTS
from deepspeed.runtime.engine import DeepSpeedEngine

from dsquant.deepspeed.nvme import swapped_checkpoints
from dsquant.deepspeed.nvme.parameter_swapper import is_in_our_swapper
from dsquant.deepspeed.patching import Method, route
from dsquant.deepspeed.weights import partitions
from dsquant.errors import CheckpointError
from dsquant.formats.packing import Packing
from dsquant.formats.stack import StackPacking
from dsquant.kernels import weights as weight_kernels
from dsquant.utils.ranks import failing_together

KEY = "dsquant_weights"  # in a model file: each packed weight's name, with its Packing.to_dict()


@functools.cache
def install() -> None:
    route(DeepSpeedEngine, "_get_param_fragment_func", _fragment)
    route(DeepSpeedEngine, "_restore_frozen_param_fragment", _restore_fragment)
    route(DeepSpeedEngine, "_common_checkpoint_state", _add_packings)
    route(DeepSpeedEngine, "save_checkpoint", _save)
    route(DeepSpeedEngine, "_load_checkpoint", _load_model_file)
    route(DeepSpeedEngine, "load_module_state_dict", _check_packings)
    route(DeepSpeedEngine, "_zero3_consolidated_16bit_state_dict", _consolidate)
    route(DeepSpeedEngine, "save_16bit_model", _save_16bit)


def _packings(engine: Any) -> dict[str, Packing]:
    named = engine.module.named_parameters(remove_duplicate=False)
    return {name: packing for name, param in named if (packing := partitions.packing_in(param))}


def _fragment(original: Method, engine: Any, param: Any) -> Any:
    """For a partition on NVMe, DeepSpeed would save the placeholder that stands in memory."""
    return partitions.local_values(param) if is_in_our_swapper(param) else original(engine, param)


def _restore_fragment(original: Method, engine: Any, param: Any, saved: torch.Tensor) -> None:
    if partitions.is_partitioned(param) and saved.dim() == 0:
        return  # that placeholder, which DeepSpeed would copy into every element
    if not is_in_our_swapper(param):
        original(engine, param, saved)
    elif saved.numel() == param.ds_tensor.ds_numel:
        param.nvme_swapper.overwrite(param, saved)
    else:
        raise CheckpointError(
            f"{engine.param_names[param]} has {param.ds_tensor.ds_numel} elements on this rank, "
            f"and was saved with {saved.numel()}"
        )


def _add_packings(original: Method, engine: Any, *args: Any, **kwargs: Any) -> Any:
    state = original(engine, *args, **kwargs)
    if packings := _packings(engine):
        state[KEY] = {name: packing.to_dict() for name, packing in packings.items()}
    return state


def _save(original: Method, engine: Any, *args: Any, **kwargs: Any) -> Any:
    """Frozen weights are copied from their swap files, and one rank's may be damaged."""
    arguments = inspect.signature(original).bind(engine, *args, **kwargs).arguments
    frozen = (param for param in engine.module.parameters() if not param.requires_grad)
    swapped = list(filter(is_in_our_swapper, frozen))
    if swapped and not arguments.get("exclude_frozen_parameters"):
        with failing_together():
            for param in swapped:
                partitions.local_values(param)  # which checks its file
    if not _packings(engine):
        return original(engine, *args, **kwargs)
    with swapped_checkpoints.files_of(engine):
        return original(engine, *args, **kwargs)


def _load_model_file(original: Method, engine: Any, *args: Any, **kwargs: Any) -> Any:
    """It writes swap files, and one rank's disk may be full."""
    with failing_together() if _packings(engine) else contextlib.nullcontext():
        return original(engine, *args, **kwargs)


def _check_packings(
    original: Method, engine: Any, checkpoint: dict[str, Any], *args: Any, **kwargs: Any
) -> None:
    """Packed bytes do not say what they are, and those of another format can have their size."""
    described = checkpoint.pop(KEY, {})
    if not isinstance(described, Mapping):
        raise CheckpointError(f'"{KEY}" is damaged')
    saved = {name: Packing.from_dict(fields, name) for name, fields in described.items()}
    live, fragments = _packings(engine), checkpoint.get(FROZEN_PARAM_FRAGMENTS) or {}
    params = dict(engine.module.named_parameters(remove_duplicate=False))
    stacks = [name for name, packing in live.items() if isinstance(packing, StackPacking)]
    if saved and stacks and saved.keys().isdisjoint(stacks):  # even if frozen weights are left out
        raise CheckpointError(
            f"{stacks[0]} is quantized, and the checkpoint's job left its experts unquantized. To "
            'resume it, give "experts": false in dsquant.weights, or experts=False to load_model '
            "or quantize_weights"
        )
    for name in sorted((saved.keys() | live.keys()) & params.keys()):
        stored = fragments.get(name, checkpoint["module"].get(name))
        if stored is None or not stored.numel():
            continue  # left out by exclude_frozen_parameters
        if name not in saved and name not in fragments:
            continue  # whole floats, which the layer quantizes
        if saved.get(name) != live.get(name) or stored.dtype != params[name].dtype:
            raise CheckpointError(
                f"{name} was saved as {_describe(saved.get(name), stored)}, and the model holds "
                f"{_describe(live.get(name), params[name])}. Quantize the two alike"
            )
    original(engine, checkpoint, *args, **kwargs)


def _describe(packing: Packing | None, holder: torch.Tensor) -> str:
    return f"{packing} in a {holder.dtype} engine" if packing else f"unquantized {holder.dtype}"


def _decoded(engine: Any, state: dict[str, Any]) -> dict[str, Any]:
    """A 16-bit model is for programs that know nothing of dsquant. Ties stay ties."""
    decoded: dict[int, torch.Tensor] = {}
    for name, param in engine.module.named_parameters(remove_duplicate=False):
        if name in state and (packing := partitions.packing_in(param)):
            if id(param) not in decoded:
                values = weight_kernels.dequantize(packing, packing.unflatten(state[name].cpu()))
                decoded[id(param)] = values.to(param.dtype)
            state[name] = decoded[id(param)]
    return state


def _consolidate(original: Method, engine: Any, *args: Any, **kwargs: Any) -> Any:
    state = original(engine, *args, **kwargs)
    return state and _decoded(engine, state)


def _save_16bit(original: Method, engine: Any, *args: Any, **kwargs: Any) -> Any:
    if engine.global_rank != 0 or not _packings(engine):
        return original(engine, *args, **kwargs)
    plain = engine.module_state_dict  # what it saves below stage 3
    vars(engine)["module_state_dict"] = lambda **options: _decoded(engine, plain(**options))
    try:
        return original(engine, *args, **kwargs)
    finally:
        del vars(engine)["module_state_dict"]
