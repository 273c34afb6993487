"""Saving a checkpoint with its manifest, and checking one before a resume. All ranks call these."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from dsquant.checkpoint import manifest
from dsquant.checkpoint.manifest import Manifest
from dsquant.cli import ranks
from dsquant.cli.train.run_folder import RunFolder
from dsquant.errors import CheckpointError


class RunIdentity(NamedTuple):
    """The fields of the manifest that a resumed run must match."""

    engine: str
    shapes: dict[str, list[int]]
    settings: dict[str, Any]


def save(run: RunFolder, step: int, identity: RunIdentity, write: Callable[[Path], None]) -> None:
    draft = ranks.on_first_rank(lambda: run.begin_checkpoint(step))
    write(draft)
    dist.barrier()
    sizes = ranks.on_first_rank(lambda: manifest.sizes(draft))
    fields = {"files": sizes, "crc32": _checksums(draft, sizes), **identity._asdict()}
    listing = Manifest(version=manifest.VERSION, step=step, **fields)
    ranks.on_first_rank(lambda: listing.write(draft))
    ranks.on_first_rank(lambda: run.commit_checkpoint(draft, step))


def newest(run: RunFolder, identity: RunIdentity, set_by: Mapping[str, str]) -> tuple[Path, int]:
    """The checkpoint to resume from and its step, after checking that it is whole and fits.

    Faults must be found here: an engine that fails on one rank leaves the others waiting.
    """
    folder, step = ranks.on_first_rank(run.newest_checkpoint)
    saved = ranks.on_first_rank(lambda: _read_manifest(folder))
    if saved.step != step:
        raise damaged(f"{folder / manifest.NAME} is that of step {saved.step}", folder)
    ranks.on_first_rank(lambda: _require_fit(saved, identity, set_by, folder))
    try:
        ranks.on_every_rank(lambda: saved.require_sizes(folder, _own_share(saved.files)))
        saved.require_checksums(folder, _checksums(folder, saved.files))
    except CheckpointError as error:
        raise damaged(error, folder) from None
    return folder, step


def saved_settings(run: RunFolder) -> dict[str, Any]:
    """Those of the newest checkpoint."""
    return ranks.on_first_rank(lambda: _read_manifest(run.newest_checkpoint()[0])).settings


def damaged(problem: object, folder: Path) -> CheckpointError:
    return CheckpointError(f"{problem}. To resume from an earlier checkpoint, move {folder} away.")


def _read_manifest(folder: Path) -> Manifest:
    try:
        saved = Manifest.read(folder)
    except CheckpointError as error:
        raise damaged(error, folder) from None
    # Earlier releases did not have these settings, and behaved like this.
    saved.settings.setdefault("optimizer.params.amsgrad", False)
    weights = saved.settings.get("weights")
    if isinstance(weights, dict):
        weights.setdefault("experts", False)
        if weights.get("format") == "int8":
            weights.setdefault("deepspeed_codes", True)
    return saved


def _require_fit(
    saved: Manifest, ours: RunIdentity, set_by: Mapping[str, str], folder: Path
) -> None:
    if saved.engine != ours.engine:
        raise CheckpointError(
            f"{folder} was saved under {saved.engine}, and this run is under {ours.engine}"
        )
    # A setting that only one side has is no change: compatible optimizers have different ones.
    old, new = _with_lora(saved.settings), _with_lora(json.loads(json.dumps(ours.settings)))
    changes = {
        key: f"{key} {old[key]}, and this run has {value}"
        + (f" (see {set_by[key]})" if key in set_by else "")
        for key, value in new.items()
        if old.get(key, value) != value
    }
    # Changed LoRA settings change the shapes too, and are the more useful thing to report.
    if not any(key.startswith("lora") for key in changes):
        for name in {**ours.shapes, **saved.shapes}:
            if (there := saved.shapes.get(name)) != (here := ours.shapes.get(name)):
                raise CheckpointError(
                    f"{folder} is of another model: {name} is {there or 'absent'} there, "
                    f"and {here or 'absent'} here"
                )
    if changes:
        raise CheckpointError(f"{folder} was trained with {'; with '.join(changes.values())}")


def _with_lora(settings: dict[str, Any]) -> dict[str, Any]:
    return {"lora": "on" if "lora.rank" in settings else "off", **settings}


def _own_share(names: Iterable[str]) -> list[str]:
    return sorted(names)[dist.get_rank() :: dist.get_world_size()]


def _checksums(folder: Path, names: Iterable[str]) -> dict[str, int]:
    """Each rank reads some of the files, and all get the whole result."""
    parts = ranks.on_every_rank(lambda: manifest.checksums(folder, _own_share(names)))
    return dict(sorted(item for part in parts for item in part.items()))
