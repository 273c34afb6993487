"""`dsquant convert` for DeepSpeed's checkpoints. It needs no model, no ranks and no GPU."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dsquant.checkpoint.convert import large_files, optimizers
from dsquant.checkpoint.convert.conversion import ConvertOptions, Plan
from dsquant.checkpoint.convert.optimizers import Group
from dsquant.checkpoint.convert.zero import optimizer_files, universal
from dsquant.checkpoint.convert.zero.model_files import ModelFiles
from dsquant.checkpoint.convert.zero.partitioning import Scheme
from dsquant.checkpoint.convert.zero.saved import WEIGHTS, Saved
from dsquant.config import read_config
from dsquant.errors import CheckpointError, ConfigError, UnsupportedError


def plan(folder: Path, options: ConvertOptions) -> Plan:
    options.refuse(["wrapper"], f"{folder} is a DeepSpeed checkpoint")
    model = ModelFiles(folder)
    source = (universal if (folder / universal.FOLDER).is_dir() else optimizer_files).read(
        folder, model
    )
    for stray in sorted({path.name for path in folder.glob("*_states.pt")} - set(source.entries)):
        raise CheckpointError(f"{folder / stray} is of another save than {model.paths[0]}")

    config = _config(model.first["ds_config"], options)
    groups = _groups(source, options)
    world_size = 1 if options.universal else options.world_size or model.scheme.world_size
    scheme = Scheme.of(config, world_size, model.dtype)
    flats = scheme.flats(source.shapes)
    files = model.converted(scheme, config, flats, lambda name: source.segments(name, WEIGHTS))
    if options.universal:
        files |= universal.files(source, groups, scheme, flats)
        after = f"universal, for stage {3 if scheme.stage == 3 else '1 or 2'}"
    else:
        if scheme.on_nvme and not optimizers.is_ours(groups[0]):
            raise UnsupportedError(
                "with offload_optimizer on NVMe, DeepSpeed's own optimizers load only a copy of "
                "their swap folder. Pass the --deepspeed_config of a job without it."
            )
        files |= optimizer_files.files(source, groups, scheme, config, flats)
        after = str(scheme)
    return large_files.plan(
        files,
        f"{source.description}, {optimizers.describe(source.groups, source.kind)}",
        f"{after}, {optimizers.describe(groups, source.kind)}"
        + "".join(f"\nNote    {note}" for note in _notes(source, groups, options)),
        source.entries,
    )


def _config(saved: Mapping[str, Any], options: ConvertOptions) -> dict[str, Any]:
    """The saved config, with the ZeRO settings of the job that will resume."""
    config = dict(saved)
    if path := options.deepspeed_config:
        given = read_config(path)
        config["zero_optimization"] = given.get("zero_optimization")
        config["data_types"] = given.get("data_types") or {}  # selects BF16_Optimizer
        for key in ("zero_optimization", "data_types"):
            if not isinstance(config[key], Mapping):
                raise ConfigError(f'{path} should be JSON with "{key}" as an object')
    if options.stage:
        config["zero_optimization"] = {**config["zero_optimization"], "stage": options.stage}
    return config


def _groups(source: Saved, options: ConvertOptions) -> list[Group]:
    if options.universal:
        if source.kind is optimizers.MUON:
            raise UnsupportedError(
                "no Muon loads the universal format. Leave out --universal, and give --world-size."
            )
        reason = "the universal format is float32, for any world size"
        options.refuse(["bits", "optimizer", "world_size"], reason)
        optimizer = "torch" if source.kind.plain else "dsquant"
        options = dataclasses.replace(options, bits=(32,), optimizer=optimizer)
    groups = optimizers.convert_groups(source.groups, source.kind, options)
    if source.kind is optimizers.ADAM and not optimizers.is_ours(groups[0]):
        # With this key, groups that suit PyTorch's Adam suit DeepSpeed's too.
        return [{"bias_correction": True, **group} for group in groups]
    return groups


def _notes(source: Saved, groups: list[Group], options: ConvertOptions) -> Iterator[str]:
    """Warnings about what a job could lose as it loads the output."""
    if any(map(source.correction_dtype, source.groups)) and (
        options.universal or not optimizers.is_ours(groups[0])
    ):
        yield "master weights are now float32; a job with bf16 master weights will round them"
    if options.universal and source.model.has_frozen:
        yield "DeepSpeed's universal loader restores no frozen or quantized weight"
