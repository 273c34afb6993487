"""Saving and resuming, on all ranks together. A checkpoint's recipe.json says what it must hold."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pydantic
import torch.distributed as dist

from dsquant import config
from dsquant.checkpoint import integrity
from dsquant.cli import ranks
from dsquant.cli.train.run_folder import RunFolder
from dsquant.errors import CheckpointError, ConfigError
from dsquant.utils.files import sync

VERSION = 1


@dataclass(frozen=True)
class Identity:
    """A run that differed in any of this would not continue the saved one."""

    engine: str
    shapes: dict[str, list[int]]  # of the model's parameters
    settings: dict[str, Any]


class _Manifest(pydantic.BaseModel):
    version: int
    step: int
    engine: str
    settings: dict[str, Any]
    files: dict[str, int]  # sizes in bytes
    crc32: dict[str, int]
    shapes: dict[str, list[int]]


def save(run: RunFolder, step: int, identity: Identity, write: Callable[[Path], None]) -> None:
    partial = ranks.on_first_rank(lambda: run.begin_checkpoint(step))
    write(partial)
    dist.barrier()
    sizes = ranks.on_first_rank(lambda: integrity.sizes(partial))
    crc32 = _checksums(partial, sizes, flush=True)
    manifest = _Manifest(version=VERSION, step=step, files=sizes, crc32=crc32, **asdict(identity))

    def commit() -> None:
        (partial / integrity.MANIFEST).write_text(
            manifest.model_dump_json(indent=2), encoding="utf-8"
        )
        sync(partial / integrity.MANIFEST)
        run.commit_checkpoint(partial, step)

    ranks.on_first_rank(commit)


def newest(run: RunFolder, identity: Identity, set_by: Mapping[str, str]) -> tuple[Path, int]:
    """The checkpoint to resume from and its step, once it is known to be whole and to fit.

    An engine that met a fault on one rank would leave the others waiting, so it must meet none.
    """
    folder, step = ranks.on_first_rank(run.newest_checkpoint)
    manifest = ranks.on_first_rank(lambda: _read_manifest(folder))
    if manifest.step != step:
        raise _damaged(f"{folder / integrity.MANIFEST} is that of step {manifest.step}", folder)
    ranks.on_first_rank(lambda: _require_fit(manifest, identity, set_by, folder))
    ranks.on_every_rank(lambda: _require_sizes(manifest, folder))
    for name, found in _checksums(folder, manifest.files).items():
        if found != manifest.crc32.get(name):
            raise _damaged(f"{folder / name} has changed since it was saved", folder)
    return folder, step


def weight_settings(run: RunFolder) -> dict[str, Any]:
    """How the frozen weights of the newest checkpoint were quantized."""
    manifest = ranks.on_first_rank(lambda: _read_manifest(run.newest_checkpoint()[0]))
    weights = manifest.settings.get("weights")
    return weights if isinstance(weights, dict) else {}


def _damaged(problem: str, folder: Path) -> CheckpointError:
    return CheckpointError(f"{problem}. To resume from an earlier checkpoint, move {folder} away.")


def _read_manifest(folder: Path) -> _Manifest:
    path = folder / integrity.MANIFEST
    try:
        fields = json.loads(path.read_text(encoding="utf-8"))
        if fields["version"] <= VERSION:
            return _upgraded(config.parse(_Manifest, fields, f"cannot read {path}"))
    except ConfigError as error:
        raise _damaged(str(error), folder) from error
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _damaged(f"cannot read {path}: {error}", folder) from error
    raise CheckpointError(f"{path} is of a newer format. Upgrade dsquant.")


def _upgraded(manifest: _Manifest) -> _Manifest:
    """A run that does not state one of these settings is older than the choice."""
    manifest.settings.setdefault("optimizer.params.amsgrad", False)
    weights = manifest.settings.get("weights")
    if isinstance(weights, dict):
        weights.setdefault("experts", False)
        if weights.get("format") == "int8":
            weights.setdefault("deepspeed_codes", True)
    return manifest


def _require_fit(saved: _Manifest, ours: Identity, set_by: Mapping[str, str], folder: Path) -> None:
    if saved.engine != ours.engine:
        raise CheckpointError(
            f"{folder} was saved under {saved.engine}, and this run is under {ours.engine}"
        )
    # Optimizers that can take each other's state may still differ in which settings they have.
    old, new = _with_lora(saved.settings), _with_lora(json.loads(json.dumps(ours.settings)))
    changes = {
        key: f"{key} {old[key]}, and this run has {value}"
        + (f" (see {set_by[key]})" if key in set_by else "")
        for key, value in new.items()
        if old.get(key, value) != value
    }
    changed = CheckpointError(f"{folder} was trained with {'; with '.join(changes.values())}")
    if any(key.startswith("lora") for key in changes):  # which would show as another model
        raise changed
    for name in {**ours.shapes, **saved.shapes}:
        if (there := saved.shapes.get(name)) != (here := ours.shapes.get(name)):
            raise CheckpointError(
                f"{folder} is of another model: {name} is {there or 'absent'} there, "
                f"and {here or 'absent'} here"
            )
    if changes:
        raise changed


def _with_lora(settings: dict[str, Any]) -> dict[str, Any]:
    return {"lora": "on" if "lora.rank" in settings else "off", **settings}


def _require_sizes(manifest: _Manifest, folder: Path) -> None:
    share = {name: manifest.files[name] for name in _share(manifest.files)}
    if problem := integrity.wrong_size(folder, share):
        raise _damaged(problem, folder)


def _share(names: Iterable[str]) -> list[str]:
    return sorted(names)[dist.get_rank() :: dist.get_world_size()]


def _checksums(folder: Path, names: Iterable[str], flush: bool = False) -> dict[str, int]:
    """The ranks share the reading, and all get the whole result."""

    def checksum(path: Path) -> int:
        if flush:
            sync(path)
        return integrity.crc32(path)

    share = _share(names)
    parts = ranks.on_every_rank(lambda: {name: checksum(folder / name) for name in share})
    return dict(sorted(item for part in parts for item in part.items()))
