"""Saving and loading checkpoints that are larger than memory, on a disk that may fill up."""

import contextlib
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from deepspeed.checkpoint.utils import torch_load_mmap
from deepspeed.runtime.checkpoint_engine.decoupled_checkpoint_engine import (
    DecoupledCheckpointEngine,
)
from deepspeed.runtime.checkpoint_engine.fast_checkpoint_engine import FastCheckpointEngine
from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine

from dsquant.convert import torch_files
from dsquant.deepspeed.internals import copied_swap_folder
from dsquant.deepspeed.internals.patching import on_every_rank
from dsquant.errors import CheckpointError
from dsquant.integrity import sync

_WRITERS = FastCheckpointEngine, DecoupledCheckpointEngine  # which write torch.save's format


class _Files(TorchCheckpointEngine):  # type: ignore[misc]
    """Files get their names once every rank has written its own, so a failure replaces nothing."""

    def __init__(self, engine: Any) -> None:
        super().__init__()
        self._engine = engine
        self._staged: dict[Path, Path] = {}
        self._error: CheckpointError | None = None

    def save(self, state_dict: Any, path: str) -> None:
        staged = self._staged[Path(path)] = Path(f"{path}.partial")
        try:
            with staged.open("wb") as file:
                torch_files.save(state_dict, file)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:  # raised in commit, which every rank reaches
            self._error = CheckpointError(
                f"cannot write {path}: {error.strerror}. Earlier checkpoints are unchanged."
            )

    def commit(self, info: Any) -> bool:
        with on_every_rank(None):
            if self._error:
                raise self._error
        for path, staged in self._staged.items():
            staged.replace(path)
        for folder in {path.parent for path in self._staged}:  # before `latest` names them
            sync(folder)
        return True

    def discard(self) -> None:
        for staged in self._staged.values():
            with contextlib.suppress(OSError):
                staged.unlink()

    def load(self, path: str, map_location: Any = None) -> Any:
        """As DeepSpeed does, but the optimizer's tensors stay on disk until they are copied."""
        if not str(path).endswith("_optim_states.pt"):
            return super().load(path, map_location)
        content = _mapped(path, map_location)
        copied_swap_folder.fill_in(self._engine, content, Path(path).parent)
        return content


def _mapped(path: str, map_location: Any) -> Any:
    try:
        return torch_load_mmap(path, map_location=map_location, weights_only=False)
    except RuntimeError as error:
        if "unable to mmap" not in str(error):
            raise
    # Linux refuses a private mapping that is larger than the memory.
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        return torch_load_mmap(path, map_location=map_location, weights_only=False)


@contextlib.contextmanager
def files_of(engine: Any) -> Iterator[None]:
    """For the length of one save or load. A writer that the config asks for does the saving."""
    theirs, ours = engine.checkpoint_engine, _Files(engine)
    with contextlib.ExitStack() as undo:
        if type(theirs) is TorchCheckpointEngine:
            engine.checkpoint_engine = ours
            undo.callback(setattr, engine, "checkpoint_engine", theirs)
            undo.callback(ours.discard)
        elif isinstance(theirs, _WRITERS) and "load" not in vars(theirs):
            theirs.load = ours.load
            undo.callback(delattr, theirs, "load")
        yield
