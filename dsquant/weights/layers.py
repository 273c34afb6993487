"""Giving a layer a packed weight. It keeps its class and its code: the weight does the work."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from dsquant.errors import CheckpointError, ConfigError
from dsquant.formats.packing import Packing
from dsquant.fsdp.dtensors import distribute_like
from dsquant.tensors import QuantizedWeight
from dsquant.weights.flat_parameter import adapt_class, layout_of, to_carrier
from dsquant.weights.selection import stored_weight

Layers = nn.Module | Iterable[nn.Module]
Holders = dict[int, list[tuple[nn.Module, str]]]


def packing_of(layer: nn.Module) -> Packing | None:
    """None unless the layer is quantized. Under FSDP2, this describes the local shard."""
    weight = stored_weight(layer)
    if layout := layout_of(weight):
        return layout.packing
    weight = getattr(weight, "_local_tensor", weight)
    return weight.packing if isinstance(weight, QuantizedWeight) else None


def set_weight(layers: Layers, weight: torch.Tensor) -> nn.Parameter:
    """Give one parameter to all `layers`: a `QuantizedWeight`, a carrier or plain floats."""
    if not isinstance(weight, nn.Parameter):
        weight = nn.Parameter(weight, requires_grad=False)
    for layer in [layers] if isinstance(layers, nn.Module) else layers:
        layer._parameters["weight"] = weight
        adapt_class(layer, carries=layout_of(weight) is not None)
        hooks = (getattr(hook, "hook", hook) for hook in layer._load_state_dict_pre_hooks.values())
        if packing_of(layer) and _pack_incoming not in hooks:
            layer.register_load_state_dict_pre_hook(_pack_incoming)
    return weight


def holders_of(model: nn.Module) -> Holders:
    """Where each parameter is registered, by its id."""
    holders: Holders = {}
    for module in model.modules():
        for name, held in module._parameters.items():
            holders.setdefault(id(held), []).append((module, name))
    return holders


def replace_weight(
    model: nn.Module, old: torch.Tensor, new: torch.Tensor, holders: Holders | None = None
) -> nn.Parameter:
    """Wherever `model` holds `old`, so that ties stay. In a loop, pass `holders_of(model)`."""
    holders = holders_of(model) if holders is None else holders
    places = holders.pop(id(old), [])
    others = [(module, name) for module, name in places if name != "weight"]
    if others and layout_of(new):
        raise ConfigError(
            f"{type(others[0][0]).__name__}.{others[0][1]} is tied to a quantized weight. Under "
            "DeepSpeed, only parameters named 'weight' can be; exclude its layer."
        )
    new = set_weight([module for module, name in places if name == "weight"], new)
    for module, name in others:
        module._parameters[name] = new
    holders[id(new)] = places
    return new


def flatten_weights(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Turn each `QuantizedWeight` into a carrier of `dtype`, or of its own, one at a time."""
    holders = holders_of(model)
    for module in model.modules():
        if isinstance(weight := stored_weight(module), QuantizedWeight):
            replace_weight(model, weight, to_carrier(weight, dtype), holders)


def _pack_incoming(
    layer: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
) -> None:
    """`load_state_dict` takes packed, flat or full-precision weights. `state` is its own copy."""
    key, held, packing = f"{prefix}weight", stored_weight(layer), packing_of(layer)
    given = state.get(key)
    if held is None or packing is None or not isinstance(given, torch.Tensor):
        return
    assigning = metadata.get("assign_to_params_buffers", False)
    if hasattr(held, "_local_tensor"):
        if assigning and hasattr(given, "_local_tensor"):  # copy_ would quantize by itself
            state[key] = _packed_shard(given, packing, key)
    elif given.numel():  # ZeRO-3 saves an empty tensor in a partitioned weight's place
        _refuse_other_half(given, held, packing, key)
        weight = _as_packed(given, packing, key, any_packing=assigning)
        if layout := layout_of(held):
            state[key] = to_carrier(weight, layout.dtype)
        else:
            state[key] = weight if isinstance(given, QuantizedWeight) else weight.to(held.dtype)


def _refuse_other_half(given: torch.Tensor, held: torch.Tensor, packing: Packing, key: str) -> None:
    """Flat weights from bfloat16 and float16 have one size, and either's scales look sound."""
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
            return QuantizedWeight(packing, packing.quantize(values))
    except (ConfigError, CheckpointError) as error:
        raise CheckpointError(f"{key}: {error}") from None
    if weight.packing != packing and not (any_packing and weight.shape == packing.shape):
        raise CheckpointError(
            f"{key} is stored as {weight.packing}, and the layer holds {packing}. Quantize the "
            "model alike, or pass assign=True to take the weight as it is stored."
        )
    weight.packing.check(weight.parts, key)
    return weight
