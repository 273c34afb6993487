"""A model's master weights, out to float32 and back in."""

from collections.abc import Mapping
from typing import Any

import torch

from dsquant.errors import UnsupportedError
from dsquant.fsdp import flat_parameters
from dsquant.fsdp.dtensors import distribute_like, local
from dsquant.optim.state import master_weights
from dsquant.optim.state.keeper import StateKeeper


def _trained(optimizer: StateKeeper[Any], model: torch.nn.Module) -> dict[str, Any]:
    """The entries of the model's state dict that are the optimizer's parameters."""
    ours = {param for param, _ in optimizer.each_parameter() if param.requires_grad}
    if any(map(flat_parameters.is_flattened, ours)):
        raise UnsupportedError("FSDP1 flattens its parameters; use FSDP2 for float32 weights")
    entries = model.state_dict(keep_vars=True)
    found = {
        key: value for key, value in entries.items() if torch.is_tensor(value) and value in ours
    }
    if not found:
        raise UnsupportedError(
            f"this {type(optimizer).__name__} holds none of the model's parameters. Under "
            "DeepSpeed, use dsquant.deepspeed.fp32_state_dict(engine) and load_fp32_state_dict."
        )
    return found


def fp32_state_dict(optimizer: StateKeeper[Any], model: torch.nn.Module) -> dict[str, Any]:
    """`model.state_dict()`, with this optimizer's parameters as float32 master weights."""
    trained, floats = _trained(optimizer, model), {}
    for param in set(trained.values()):  # tied entries stay one tensor
        correction = local(optimizer.state.get(param, {}).get(master_weights.KEY))
        values = master_weights.join(local(param).detach(), correction)
        floats[param] = distribute_like(param, values, param.shape)
    state_dict = model.state_dict()
    state_dict.update({key: floats[param] for key, param in trained.items()})
    return state_dict


@torch.no_grad()
def load_fp32_state_dict(
    optimizer: StateKeeper[Any], model: torch.nn.Module, state_dict: Mapping[str, Any]
) -> None:
    """`model.load_state_dict(state_dict)`, keeping as much precision as `master_bits` can."""
    keys = {param: key for key, param in _trained(optimizer, model).items()}
    model.load_state_dict(state_dict)
    for param, settings in optimizer.each_parameter():
        if param.requires_grad:
            # Make state for all: once any state exists, DCP loads only those that do.
            state = optimizer.ensure_state(param, settings)
            if master_weights.KEY in state and param in keys:
                values = local(state_dict[keys[param]]).to(local(param).device)
                weight, correction = master_weights.split(values, param.dtype, settings.master_bits)
                local(param).copy_(weight)
                local(state[master_weights.KEY]).copy_(correction)
