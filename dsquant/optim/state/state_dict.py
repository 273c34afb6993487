"""One parameter's state to and from its stored form."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from dsquant import kernels
from dsquant.errors import CheckpointError, ConfigError
from dsquant.formats.state import Encoded, Layout
from dsquant.fsdp import flat_parameters
from dsquant.fsdp.dtensors import cut_dimensions, distribute_like, gathered, local, shard_like
from dsquant.optim.state import foreign, master_weights
from dsquant.optim.state.buffers import Buffers, bits_of
from dsquant.tensors import QuantizedState, stored


def pack(state: Mapping[str, Any]) -> dict[str, Any]:
    """Quantized moments become dicts of plain tensors, which share the live state's memory."""
    return {
        key: master_weights.pack(value) if key == master_weights.KEY else _pack_moment(value)
        for key, value in state.items()
    }


def as_floats(state: Mapping[str, Any]) -> dict[str, Any]:
    """For FSDP1, which cuts and joins the moments itself, and wants all else equal on all ranks.

    They are decoded into host memory, since the device may have no room for them.
    """
    floats = {key: value for key, value in state.items() if key != "noise_key"}
    for key, value in floats.items():
        if isinstance(value, QuantizedState):
            floats[key] = value.dequantize().cpu()
        elif key == master_weights.KEY:
            floats[key] = master_weights.as_floats(value.cpu())
    return floats


def notes(saved: Mapping[Any, Any], groups: list[dict[str, Any]]) -> dict[Any, Any]:
    """What a script keeps in `optimizer.state` beside the parameters' dicts, as PyTorch allows."""
    known = {key for group in groups for key in group["params"]}
    return {
        k: value for k, value in saved.items() if k not in known and not isinstance(value, Mapping)
    }


def shares_memory(saved: Any, live: Mapping[torch.Tensor, Mapping[str, Any]]) -> bool:
    """Whether `saved` came from this state's own state_dict(), as for loading in place."""

    def addresses(nest: Any) -> set[int]:
        tensors = (local(leaf) for leaf in tree_leaves(nest) if torch.is_tensor(leaf))
        return {tensor.data_ptr() for tensor in tensors if type(tensor) is torch.Tensor} - {0}

    own = [pack(state) for state in live.values() if isinstance(state, Mapping)]
    return bool(addresses(saved) & addresses(own))


def _pack_moment(moment: Any) -> Any:
    shard = local(moment)
    if not isinstance(shard, QuantizedState):
        return moment
    codec, layout, codes, scales = shard.require_whole("state_dict()")
    whole = Layout(tuple(moment.shape), layout.block_size, layout.row_dims)
    codes = distribute_like(moment, codes, whole.codes_shape(codec))
    scales = distribute_like(moment, scales, whole.scales_shape(codec))
    return stored.pack(Encoded(codec, whole, codes, scales))


def unpack(
    saved: Mapping[str, Any], param: torch.Tensor, buffers: Buffers, name: str, optimizer: str
) -> dict[str, Any]:
    """A copy of `saved` as live state in the form of `buffers`. Warns if that changes its bits.

    `name` and `optimizer` are for messages.
    """
    saved = foreign.translate(saved, buffers.moments, param.shape, name)
    needed = {"step", *(moment.name for moment in buffers.moments)}
    if missing := needed - saved.keys():
        raise CheckpointError(f"{name} lacks {sorted(missing)}; it has {sorted(saved)}")
    if extra := saved.keys() - needed - {"noise_key", master_weights.KEY}:
        raise CheckpointError(f"{name} holds {sorted(extra)}, which this optimizer would drop")
    state, changes = buffers.new_state(param), set()
    state["step"].fill_(_counter(saved["step"], f"step of {name}"))
    state["noise_key"] = _counter(saved.get("noise_key", buffers.noise_key), f"noise_key of {name}")
    for key, signed, _ in buffers.moments:
        whole = buffers.placement.whole
        changes |= load_moment(state[key], saved[key], whole, f"{key} of {name}", signed)
    if flat_parameters.is_flattened(param):  # FSDP1's state is always stored as floats
        changes = {change for change in changes if not change.startswith("32-bit")}
    if (key := master_weights.KEY) in saved and key in state:
        target = master_weights.pack(state[key])["bytes"]
        changes |= master_weights.load(target, saved[key], f"{key} of {name}")
    elif key in saved:
        changes.add(master_weights.DROPS_CORRECTIONS)
    for change in sorted(changes):
        warnings.warn(f"{optimizer} is converting {change}", stacklevel=1)
    return state


def load_moment(
    target: torch.Tensor, saved: Any, whole: Layout | None, name: str, signed: bool = True
) -> set[str]:
    """Copy a stored moment into a live one, and describe the conversion if there was one.

    `whole` is a layout that is known to suit the shards of `target`.
    """
    shard = _local_shard(saved, target, whole, name)
    try:
        local(target).copy_(shard)
        if bits_of(target) == 32:
            kernels.check_encodable(local(target), signed)
    except ConfigError as error:
        raise CheckpointError(f"{name}: {error}") from error
    before, after = bits_of(shard), bits_of(target)
    return {f"{before}-bit optimizer state to {after} bits"} if before != after else set()


def _counter(value: Any, name: str) -> int:
    number = value.item() if torch.is_tensor(value) and value.numel() == 1 else value
    if not isinstance(number, int | float) or not 0 <= number < 2**63 or number != int(number):
        raise CheckpointError(f"{name} should be a whole number, not {value!r}")
    return int(number)


def _local_shard(saved: Any, param: torch.Tensor, whole: Layout | None, name: str) -> torch.Tensor:
    """This rank's part of a stored moment, as floats or as a QuantizedState."""
    moment, shape = stored.read_moment(saved, name)
    if shape != param.shape:
        raise CheckpointError(f"{name} has shape {shape}, and the parameter {tuple(param.shape)}")
    if not isinstance(moment, Encoded):
        return shard_like(moment, param, name)

    layout = moment.layout
    if layout != whole and any(dim >= len(layout.row_shape) for dim in cut_dimensions(param)):
        encoded = moment.map(gathered)  # blocks of another size may straddle the shards
        stored.check_scales(encoded, name)
        return shard_like(QuantizedState(encoded).dequantize(), param, name)
    layout = Layout(tuple(local(param).shape), layout.block_size, layout.row_dims)
    encoded = moment.map(lambda part: shard_like(part, param, name))._replace(layout=layout)
    stored.check_scales(encoded, name)
    return QuantizedState(encoded)
