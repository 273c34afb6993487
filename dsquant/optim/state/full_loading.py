"""Fitting a full state dict to a dsquant optimizer, before PyTorch distributes it.

PyTorch sends a rank only the entries that its optimizer has under the same keys. If the saved
moments are floats and the live ones quantized, or the reverse, only rank 0 would get them.
"""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten_with_path

from dsquant.fsdp.dtensors import local
from dsquant.optim.base import QuantizedOptimizer
from dsquant.optim.build import arguments
from dsquant.optim.state import state_dict
from dsquant.optim.state.placement import Placement
from dsquant.tensors import patching
from dsquant.utils import ranks


def install(module: Any) -> None:
    # The one function behind set_state_dict and set_optimizer_state_dict.
    otherwise = "set_state_dict may drop a full state dict's moments if they have another form"
    patching.wrap(module, "_load_optim_state_dict", _load, otherwise)


def _load(original: Callable[..., None], _: Any, args: Any, kwargs: Any) -> None:
    call = inspect.signature(original).bind(*args, **kwargs).arguments
    info, saved = call["info"], call["state_dict"]
    ours = [each for each in call["optimizers"] if isinstance(each, QuantizedOptimizer)]
    # FSDP1 distributes floats itself.
    if not ours or not (info.handle_optim and info.full_state_dict) or info.fsdp_modules:
        return original(**call)
    near = local(next(call["model"].parameters())).device
    together = ranks.failing_together(near=near, name_rank=False)
    with together if info.broadcast_from_rank0 else contextlib.nullcontext():
        for optimizer in ours if "state" in (saved or ()) else ():  # accelerate passes None
            saved = _fitted(saved, optimizer, info.fqn_param_mapping)
    original(**call | {"state_dict": saved})


@torch.no_grad()
def _fitted(
    saved: dict[str, Any], optimizer: QuantizedOptimizer[Any], names: dict[Any, Any]
) -> dict[str, Any]:
    """A copy with this optimizer's states in the form that it would save itself."""
    states, own = dict(saved["state"]), set()
    for param, settings in optimizer.each_parameter():
        own.update(names.get(param, ()))
        for name in (name for name in names.get(param, ()) if states.get(name)):
            buffers = optimizer.buffers_of(param, settings)
            whole = torch.empty(param.shape, device="meta")
            codecs, _, layout, *_ = buffers.placement
            buffers = buffers._replace(placement=Placement(codecs, layout, layout), pinned=False)
            expected = buffers._replace(device=whole.device).new_state(whole)
            if _form(states[name]) != _form(state_dict.pack(expected)):
                buffers = buffers._replace(device=torch.device("cpu"))
                names_in_messages = f"the saved {name!r}", type(optimizer).__name__
                state = state_dict.unpack(states[name], whole, buffers, *names_in_messages)
                states[name] = state_dict.pack(state)
    # PyTorch raises on a setting that the optimizer's own groups lack.
    foreign = {*arguments.KEYWORDS, "amsgrad"}.difference(*optimizer.param_groups)
    groups = [
        {key: group[key] for key in group if key not in foreign or own.isdisjoint(group["params"])}
        for group in saved["param_groups"]
    ]
    return {**saved, "state": states, "param_groups": groups}


def _form(state: Any) -> dict[Any, Any]:
    return {path: getattr(leaf, "shape", None) for path, leaf in tree_flatten_with_path(state)[0]}
