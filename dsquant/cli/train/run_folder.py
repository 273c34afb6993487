"""A run's output folder: metrics.jsonl, summary.json and checkpoints/step-N. Rank 0 writes it."""

import contextlib
import itertools
import json
import re
import shutil
from pathlib import Path
from typing import Any

from dsquant.errors import CheckpointError, ConfigError, DSQuantError
from dsquant.utils.files import atomically, commit, sync, write_text
from dsquant.utils.locking import locked

MODEL, ADAPTER = "model", "adapter"  # the subfolders that hold the result


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._metrics = path / "metrics.jsonl"
        self._checkpoints = path / "checkpoints"

    @classmethod
    def claim(cls, path: Path | None, resume: bool, held: contextlib.ExitStack) -> "RunFolder":
        """Lock the folder until `held` closes. Unless resuming, it must not hold a run."""
        folder = cls(path or _new_folder())
        if resume and not folder.path.is_dir():
            folder.newest_checkpoint()  # raises
        held.enter_context(locked(folder.path))
        if resume:
            return folder
        if folder._complete() or (folder._metrics.exists() and folder._metrics.stat().st_size):
            raise ConfigError(
                f"{folder.path} already holds a run. Add --resume, or choose another --output."
            )
        folder._metrics.touch()
        return folder

    def log(self, record: dict[str, Any]) -> None:
        try:
            with self._metrics.open("a", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")
        except OSError as error:
            raise DSQuantError(f"cannot write {self._metrics}: {error.strerror}") from error

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_text(self.path / "summary.json", json.dumps(summary, indent=2) + "\n")

    def begin_checkpoint(self, step: int) -> Path:
        """Make the folder that the ranks write into. A resume ignores it."""
        for leftover in self._checkpoints.glob("partial-*"):
            shutil.rmtree(leftover)
        partial = self._checkpoints / f"partial-{step}"
        partial.mkdir(parents=True)
        return partial

    def commit_checkpoint(self, partial: Path, step: int) -> None:
        sync(self._metrics)
        commit(partial, self._checkpoints / f"step-{step}")
        write_text(self._checkpoints / "latest", f"step-{step}")  # for zero_to_fp32.py

    def newest_checkpoint(self) -> tuple[Path, int]:
        if not (complete := self._complete()):
            raise CheckpointError(
                f"--resume found no complete checkpoint in {self._checkpoints}. To start from "
                "the beginning, leave out --resume and choose a new --output."
            )
        return complete[max(complete)], max(complete)

    def copy_from_newest(self, name: str) -> None:
        """Copy a subfolder of the newest checkpoint to the top of the run's folder."""
        (self.path / name).mkdir(exist_ok=True)
        for file in (self.newest_checkpoint()[0] / name).iterdir():
            with atomically(self.path / name / file.name) as draft:
                shutil.copyfile(file, draft)

    def forget_metrics_after(self, step: int) -> None:
        """Drop the steps that will run again, and any half line that a killed job left."""
        text = self._metrics.read_text("utf-8", "replace") if self._metrics.exists() else ""
        kept = []
        for number, line in enumerate(text.split("\n")[:-1], 1):
            try:
                if (logged := json.loads(line)["step"]) <= step:
                    kept.append(line)
            except (ValueError, KeyError, TypeError):
                raise CheckpointError(
                    f"{self._metrics}, line {number}, is not a step's record; remove the line"
                ) from None
            if logged >= step:
                break
        write_text(self._metrics, "".join(line + "\n" for line in kept))

    def _complete(self) -> dict[int, Path]:
        folders = self._checkpoints.glob("step-*")
        return {int(f.name[5:]): f for f in folders if re.fullmatch(r"step-\d+", f.name)}


def _new_folder() -> Path:
    """mkdir is atomic, so two jobs that start together get different folders."""
    paths = (Path("runs", f"train-{number}") for number in itertools.count(1))
    Path("runs").mkdir(exist_ok=True)
    while True:
        with contextlib.suppress(FileExistsError):
            (path := next(paths)).mkdir()
            return path
