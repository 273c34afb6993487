"""Frozen and packed weights in DeepSpeed's checkpoints and consolidated saves."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from deepspeed.checkpoint.constants import FROZEN_PARAM_FRAGMENTS

from dsquant.deepspeed import internals
from dsquant.deepspeed.nvme.parameter_swapper import is_in_our_swapper
from dsquant.deepspeed.patching import Method, Patches, overriding
from dsquant.deepspeed.weights import partitions
from dsquant.errors import CheckpointError
from dsquant.formats.packing import Packing
from dsquant.formats.stack import StackPacking
from dsquant.kernels import weights as weight_kernels
from dsquant.utils.ranks import failing_together

KEY = "dsquant_weights"  # in a model file: each packed weight's name, with its Packing.to_dict()
PATCHES = Patches(needs={"Engine": "module_state_dict param_names"})


def _packings(engine: Any) -> dict[str, Packing]:
    named = engine.module.named_parameters(remove_duplicate=False)
    return {name: packing for name, param in named if (packing := partitions.packing_in(param))}


@PATCHES.wraps("Engine._get_param_fragment_func")
def _fragment(original: Method, engine: Any, param: Any) -> Any:
    """For a partition on NVMe, DeepSpeed would save the placeholder that stands in memory."""
    return partitions.local_values(param) if is_in_our_swapper(param) else original(engine, param)


@PATCHES.wraps("Engine.save_checkpoint")
def _save(original: Method, engine: Any, *args: Any, **kwargs: Any) -> Any:
    """Adds the packings. Frozen weights come from their swap files, and one may be damaged."""
    call = inspect.signature(original).bind(engine, *args, **kwargs)
    arguments = call.arguments
    frozen = (param for param in engine.module.parameters() if not param.requires_grad)
    swapped = list(filter(is_in_our_swapper, frozen))
    if swapped and not arguments.get("exclude_frozen_parameters"):
        with failing_together():
            for param in swapped:
                partitions.local_values(param)  # which checks its file
    if packings := _packings(engine):
        described = {name: packing.to_dict() for name, packing in packings.items()}
        arguments["client_state"] = {**arguments.get("client_state", {}), KEY: described}
    return original(*call.args, **call.kwargs)


@PATCHES.wraps("Engine._load_checkpoint")
def _load_model_file(original: Method, engine: Any, *args: Any, **kwargs: Any) -> Any:
    """It writes swap files, and one rank's disk may be full."""
    with failing_together() if _packings(engine) else contextlib.nullcontext():
        return original(engine, *args, **kwargs)


@PATCHES.wraps("Engine.load_module_state_dict")
def _load_module(
    original: Method, engine: Any, checkpoint: dict[str, Any], *args: Any, **kwargs: Any
) -> None:
    """DeepSpeed would copy a frozen partition on NVMe into its placeholder, and not its file."""
    _check_packings(engine, checkpoint)
    saved, swapped, unchanged = checkpoint.get(FROZEN_PARAM_FRAGMENTS) or {}, {}, {}
    for param, name in engine.param_names.items():
        if param.requires_grad or name not in saved:
            continue
        if (
            saved[name].dim() == 0
            and partitions.is_partitioned(param)
            and internals.is_joined(engine)
        ):
            unchanged[name] = param.ds_tensor  # DeepSpeed saved a placeholder
        elif is_in_our_swapper(param):
            if saved[name].numel() != param.ds_tensor.ds_numel:
                raise CheckpointError(
                    f"{name} has {param.ds_tensor.ds_numel} elements on this rank, and was saved "
                    f"with {saved[name].numel()}"
                )
            unchanged[name], swapped[param] = param.ds_tensor, saved[name]
    if unchanged:
        checkpoint = {**checkpoint, FROZEN_PARAM_FRAGMENTS: {**saved, **unchanged}}
    original(engine, checkpoint, *args, **kwargs)
    for param, values in swapped.items():
        param.nvme_swapper.overwrite(param, values)


def _check_packings(engine: Any, checkpoint: dict[str, Any]) -> None:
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


@PATCHES.wraps("Engine._zero3_consolidated_16bit_state_dict")
def _consolidate(original: Method, engine: Any, *args: Any, **kwargs: Any) -> Any:
    """DeepSpeed would save packed bytes as if they were 16-bit weights."""
    state = original(engine, *args, **kwargs)
    return state and _decoded(engine, state)


@PATCHES.wraps("Engine.save_16bit_model")
def _save_16bit(original: Method, engine: Any, *args: Any, **kwargs: Any) -> Any:
    """Likewise below stage 3, where it saves `module_state_dict()`."""
    if engine.global_rank != 0 or not _packings(engine):
        return original(engine, *args, **kwargs)
    plain = engine.module_state_dict
    with overriding(engine, module_state_dict=lambda **given: _decoded(engine, plain(**given))):
        return original(engine, *args, **kwargs)
