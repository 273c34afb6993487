"""DeepSpeed's universal format: a float32 file for each parameter and moment, under zero/."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dsquant.checkpoint.convert import optimizers, segments
from dsquant.checkpoint.convert.large_files import Allocate, Build
from dsquant.checkpoint.convert.optimizers import Group
from dsquant.checkpoint.convert.segments import Segment, Vector
from dsquant.checkpoint.convert.zero import model_files, optimizer_files, saved
from dsquant.checkpoint.convert.zero.model_files import ModelFiles
from dsquant.checkpoint.convert.zero.partitioning import Flat, Scheme
from dsquant.checkpoint.convert.zero.saved import EXACT, WEIGHTS, Saved
from dsquant.errors import CheckpointError, UnsupportedError

FOLDER = "zero"
_COMMON = f"{FOLDER}/optimizer_state.pt"
_DIRECT = "Convert straight to a ZeRO checkpoint, or export with --stage 2."


def read(folder: Path, model: ModelFiles) -> Saved:
    where, common = str(folder / _COMMON), model_files.load(folder / _COMMON, ["param_groups"])
    groups, scheme = common["param_groups"], model.scheme
    if scheme.round_robin and scheme.world_size > 1:
        raise UnsupportedError(
            f"{folder} was made from a job with round_robin_gradients, whose parameters "
            "ds_to_universal mixes up. Convert the ZeRO checkpoint itself."
        )
    kind = optimizers.kind_of(groups, where)
    shapes, steps = saved.shapes_by_group(model, groups, where), saved.Steps()
    found: dict[tuple[str, str], list[Segment]] = {}
    for number, group in enumerate(shapes):
        signs = {WEIGHTS: None, **{m.name: m.signed for m in kind.moments_of(groups[number])}}
        for name, shape in group.items():
            files = folder / FOLDER / name
            parts = {path.stem for path in files.glob("*.pt")}
            # Stage 3 keeps the step counts with the common state.
            counted = {"step"} if model.partitioned else set()
            optimizers.check_keys((parts | counted) - {WEIGHTS}, kind, groups[number], str(files))
            if model.partitioned:
                step = _stage3_step(common, groups[number], where)
            else:
                step = model_files.load(files / "step.pt")
            steps.note(number, optimizers.whole_number(step, f"step of {files}"), str(files))
            for part, signed in signs.items():
                vector = _vector(files / f"{part}.pt", shape, signed)
                found[name, part] = [Segment(0, shape.numel(), vector, 0)]
            found[name, EXACT] = found[name, WEIGHTS]
    return Saved(
        description=f"universal, from {scheme}",
        entries=[FOLDER, *(path.name for path in model.paths)],
        model=model,
        groups=groups,
        shapes=shapes,
        steps=steps.of(groups),
        kind=kind,
        master_dtype=torch.float32,
        engine_state=saved.engine_state(common),
        segments=lambda name, part: found[name, part],
    )


def _stage3_step(common: Mapping[str, Any], group: Group, where: str) -> Any:
    try:
        return common["optimizer_state_dict"]["state"][group["params"][0]]["step"]
    except KeyError:
        raise CheckpointError(f"{where} lacks the step counts") from None


def _vector(path: Path, shape: torch.Size, signed: bool | None) -> Vector:
    content = model_files.load(path)
    values = content.get("param") if isinstance(content, Mapping) else content
    if not torch.is_tensor(values) or values.shape not in (shape, (shape.numel(),)):
        found = tuple(values.shape) if torch.is_tensor(values) else "no tensor"
        raise CheckpointError(f"{path} holds {found}, and the parameter is {tuple(shape)}")
    return Vector(values.reshape(-1), str(path), signed)


def files(
    source: Saved, groups: list[Group], scheme: Scheme, flats: Sequence[Flat]
) -> dict[str, Build]:
    steps = [source.steps[flat.group] for flat in flats]
    if None in steps:
        raise UnsupportedError("the universal format needs state, and this optimizer has none yet")
    if scheme.stage == 3:
        _refuse_what_stage3_loses(source, groups, steps)
    groups = optimizer_files.listed(groups, flats, range(len(flats)))
    # Stage 3 shares one step among all sub-groups, so it gets a number: PyTorch's Adam would
    # increment a tensor once per sub-group. Stages 1 and 2 need a tensor.
    states = {number: {"step": step} for number, step in enumerate(steps)}
    counters = [torch.tensor(step, dtype=torch.float32) for step in steps]
    common = {
        **optimizer_files.common_state(source, scheme),
        "param_groups": groups,
        "optimizer_state_dict": {"state": states, "param_groups": groups},
    }
    built: dict[str, Build] = {_COMMON: partial(_constant, common)}
    for flat, step in zip(flats, counters, strict=True):
        moments = source.kind.moments_of(groups[flat.group])
        for name, shape in flat.shapes.items():
            if "/" in name or not name.strip("."):
                raise UnsupportedError(f"the parameter {name!r} cannot give its name to a folder")
            built[f"{FOLDER}/{name}/step.pt"] = partial(_constant, step)
            for part in (WEIGHTS, *(moment.name for moment in moments)):
                values = source.segments(name, EXACT if part == WEIGHTS else part)
                built[f"{FOLDER}/{name}/{part}.pt"] = partial(_dense, values, shape)
    return built


def _refuse_what_stage3_loses(source: Saved, groups: list[Group], steps: list[Any]) -> None:
    loader = "DeepSpeed's stage 3 loader of universal checkpoints"
    if source.kind is optimizers.ADEMAMIX:
        raise UnsupportedError(f"{loader} would drop the third moment. {_DIRECT}")
    if source.kind is not optimizers.ADAM:
        raise UnsupportedError(f"{loader} knows no {source.kind.name}. {_DIRECT}")
    first = groups[0]
    differing = {key for group in groups for key in group if group[key] != first.get(key)}
    differing = differing - {"params", "name", "param_names"} | (
        {"step"} if len(set(steps)) > 1 else set()
    )
    if differing:
        raise UnsupportedError(
            f"{loader} would give every group the first one's {sorted(differing)}. {_DIRECT}"
        )


def _constant(value: Any, allocate: Allocate) -> Any:
    return value


def _dense(parts: Sequence[Segment], shape: torch.Size, allocate: Allocate) -> dict[str, Any]:
    return {"param": segments.gather(parts, shape, torch.float32, allocate)}
