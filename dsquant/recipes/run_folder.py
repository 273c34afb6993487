"""A run's output folder: metrics.jsonl, summary.json and checkpoints/step-N. Rank 0 keeps it."""

import itertools
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

from dsquant.errors import CheckpointError, ConfigError

VERSION = 1
_MANIFEST = "recipe.json"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._metrics = path / "metrics.jsonl"
        self._checkpoints = path / "checkpoints"

    @classmethod
    def create(cls, path: Path | None) -> "RunFolder":
        """Never a folder that holds another run."""
        free = (Path("runs", f"train-{number}") for number in itertools.count(1))
        folder = cls(path or next(candidate for candidate in free if not candidate.exists()))
        if folder._complete() or (folder._metrics.exists() and folder._metrics.stat().st_size):
            raise ConfigError(
                f"{folder.path} already holds a run. Add --resume, or choose another --output."
            )
        folder.path.mkdir(parents=True, exist_ok=True)
        folder._metrics.touch()
        return folder

    def log(self, record: dict[str, Any]) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def write_summary(self, summary: dict[str, Any]) -> None:
        _replace(self.path / "summary.json", json.dumps(summary, indent=2) + "\n")

    def begin_checkpoint(self, step: int) -> Path:
        """Where the ranks write. No resume looks there."""
        for leftover in self._checkpoints.glob("partial-*"):
            shutil.rmtree(leftover)
        partial = self._checkpoints / f"partial-{step}"
        partial.mkdir(parents=True)
        return partial

    def commit_checkpoint(self, partial: Path, step: int, settings: dict[str, Any]) -> Path:
        """Once every rank has written: one rename makes the checkpoint complete."""
        files = [file for file in sorted(partial.rglob("*")) if file.is_file()]
        for file in (*files, self._metrics):
            _sync(file)
        sizes = {str(file.relative_to(partial)): file.stat().st_size for file in files}
        manifest = {"version": VERSION, "step": step, "settings": settings, "files": sizes}
        _replace(partial / _MANIFEST, json.dumps(manifest, indent=2) + "\n")
        complete = partial.rename(self._checkpoints / f"step-{step}")
        _replace(self._checkpoints / "latest", complete.name)  # for zero_to_fp32.py
        return complete

    def newest_checkpoint(self, settings: dict[str, Any]) -> tuple[Path, int]:
        """The checkpoint to resume from and its step, once it is known to be whole and to fit."""
        complete = self._complete()
        if not complete:
            raise CheckpointError(f"--resume found no complete checkpoint in {self._checkpoints}")
        step = max(complete)
        folder = complete[step]
        way_out = f"To resume from an earlier checkpoint, move {folder} away."
        try:
            manifest = json.loads((folder / _MANIFEST).read_text(encoding="utf-8"))
            if manifest["version"] > VERSION:
                raise CheckpointError(f"{folder} is of a newer format. Upgrade dsquant.")
            sizes, saved = manifest["files"], manifest["settings"]
        except CheckpointError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise CheckpointError(
                f"cannot read {folder / _MANIFEST}: {error}. {way_out}"
            ) from error
        for name, size in sizes.items():
            file = folder / name
            if not file.is_file() or file.stat().st_size != size:
                found = f"has {file.stat().st_size} bytes" if file.is_file() else "is missing"
                raise CheckpointError(f"{file} {found}, and was saved with {size}. {way_out}")
        for key, value in settings.items():
            if saved.get(key) != value:
                raise CheckpointError(
                    f"{folder} was trained with {key} {saved.get(key)}, and this run has {value}"
                )
        return folder, step

    def forget_metrics_after(self, step: int) -> None:
        """Those steps will run again. A kill may also have left half a line."""
        text = self._metrics.read_text(encoding="utf-8") if self._metrics.exists() else ""
        kept = [line for line in text.split("\n")[:-1] if json.loads(line)["step"] <= step]
        _replace(self._metrics, "".join(line + "\n" for line in kept))

    def _complete(self) -> dict[int, Path]:
        folders = self._checkpoints.glob("step-*")
        return {int(f.name[5:]): f for f in folders if re.fullmatch(r"step-\d+", f.name)}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _replace(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    _sync(draft)
    draft.replace(path)
    _sync(path.parent)
