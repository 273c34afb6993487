"""Putting a packed weight into a module, which keeps its code: the weight does the work."""

from typing import Any

import torch
from torch import nn

from dsquant.errors import CheckpointError, ConfigError
from dsquant.formats.packing import Packing
from dsquant.fsdp.dtensors import distribute_like
from dsquant.kernels import weights as weight_kernels
from dsquant.tensors import QuantizedWeight
from dsquant.utils import names
from dsquant.weights.experts import choose_forward
from dsquant.weights.flat_parameter import adapt_class, layout_of, to_flat_parameter
from dsquant.weights.slots import WEIGHT, Slot, named_slots, slots_in

Holders = dict[int, list[Slot]]


def packing_of(layer: nn.Module, attribute: str = WEIGHT) -> Packing | None:
    """How a weight is stored, or None if it is not quantized. Under FSDP2, its local shard.

    Args:
        layer: the module that holds the weight.
        attribute: the weight's name in that module.
    """
    weight = Slot(layer, attribute).parameter
    if layout := layout_of(weight):
        return layout.packing
    weight = getattr(weight, "_local_tensor", weight)
    return weight.packing if isinstance(weight, QuantizedWeight) else None


def packed_slots(model: nn.Module) -> dict[str, Slot]:
    return {name: slot for name, slot in named_slots(model) if packing_of(*slot)}


def set_weight(slot: Slot, weight: torch.Tensor) -> nn.Parameter:
    """Register `weight`: a `QuantizedWeight`, a flat parameter or plain floats."""
    if not isinstance(weight, nn.Parameter):
        weight = nn.Parameter(weight, requires_grad=False)
    module = slot.module
    module._parameters[slot.attribute] = weight
    adapt_class(module)
    if slot.is_stack:
        choose_forward(module, quantized=any(packing_of(*each) for each in slots_in(module)))
    hooks = (getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values())
    if packing_of(*slot) and _pack_incoming not in hooks:
        module.register_load_state_dict_pre_hook(_pack_incoming)
    return weight


def holders_of(model: nn.Module) -> Holders:
    """Where each parameter is registered, by its id."""
    holders: Holders = {}
    for _, slot in named_slots(model):
        holders.setdefault(id(slot.parameter), []).append(slot)
    return holders


def replace_weight(
    model: nn.Module, old: torch.Tensor, new: torch.Tensor, holders: Holders | None = None
) -> nn.Parameter:
    """Replace `old` in every slot, so that ties stay. In a loop, pass `holders_of(model)`."""
    holders = holders_of(model) if holders is None else holders
    new = new if isinstance(new, nn.Parameter) else nn.Parameter(new, requires_grad=False)
    holders[id(new)] = holders.pop(id(old), [])
    for slot in holders[id(new)]:
        set_weight(slot, new)
    return new


def mark_model(model: nn.Module) -> None:
    """Name the packed weights for errors, and tell peft, TRL and Trainer whether there are any."""
    names.remember((n, p) for n, p in model.named_parameters() if isinstance(p, QuantizedWeight))
    # They ask for this flag or for is_loaded_in_4bit, under which transformers imports
    # bitsandbytes. accelerate would refuse to train a flagged model that it has offloaded.
    if hasattr(type(model), "from_pretrained") and not hasattr(model, "hf_device_map"):
        vars(model)["is_loaded_in_8bit"] = bool(packed_slots(model))


def flatten_weights(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Turn each `QuantizedWeight` into a flat parameter of `dtype`, or of its own."""
    holders = holders_of(model)
    for slot in packed_slots(model).values():
        if isinstance(weight := slot.parameter, QuantizedWeight):
            replace_weight(model, weight, to_flat_parameter(weight, dtype), holders)


def _pack_incoming(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
) -> None:
    """Lets `load_state_dict` take packed, flat or full-precision weights. Pickles name this."""
    assigning = metadata.get("assign_to_params_buffers", False)
    for slot in slots_in(module):
        key, held, packing = prefix + slot.attribute, slot.parameter, packing_of(*slot)
        if packing is None or not isinstance(given := state.get(key), torch.Tensor):
            continue
        if hasattr(held, "_local_tensor"):
            if assigning and hasattr(given, "_local_tensor"):  # copy_ would quantize by itself
                state[key] = _packed_shard(given, packing, key)
        elif given.numel():  # ZeRO-3 saves an empty tensor in a partitioned weight's place
            _refuse_other_half(given, held, packing, key)
            weight = _as_packed(given, packing, key, any_packing=assigning)
            if layout := layout_of(held):
                state[key] = to_flat_parameter(weight, layout.dtype)
            else:
                state[key] = weight if isinstance(given, QuantizedWeight) else weight.to(held.dtype)


def _refuse_other_half(given: torch.Tensor, held: torch.Tensor, packing: Packing, key: str) -> None:
    """Flat bfloat16 and float16 weights have the same size, so no other check tells them apart."""
    halves = {given.dtype, packing.dtype} == {torch.bfloat16, torch.float16}
    if given.dim() == 1 and halves and given.dtype != held.dtype:
        raise CheckpointError(
            f"{key} is flat {given.dtype}, and the layer was quantized from {packing.dtype}. "
            "Quantize the two alike; if they were, pass the tensor viewed as torch.uint8."
        )


def _packed_shard(given: Any, packing: Packing, key: str) -> Any:
    """For a DTensor. An empty shard may come without its other dimensions."""
    local = given.to_local() if packing.shape[0] else given.to_local().reshape(packing.shape)
    shard = _as_packed(local, packing, key, any_packing=True).to(given.dtype)
    return distribute_like(given, shard, tuple(given.shape))


def _as_packed(
    given: torch.Tensor, packing: Packing, key: str, any_packing: bool
) -> QuantizedWeight:
    try:
        if isinstance(given, QuantizedWeight) and given.is_whole:
            weight = given
        elif given.dim() == 1:
            weight = QuantizedWeight.from_flat(packing, given)
        else:
            values = given.dequantize() if isinstance(given, QuantizedWeight) else given
            return QuantizedWeight(packing, weight_kernels.quantize(packing, values))
    except (ConfigError, CheckpointError) as error:
        raise CheckpointError(f"{key}: {error}") from None
    if weight.packing != packing and not (any_packing and weight.shape == packing.shape):
        raise CheckpointError(
            f"{key} is stored as {weight.packing}, and the layer holds {packing}. Quantize the "
            "model alike, or pass assign=True to take the weight as it is stored."
        )
    weight_kernels.check(weight.packing, weight.parts, key)
    return weight
