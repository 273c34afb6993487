"""Getting a model's weights ready for an engine: quantized as the config says, and made flat."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from dsquant.deepspeed.config import block
from dsquant.deepspeed.weights import partitions
from dsquant.errors import ConfigError
from dsquant.formats.packing import Packing
from dsquant.optim.memory import format_bytes
from dsquant.utils import log
from dsquant.utils.ranks import failing_together
from dsquant.weights.flat_parameter import layout_of, to_flat_parameter
from dsquant.weights.layers import (
    flatten_weights,
    holders_of,
    packed_slots,
    packing_of,
    replace_weight,
    set_weight,
)
from dsquant.weights.quantize import fitting_packings, quantize_chosen
from dsquant.weights.ranges import RangeChooser
from dsquant.weights.selection import announce_out_of_reach, distinct, select_weights
from dsquant.weights.settings import WeightSettings
from dsquant.weights.slots import Slot

Choice = dict[str, tuple[Slot, WeightSettings]]


def has_packed(model: nn.Module) -> bool:
    return bool(packed_slots(model))


def choose(model: nn.Module, config: Mapping[str, Any], trains: bool) -> Choice:
    """The layers that the config has yet to quantize. Without an optimizer, all count as frozen."""
    if settings := block.read_weights(config):
        layers = select_weights(
            model, settings.include, settings.exclude, experts=settings.experts, frozen_only=trains
        )
        if not layers and not has_packed(model):  # DPO has one config for policy and reference
            log.announce(
                "dsquant.weights: this model has no frozen layer to quantize, so it stays as it "
                'is. Embeddings and the output head need an "include".'
            )
        plain = {name: slot for name, slot in distinct(layers).items() if not packing_of(*slot)}
        if (settings.group_size, settings.include) == (None, None):
            fitting = fitting_packings(plain, settings.packing, len(plain))
            plain = {name: plain[name] for name in fitting}
        return {name: (slot, settings) for name, slot in plain.items()}
    by_key, everywhere = block.read_post_init(config), block.read_initialization(config)
    if not (by_key or everywhere):
        return {}
    return choose_by_substring(model, by_key or {"": everywhere}, trains)  # type: ignore[dict-item]


def choose_by_substring(
    model: nn.Module, by_key: Mapping[str, WeightSettings], trains: bool
) -> Choice:
    """DeepSpeed's rule. Its own quantized layers, whose weights are flat, are passed over."""
    chosen, layers = {}, select_weights(model, "*", experts=False, frozen_only=trains)
    for key in by_key:
        if not any(key in name for name in layers):
            log.announce(f"weight_quantization: no frozen layer's name contains {key!r}")
    for name, slot in layers.items():
        keys = [key for key in by_key if key in name]
        if len(keys) > 1:
            raise ConfigError(f"weight_quantization.post_init_quant: {name} matches each of {keys}")
        if keys and len(partitions.whole_shape(slot.parameter)) == 2:
            chosen[name] = slot, by_key[keys[0]]
    return _still_plain(chosen)


def _still_plain(chosen: Choice) -> Choice:
    slots = distinct({name: slot for name, (slot, _) in chosen.items()})
    return {name: chosen[name] for name, slot in slots.items() if not packing_of(*slot)}


def quantize(model: nn.Module, chosen: Choice, dtype: torch.dtype | None) -> None:
    """One weight at a time, after checking all. `dtype` is what the engine will cast them to."""
    packings, choosers = {}, {}
    with failing_together():
        for name, (slot, settings) in chosen.items():
            packings[name] = _checked_packing(name, slot, settings, dtype)
            choosers[name] = RangeChooser([packings[name]], settings.arguments()["observer"], False)
    holders, registries = holders_of(model), partitions.external_registries(model)
    for name, (slot, _) in chosen.items():
        old, packing = slot.parameter, packings[name]
        values = partitions.whole_values(old).to(packing.dtype)
        with failing_together():
            new = quantize_chosen(name, values, packing, choosers[name])
        del values
        if partitions.is_partitioned(old):
            flat = to_flat_parameter(new)
            partitions.set_name(flat, slot.parameter_name(name))
            partitions.partition_like(old, flat)
            replace_weight(model, old, flat, holders)
            partitions.give_up(old, flat, registries)
        else:
            replace_weight(model, old, new, holders)
        old.requires_grad_(False)


def _checked_packing(
    name: str, slot: Slot, settings: WeightSettings, dtype: torch.dtype | None
) -> Packing:
    weight = slot.parameter
    packing = settings.packing(name, slot, None if partitions.is_partitioned(weight) else dtype)
    values = partitions.unpadded_values(weight)
    if values.is_meta:
        raise ConfigError(f"{name}: cannot quantize a weight on the meta device")
    if values.numel() and not torch.stack(values.aminmax()).to(packing.dtype).isfinite().all():
        raise ConfigError(f"{name}: cannot quantize values that are not finite in {packing.dtype}")
    return packing


def flatten(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Bytes viewed as the engine's dtype survive its casts, broadcasts and partitions."""
    flatten_weights(model, dtype)
    for slot in packed_slots(model).values():
        if layout := layout_of(weight := slot.parameter):
            set_weight(slot, weight)  # it may have come by tying, or from zero.Init
            if dtype not in (None, layout.dtype):
                partitions.view_as(weight, dtype)


def announce(model: nn.Module) -> None:
    layouts = [layout for param in model.parameters() if (layout := layout_of(param))]
    packed = sum(layout.packing.nbytes for layout in layouts)
    plain = sum(torch.Size(packing.shape).numel() * dtype.itemsize for packing, dtype in layouts)
    formats = "/".join(sorted({layout.packing.format for layout in layouts}))
    log.announce(
        f"{len(layouts)} {formats} weights take {format_bytes(packed)} in all, against "
        f"{format_bytes(plain)} unquantized"
    )
    announce_out_of_reach(model)
