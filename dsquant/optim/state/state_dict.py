"""One parameter's state to and from its stored form."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from dsquant.errors import CheckpointError, ConfigError
from dsquant.formats.state import CORRECTION_DTYPES, Encoded, Layout
from dsquant.fsdp import flat_parameters
from dsquant.fsdp.dtensors import cut_dimensions, distribute_like, gathered, local, shard_like
from dsquant.optim.state import foreign, master_weights
from dsquant.optim.state.buffers import Buffers, as_moment, bits_of, step_counter
from dsquant.tensors import QuantizedState, stored

DROPS_CORRECTIONS = "master weights to the weights' own bits, without their corrections"
SHORTENS_CORRECTIONS = "32-bit master weights to 24 bits"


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

    return bool(
        addresses(saved) & addresses([pack(s) for s in live.values() if isinstance(s, Mapping)])
    )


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
    saved: Mapping[str, Any], param: torch.Tensor, buffers: Buffers, name: str
) -> tuple[dict[str, Any], set[str]]:
    """New live state as `buffers` says, and a description of each conversion that this took."""
    kinds, placement = buffers.moments, buffers.placement
    saved = foreign.translate(saved, kinds, param.shape, name)
    needed = {"step", *(kind.name for kind in kinds)}
    if missing := needed - saved.keys():
        raise CheckpointError(f"{name} lacks {sorted(missing)}; it has {sorted(saved)}")
    if extra := saved.keys() - needed - {"noise_key", master_weights.KEY}:
        raise CheckpointError(f"{name} holds {sorted(extra)}, which this optimizer would drop")
    state: dict[str, Any] = {
        key: _counter(saved[key], f"{key} of {name}")
        for key in ("step", "noise_key")
        if key in saved
    }
    state["step"] = step_counter(state["step"])
    converted = set()
    for kind, codec in zip(kinds, placement.codecs, strict=True):
        moment_name = f"{kind.name} of {name}"
        shard = local_shard(saved[kind.name], param, placement.whole, moment_name)
        try:
            encoded = buffers.recode(shard, codec)
        except ConfigError as error:
            raise CheckpointError(f"{moment_name}: {error}") from error
        state[kind.name] = as_moment(param, encoded)
        before = bits_of(shard)
        # FSDP1's state is always stored as floats.
        if before != codec.bits and not (before == 32 and flat_parameters.is_flattened(param)):
            converted.add(f"{before}-bit optimizer state to {codec.bits} bits")

    correction = buffers.new_correction()
    if correction is not None:
        state[master_weights.KEY] = distribute_like(param, correction, tuple(param.shape))
    if master_weights.KEY in saved:
        its_name = f"{master_weights.KEY} of {name}"
        shard = _local_correction(saved[master_weights.KEY], param, its_name)
        if correction is None:
            converted.add(DROPS_CORRECTIONS)
        else:
            correction.copy_(master_weights.recode(shard, correction.dtype, its_name))
            if (shard.dtype, correction.dtype) == (torch.int16, torch.int8):
                converted.add(SHORTENS_CORRECTIONS)
    return state, converted


def _local_correction(saved: Any, param: torch.Tensor, name: str) -> torch.Tensor:
    if torch.is_tensor(saved) and saved.dtype in CORRECTION_DTYPES.values():  # live state
        saved = master_weights.pack(saved)
    stored_form = master_weights.stored_tensor(saved, param.shape, name)
    return master_weights.from_stored(shard_like(stored_form, param, name))


def _counter(value: Any, name: str) -> int:
    number = value.item() if torch.is_tensor(value) and value.numel() == 1 else value
    if not isinstance(number, int | float) or not 0 <= number < 2**63 or number != int(number):
        raise CheckpointError(f"{name} should be a whole number, not {value!r}")
    return int(number)


def local_shard(saved: Any, param: torch.Tensor, whole: Layout | None, name: str) -> torch.Tensor:
    """This rank's part of a stored moment, as floats or as a QuantizedState.

    `whole` is a layout that is known to suit the shards.
    """
    moment, shape = stored.read_moment(saved, name)
    if shape != param.shape:
        raise CheckpointError(f"{name} has shape {shape}, and the parameter {tuple(param.shape)}")
    if not isinstance(moment, Encoded):
        return shard_like(moment, param, name)

    codec, layout, codes, scales = moment
    if layout != whole and any(dim >= len(layout.row_shape) for dim in cut_dimensions(param)):
        # Blocks of another size may straddle the shards.
        codes, scales = (gathered(part) for part in (codes, scales))
        encoded = Encoded(codec, layout, codes, scales)
        stored.check_scales(encoded, name)
        return shard_like(QuantizedState(encoded).dequantize(), param, name)
    layout = Layout(tuple(local(param).shape), layout.block_size, layout.row_dims)
    encoded = Encoded(
        codec, layout, shard_like(codes, param, name), shard_like(scales, param, name)
    )
    stored.check_scales(encoded, name)
    return QuantizedState(encoded)
