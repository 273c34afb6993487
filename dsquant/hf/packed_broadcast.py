"""Packed weights under accelerate's `cpu_ram_efficient_loading`, where rank 0 sends the model."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, distribute_tensor

from dsquant.fsdp.dtensors import local
from dsquant.tensors import QuantizedWeight


def load_full_state_dict(original: Callable[..., Any], _: None, args: Any, kwargs: Any) -> Any:
    """Wraps `fsdp2_load_full_state_dict`, whose other ranks would receive packed bytes as floats.

    Packed weights are sent here and hidden from accelerate, which sends the rest.
    """
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    accelerator, model, received = given["accelerator"], given["model"], {}
    for name, empty in model.state_dict().items():
        if isinstance(local(empty), QuantizedWeight):
            whole = given["full_sd"][name] if accelerator.is_main_process else None
            shard = _from_rank_0(whole, empty, accelerator.device)
            offloaded = given.get("cpu_offload") and isinstance(shard, DTensor)
            received[name] = shard.cpu() if offloaded else shard

    def hide(module: Any, state: dict[str, Any], *_: Any) -> None:
        for name in received:
            del state[name]

    with (
        model.register_state_dict_post_hook(hide),
        model.register_load_state_dict_pre_hook(lambda _, state, *__: state.update(received)),
    ):
        return original(*args, **kwargs)


def _from_rank_0(whole: Any, empty: Any, device: torch.device) -> torch.Tensor:
    """This rank's part of `whole`, laid out as `empty` is."""
    shard: Any = local(empty)
    packing = shard.packing.resized(0, len(empty))
    weight = QuantizedWeight(packing, packing.zeros(device))
    if whole is not None:
        weight.copy_(whole)
    flat = weight.to_flat(torch.uint8)
    dist.broadcast(flat, src=0)
    weight = QuantizedWeight(packing, packing.unflatten(flat), empty.dtype)
    if not isinstance(empty, DTensor):
        return weight
    return distribute_tensor(weight, empty.device_mesh, empty.placements, src_data_rank=None)
