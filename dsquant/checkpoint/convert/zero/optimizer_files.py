"""The *_optim_states.pt files: each rank's partitions of the master weights and the moments."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import deepspeed
import torch

from dsquant.checkpoint.convert import optimizers, segments
from dsquant.checkpoint.convert.large_files import Allocate, Build
from dsquant.checkpoint.convert.optimizers import Group, Kind
from dsquant.checkpoint.convert.segments import Segment, Vector
from dsquant.checkpoint.convert.zero import model_files, saved
from dsquant.checkpoint.convert.zero.model_files import ModelFiles, require
from dsquant.checkpoint.convert.zero.partitioning import Flat, Scheme
from dsquant.checkpoint.convert.zero.saved import EXACT, WEIGHTS, Saved
from dsquant.deepspeed import internals
from dsquant.deepspeed.optimizer import universal_guard
from dsquant.errors import CheckpointError, UnsupportedError
from dsquant.kernels.rules import Moment
from dsquant.optim.state import master_weights
from dsquant.optim.state.placement import place
from dsquant.tensors import stored

_FILE = "{}zero_pp_rank_{}_mp_rank_00_optim_states.pt"
_SAMPLE = 4096  # elements of each parameter that are compared with their master copy
_PADDINGS = "param_alignment_paddings"


def _keys(stage: int) -> tuple[str, str]:
    """The keys of the optimizer's state dict and of the master weights."""
    if stage == 3:
        return "optimizer_state_dict", "fp32_flat_groups"
    return "base_optimizer_state", "single_partition_of_fp32_groups"


def read(folder: Path, model: ModelFiles) -> Saved:
    scheme = model.scheme
    prefix = "bf16_" if any(folder.glob(_FILE.format("bf16_", "*"))) else ""
    paths = [folder / _FILE.format(prefix, rank) for rank in range(scheme.world_size)]
    contents = [model_files.load(path, ["optimizer_state_dict"]) for path in paths]
    ranks = [_zero_state(*pair, scheme) for pair in zip(paths, contents, strict=True)]
    optimizer_key, masters_key = _keys(scheme.stage)
    groups = ranks[0][optimizer_key]["param_groups"]
    kind = optimizers.kind_of(groups, str(paths[0]))
    flats = _saved_flats(model, ranks[0], groups, str(paths[0]))

    found: dict[tuple[str, str], list[Segment]] = defaultdict(list)
    steps = saved.Steps()
    for rank, (path, content) in enumerate(zip(paths, ranks, strict=True)):
        optimizer, weights = content[optimizer_key], content[masters_key]
        if repr(optimizer["param_groups"]) != repr(groups) or len(weights) != len(flats):
            raise CheckpointError(f"{path} is of another save than {paths[0]}: the groups differ")
        keys = [key for group in groups for key in group["params"]]
        for number, (flat, master, key) in enumerate(zip(flats, weights, keys, strict=True)):
            where, state = f"partition {number} in {path}", optimizer["state"].get(key)
            if master.shape not in ((flat.size,), (flat.saved_size(rank),)):
                raise CheckpointError(
                    f"{where} has {master.numel()} weights, and {model.paths[0]} implies "
                    f"{flat.saved_size(rank)}"
                )
            vectors, step = dict.fromkeys((WEIGHTS, EXACT), Vector(master, where)), None
            if state:
                optimizers.check_keys(state, kind, groups[flat.group], where)
                step = state.get("step", optimizers.UNCOUNTED)
                step = optimizers.whole_number(step, f"step of {where}")
                vectors |= _state_vectors(state, kind, groups[flat.group], master, flat, where)
            steps.note(flat.group, step, where)
            for name, start, length, offset in flat.pieces(rank):
                for part, vector in vectors.items():
                    found[name, part].append(Segment(start, length, vector, offset))
    if scheme.stage < 3:
        _require_same_weights(model, {name: found[name, WEIGHTS][0] for name in model.trained})
    for rank, (path, content) in enumerate(zip(paths, contents, strict=True)):
        model.require_same_save(path, content, rank)
    return Saved(
        description=str(scheme),
        entries=[path.name for path in (*paths, *model.paths)],
        model=model,
        groups=groups,
        shapes=saved.shapes_by_group(model, groups, str(paths[0])),
        steps=steps.of(groups),
        kind=kind,
        master_dtype=ranks[0][masters_key][0].dtype,
        engine_state=saved.engine_state(ranks[0]),
        segments=lambda name, part: found[name, part],
    )


def _require_same_weights(model: ModelFiles, first_segments: dict[str, Segment]) -> None:
    """Compare the weights with their masters. A few may differ, as scripts clamp some."""
    module, differing = model.first["module"], []
    for name in first_segments.keys() & module.keys():
        segment, weights = first_segments[name], module[name].reshape(-1)
        exact = segment.vector.read(segment.offset, min(segment.length, _SAMPLE)).float()
        # A weight with a correction may round a tie the other way than a cast.
        gap, least = ((exact - w).abs() for w in (weights[: len(exact)], exact.to(weights.dtype)))
        differing.append(not gap.allclose(least, 0, 0, equal_nan=True))
    if 2 * sum(differing) > len(differing):
        raise CheckpointError(
            f"{model.paths[0]} is of another save than the optimizer's files: the weights differ"
        )


def _zero_state(path: Path, whole: Any, scheme: Scheme) -> Any:
    content = whole["optimizer_state_dict"]
    require(content, [*_keys(scheme.stage), "partition_count"], str(path))
    require(content[_keys(scheme.stage)[0]], ["state", "param_groups"], str(path))
    if "ds_zero_partition_groups" in content:
        raise UnsupportedError(f"{path}: checkpoints of mixtures of experts are not converted")
    counts = content["partition_count"]
    if set(counts if isinstance(counts, list) else [counts]) != {scheme.world_size}:
        raise CheckpointError(
            f"{path} is one of {counts} partitions, and the model was saved by "
            f"{scheme.world_size} rank(s)"
        )
    return content


def _saved_flats(model: ModelFiles, content: Any, groups: list[Group], where: str) -> list[Flat]:
    """Derived from the shapes, since param_slice_mappings ignore round_robin_gradients."""
    scheme, flats = model.scheme, []
    for number, group in enumerate(saved.owners(model, groups, where)):
        shapes = model.first["param_shapes"][number]
        paddings = content[_PADDINGS][number] if _PADDINGS in content else [0] * len(shapes)
        if len(paddings) != len(shapes):
            raise CheckpointError(f"{where} has other parameters than {model.paths[0]}")
        flats.append(Flat(group, shapes, scheme.world_size, paddings if scheme.stage < 3 else None))
    return flats


def _state_vectors(
    state: Any, kind: Kind, group: Group, master: torch.Tensor, flat: Flat, where: str
) -> dict[str, Vector]:
    vectors = {m.name: _moment(state[m.name], m, flat.size, where) for m in kind.moments_of(group)}
    needed, correction = saved.correction_dtype(master.dtype, group), None
    name = f"{master_weights.KEY} of {where}"
    if master_weights.KEY in state:
        stored_form = master_weights.stored_tensor(
            state[master_weights.KEY], torch.Size([flat.size]), name
        )
        correction = master_weights.from_stored(stored_form)
    if (found := None if correction is None else correction.dtype) != needed:
        raise CheckpointError(
            f"{name} is {found or 'missing'}, and {master.dtype} weights with "
            f"master_bits={optimizers.master_bits_of(group)} have {needed}"
        )
    if correction is not None:
        vectors[master_weights.KEY] = Vector(correction, name)
        vectors[EXACT] = Vector(master, where, correction=correction)
    return vectors


def _moment(value: Any, moment: Moment, size: int, where: str) -> Vector:
    name = f"{moment.name} of {where}"
    value, shape = stored.read_moment(value, name)
    if shape != (size,):
        raise CheckpointError(f"{name} has shape {shape}, and its partition ({size},)")
    return Vector(value, name, moment.signed)


def files(
    source: Saved, groups: list[Group], scheme: Scheme, config: Any, flats: Sequence[Flat]
) -> dict[str, Build]:
    prefix = "bf16_" if source.model.dtype == torch.bfloat16 else ""
    return {
        _FILE.format(prefix, rank): partial(_rank_file, source, groups, scheme, config, flats, rank)
        for rank in range(scheme.world_size)
    }


def listed(groups: list[Group], flats: Sequence[Flat], keys: Sequence[Any]) -> list[Group]:
    """The groups, each with the keys of its master tensors."""
    pairs = list(zip(flats, keys, strict=True))
    return [
        {**group, "params": [key for flat, key in pairs if flat.group == number]}
        for number, group in enumerate(groups)
    ]


def common_state(source: Saved, scheme: Scheme) -> dict[str, Any]:
    """The keys that any ZeRO optimizer reads, with defaults for those that the source lacks."""
    unscaled = {"loss_scaler": internals.no_loss_scaling(), "dynamic_loss_scale": False}
    versions = {"zero_stage": scheme.stage, "ds_version": deepspeed.__version__}
    return {**unscaled, "overflow": False, **source.engine_state, **versions}


def _rank_file(
    source: Saved,
    groups: list[Group],
    scheme: Scheme,
    config: Any,
    flats: Sequence[Flat],
    rank: int,
    allocate: Allocate,
) -> dict[str, Any]:
    names = [moment.name for group in groups for moment in source.kind.moments_of(group)]
    names += [master_weights.KEY] * any(map(source.correction_dtype, groups))
    keys = [universal_guard.state_key(number, names) for number in range(len(flats))]
    part, dtype = WEIGHTS, source.master_dtype
    if master_weights.KEY not in names and any(map(source.correction_dtype, source.groups)):
        part, dtype = EXACT, torch.float32  # the new optimizer has no corrections
    weights, states = [], {}
    for key, flat in zip(keys, flats, strict=True):
        shape = (flat.saved_size(rank),)
        weights.append(
            segments.gather(_partition(source, flat, rank, part), shape, dtype, allocate)
        )
        if source.steps[flat.group] is not None:
            states[key] = _state(source, flat, rank, groups[flat.group], allocate)
    optimizer_key, masters_key = _keys(scheme.stage)
    content = {
        **common_state(source, scheme),
        optimizer_key: {"state": states, "param_groups": listed(groups, flats, keys)},
        masters_key: weights,
        "partition_count": scheme.world_size,
    }
    if scheme.stage < 3:
        content["partition_count"] = [scheme.world_size] * len(flats)
        content["group_paddings"] = [flat.size - flat.saved_size(rank) for flat in flats]
        content[_PADDINGS] = [flat.paddings for flat in flats]
        content["param_slice_mappings"] = [
            {p.name: internals.slice_address(p.offset, p.length) for p in flat.pieces(rank)}
            for flat in flats
        ]
    return {
        "optimizer_state_dict": content,
        "ds_config": config,
        "ds_version": content["ds_version"],
    }


def _partition(source: Saved, flat: Flat, rank: int, part: str) -> list[Segment]:
    return [
        segment
        for name, start, length, offset in flat.pieces(rank)
        for segment in segments.cut(source.segments(name, part), start, length, offset)
    ]


def _state(source: Saved, flat: Flat, rank: int, group: Group, allocate: Allocate) -> Any:
    """The noise key is left out, so that loading derives it from the partition's new place."""
    master = torch.empty(flat.size, device="meta")
    moments = source.kind.moments_of(group)
    placement = place(master, moments, optimizers.bits_of(group), flat.world_size)
    state: dict[str, Any] = {}
    if optimizers.counts_steps(source.kind, group):
        state["step"] = source.steps[flat.group]
    if dtype := source.correction_dtype(group):
        parts = _partition(source, flat, rank, master_weights.KEY)
        state[master_weights.KEY] = master_weights.pack(
            segments.gather(parts, master.shape, dtype, allocate)
        )
    for moment, codec in zip(moments, placement.codecs, strict=True):
        parts = _partition(source, flat, rank, moment.name)
        if codec.quantized:
            state[moment.name] = stored.pack(
                segments.encode(parts, codec, placement.layout, allocate)
            )
        else:
            state[moment.name] = segments.gather(parts, master.shape, torch.float32, allocate)
    return state
