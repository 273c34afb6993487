"""`dsquant convert` for DeepSpeed's checkpoints. It needs no model, no ranks and no GPU."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import hjson

from dsquant.convert import optimizers, torch_files
from dsquant.convert.optimizers import Group
from dsquant.convert.request import Plan, Request
from dsquant.deepspeed.convert import universal, zero
from dsquant.deepspeed.convert.model_files import ModelFiles
from dsquant.deepspeed.convert.partitioning import Scheme
from dsquant.deepspeed.convert.saved import WEIGHTS, Saved
from dsquant.errors import CheckpointError, ConfigError
from dsquant.textfiles import read_text


def plan(folder: Path, request: Request) -> Plan:
    request.refuse(["wrapper"], f"{folder} is a DeepSpeed checkpoint")
    model = ModelFiles(folder)
    source = (universal if (folder / universal.FOLDER).is_dir() else zero).read(folder, model)
    for stray in sorted({path.name for path in folder.glob("*_states.pt")} - set(source.entries)):
        raise CheckpointError(f"{folder / stray} is of another save than {model.paths[0]}")

    config = _config(model.first["ds_config"], request)
    groups = _groups(source, request)
    world_size = 1 if request.universal else request.world_size or model.scheme.world_size
    scheme = Scheme.of(config, world_size, model.dtype)
    flats = scheme.flats(source.shapes)
    files = model.converted(scheme, config, flats, lambda name: source.runs(name, WEIGHTS))
    if request.universal:
        files |= universal.files(source, groups, scheme, flats)
        after = f"universal, for stage {3 if scheme.stage == 3 else '1 or 2'}"
    else:
        files |= zero.files(source, groups, scheme, config, flats)
        after = str(scheme)
    return torch_files.plan(
        files,
        f"{source.description}, {optimizers.describe(source.groups, source.moments)}",
        f"{after}, {optimizers.describe(groups, source.moments)}",
        source.entries,
    )


def _config(saved: Mapping[str, Any], request: Request) -> dict[str, Any]:
    """The saved config, with the ZeRO settings of the job that will resume."""
    config = dict(saved)
    if path := request.deepspeed_config:
        text = read_text(path)
        try:
            given = hjson.loads(text, object_pairs_hook=dict)
            config["zero_optimization"] = dict(given["zero_optimization"])
            config["data_types"] = dict(given.get("data_types", {}))  # selects BF16_Optimizer
        except (ValueError, LookupError, TypeError) as error:
            raise ConfigError(f'{path} should be JSON with "zero_optimization": {error}') from error
    if request.stage:
        config["zero_optimization"] = {**config["zero_optimization"], "stage": request.stage}
    return config


def _groups(source: Saved, request: Request) -> list[Group]:
    if request.universal:
        reason = "the universal format is float32, for any world size"
        request.refuse(["bits", "optimizer", "world_size"], reason)
        optimizer = "torch" if source.moments == optimizers.ADAM else "dsquant"
        request = dataclasses.replace(request, bits=(32,), optimizer=optimizer)
    groups = optimizers.convert_groups(source.groups, source.moments, request)
    # With this key, groups that suit PyTorch's Adam suit DeepSpeed's too.
    return [g if optimizers.is_ours(g) else {"bias_correction": True, **g} for g in groups]
