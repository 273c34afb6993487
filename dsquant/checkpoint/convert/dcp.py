"""`dsquant convert` for distributed checkpoints (DCP). It needs no model, no ranks and no GPU.

DCP loads into the new optimizer's state dict, so the output must have exactly its entries.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DeviceMesh, DTensor, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from dsquant import kernels
from dsquant.checkpoint.convert import dcp_optimizers, optimizers
from dsquant.checkpoint.convert.conversion import ConvertOptions, Plan
from dsquant.checkpoint.convert.dcp_optimizers import Node, SavedOptimizer, State
from dsquant.checkpoint.convert.optimizers import Group
from dsquant.checkpoint.convert.segments import check_values
from dsquant.checkpoint.dcp_files import METADATA, Reader, Writer
from dsquant.errors import CheckpointError, UnsupportedError
from dsquant.formats.state import Codec, Encoded, Layout
from dsquant.kernels import noise
from dsquant.kernels.rules import Moment
from dsquant.optim.state import master_weights
from dsquant.optim.state.buffers import step_counter
from dsquant.optim.state.placement import place
from dsquant.tensors import stored

_BYTES_PER_ITEM = 2304  # an upper bound on the overhead of a chunk or a small value


class _Change(NamedTuple):
    """Entries to write in place of some of the source's."""

    replaced: list[str]
    size: int
    write: Callable[[Writer], None]


class _SavedMoment(NamedTuple):
    key: str
    shape: tuple[int, ...]
    pieces: tuple[int, ...]  # the number of shards along each dimension
    format: tuple[Codec, Layout] | None  # None for floats


def plan(folder: Path, options: ConvertOptions) -> Plan:
    options.refuse(
        ["world_size", "stage", "deepspeed_config", "universal"],
        f"{folder} is a DCP checkpoint, which loads at any world size",
    )
    reader, changes = Reader(folder), list[_Change]()
    before, after = [], []
    for saved in dcp_optimizers.find(reader):
        groups = optimizers.convert_groups(saved.groups, saved.kind, options)
        wrapper = options.wrapper or ("fsdp1" if _is_ours_under_fsdp1(saved) else None)
        changes += _group_changes(saved, groups)
        for state in saved.states:
            group = groups[state.group]
            _require_corrections_fit(state.node, group, wrapper)
            changes.append(_counter_change(reader, saved, state, group, wrapper))
            changes += _moment_changes(reader, saved, state, group, wrapper)
        before.append(optimizers.describe(saved.groups, saved.kind))
        after.append(optimizers.describe(groups, saved.kind))
    replaced = {key for change in changes for key in change.replaced}
    kept = [key for key in reader.entries if key not in replaced]

    def write(output: Path) -> None:
        writer = Writer(output, reader)
        for key in kept:
            writer.copy(key)
        for change in changes:
            change.write(writer)
        writer.finish()

    size = sum(item.length for key in kept for item in reader.items[key])
    size += (folder / METADATA).stat().st_size + sum(change.size for change in changes)
    entries = [METADATA, *reader.files, *(path.name for path in folder.glob("*.distcp"))]
    return Plan(", ".join(["DCP", *before]), ", ".join(["DCP", *after]), entries, size, 0, write)


def _is_ours_under_fsdp1(saved: SavedOptimizer) -> bool:
    keyless = any("noise_key" not in state.node.names for state in saved.states)
    return keyless and optimizers.is_ours(saved.groups[0])


def _was_dtensor(moment: _SavedMoment, saved: SavedOptimizer, state: State) -> bool:
    """A guess. If it is wrong, the output's keys will not match, and DCP will refuse them."""
    group = saved.groups[state.group]
    moments, bits = saved.kind.moments_of(group), optimizers.bits_of(group)
    if_plain = place(torch.empty(moment.shape, device="meta"), moments, bits)
    return math.prod(moment.pieces) > 1 or (if_plain.codecs[0].quantized and not moment.format)


def _group_changes(saved: SavedOptimizer, groups: list[Group]) -> Iterator[_Change]:
    for node, old, new in zip(saved.group_nodes, saved.groups, groups, strict=True):
        new = {**optimizers.defaults(saved.kind, optimizers.is_ours(new)), **new}
        values = {name: value for name, value in new.items() if name not in old or name == "bits"}
        replaced = [node.stem + name for name in old if name not in new or name in values]
        yield _Change(replaced, _BYTES_PER_ITEM * len(values), partial(_add, node, values))


def _add(node: Node, values: dict[str, Any], writer: Writer) -> None:
    for name, value in values.items():
        writer.add(*node.entry(name), value)


def _require_corrections_fit(node: Node, group: Group, wrapper: str | None) -> None:
    """Corrections can only be copied, since nothing says which entry is their weight."""
    if not (names := [name for name in node.names if name.partition(".")[0] == master_weights.KEY]):
        return
    if not optimizers.is_ours(group):
        problem = "which PyTorch's optimizers have no place for"
    elif (names == [master_weights.KEY]) != (wrapper == "fsdp1"):
        problem = "which FSDP1 stores otherwise than the other wrappers"
    else:
        return
    raise UnsupportedError(
        f"{node.stem}{master_weights.KEY} holds the low bits of a master weight, {problem}. "
        "Export the weights with optimizer.fp32_state_dict(model). For the moments, load the state "
        "dict into an optimizer without master_bits, and save that."
    )


def _counter_change(
    reader: Reader, saved: SavedOptimizer, state: State, group: Group, wrapper: str | None
) -> _Change:
    node, ours, step = state.node, optimizers.is_ours(group), optimizers.UNCOUNTED
    if "step" in node.names:
        where = f"{node.stem}step in {reader.folder}"
        step = optimizers.whole_number(reader.read(node.stem + "step"), where)
    counters: dict[str, Any] = {}
    if optimizers.counts_steps(saved.kind, group):
        counters["step"] = step_counter(step) if ours else torch.tensor(float(step))
    if ours and wrapper != "fsdp1":
        kept = "noise_key" in node.names
        key = reader.read(node.stem + "noise_key") if kept else noise.digest(state.position)
        counters["noise_key"] = key
    replaced = [node.stem + name for name in optimizers.COUNTERS]
    return _Change(replaced, _BYTES_PER_ITEM * len(counters), partial(_add, node, counters))


def _moment_changes(
    reader: Reader, saved: SavedOptimizer, state: State, group: Group, wrapper: str | None
) -> Iterator[_Change]:
    node, moments = state.node, saved.kind.moments_of(group)
    found = [_saved_moment(reader, node, moment) for moment in moments]
    if len({moment.shape for moment in found}) > 1:
        shapes = ", ".join(f"{moment.key} is {moment.shape}" for moment in found)
        raise CheckpointError(f"the moments in {reader.folder} differ in shape: {shapes}")
    bits = 32 if wrapper == "fsdp1" else optimizers.bits_of(group)  # FSDP1 saves floats
    sharded = wrapper == "fsdp2" if wrapper else _was_dtensor(found[0], saved, state)
    try:
        placement = place(_meta_parameter(found[0], sharded), moments, bits)
    except UnsupportedError as error:
        raise UnsupportedError(f"{node.stem[:-1]}: {error}") from error
    for moment, old, codec in zip(moments, found, placement.codecs, strict=True):
        replaced = [node.stem + n for n in node.names if n.partition(".")[0] == moment.name]
        layout, pieces = placement.whole, math.prod(old.pieces)
        items = pieces
        if codec.quantized:
            packed = stored.pack(Encoded.zeros(codec, layout, "meta"))
            items = 2 * pieces + len(list(_leaves(packed)))
        size = layout.nbytes(codec) + _BYTES_PER_ITEM * items
        yield _Change(replaced, size, partial(_recode, reader, node, moment, old, codec, layout))


def _saved_moment(reader: Reader, node: Node, moment: Moment) -> _SavedMoment:
    key = node.stem + moment.name
    if key in reader.entries:
        entry = reader.tensor_entry(key)
        shape, found = tuple(entry.size), None
        if not entry.properties.dtype.is_floating_point:
            raise CheckpointError(f"{key} in {reader.folder} is {entry.properties.dtype}")
    else:
        encoded = _unpack(reader, node, moment, with_data=False)
        entry = reader.tensor_entry(f"{key}.codes")
        shape, found = encoded.layout.shape, (encoded.codec, encoded.layout)
    # Codes fold the trailing dimensions into one, so they may have fewer than the moment.
    cuts = [len({chunk.offsets[dim] for chunk in entry.chunks}) for dim in range(len(entry.size))]
    return _SavedMoment(key, shape, (*cuts, *[1] * (len(shape) - len(cuts))), found)


def _unpack(reader: Reader, node: Node, moment: Moment, with_data: bool) -> Encoded:
    packed: dict[str, Any] = {}
    for name in (name for name in node.names if name.startswith(f"{moment.name}.")):
        key, (*parents, last) = node.stem + name, name.split(".")[1:]
        nest = reduce(lambda outer, parent: outer.setdefault(parent, {}), parents, packed)
        if last in ("codes", "scales") and not with_data:
            entry = reader.tensor_entry(key)
            nest[last] = torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
        else:
            nest[last] = reader.read(key)
    return stored.unpack(packed, f"{node.stem}{moment.name} in {reader.folder}")


def _meta_parameter(moment: _SavedMoment, sharded: bool) -> torch.Tensor:
    """A meta tensor that is sharded like the saved parameter. It needs no process group."""
    whole = torch.empty(moment.shape, device="meta")
    if not sharded or not moment.shape:
        return whole
    ranks = torch.arange(math.prod(moment.pieces)).view(moment.pieces)
    mesh = DeviceMesh("cpu", ranks, _init_backend=False, _rank=0)
    placements = tuple(Shard(dim) for dim in range(whole.dim()))
    spec = DTensorSpec(mesh, placements, TensorMeta(whole.shape, whole.stride(), whole.dtype))
    return DTensor(whole, spec, requires_grad=False)


def _recode(
    reader: Reader,
    node: Node,
    moment: Moment,
    old: _SavedMoment,
    codec: Codec,
    layout: Layout,
    writer: Writer,
) -> None:
    name, pieces = f"{old.key} in {reader.folder}", math.prod(old.pieces)
    if old.format:
        encoded = _unpack(reader, node, moment, with_data=True)
        stored.check_scales(encoded, name)
        values = kernels.dequantize(encoded)
        del encoded
    else:
        values = reader.read(old.key)
        check_values(values, moment.signed, name)
    if not codec.quantized:
        writer.add(*node.entry(moment.name), values.float(), pieces)
        return
    for names, value in _leaves(stored.pack(kernels.quantize(values, codec, layout))):
        writer.add(*node.entry(moment.name, *names), value, pieces)


def _leaves(nest: dict[str, Any], *parents: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in nest.items():
        if isinstance(value, dict):
            yield from _leaves(value, *parents, name)
        else:
            yield (*parents, name), value
