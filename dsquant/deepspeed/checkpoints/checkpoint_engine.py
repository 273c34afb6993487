"""Saving and loading checkpoints that are larger than memory, on a disk that may fill up."""

import contextlib
import functools
import mmap
import os
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from deepspeed.runtime.checkpoint_engine.decoupled_checkpoint_engine import (
    DecoupledCheckpointEngine,
)
from deepspeed.runtime.checkpoint_engine.fast_checkpoint_engine import FastCheckpointEngine
from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine

from dsquant.checkpoint import torch_files
from dsquant.deepspeed.nvme import copied_swap_folder
from dsquant.deepspeed.patching import overriding
from dsquant.errors import CheckpointError
from dsquant.utils.files import Draft, write_text
from dsquant.utils.ranks import failing_together

_WRITERS = FastCheckpointEngine, DecoupledCheckpointEngine  # which write torch.save's format


class _Files(TorchCheckpointEngine):  # type: ignore[misc]
    """Files get their names once every rank has written its own, so a failure replaces nothing."""

    def __init__(self, engine: Any) -> None:
        super().__init__()
        self._engine, self.save_latest = engine, False
        self._drafts: dict[str, Draft] = {}
        self._error: CheckpointError | None = None

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        with self._error_put_off(path):
            super().makedirs(path, exist_ok)

    def save(self, state_dict: Any, path: str) -> None:
        # With use_node_local_storage on a shared disk, each node writes the model's file.
        draft = self._drafts[path] = Draft(Path(path), self._engine.global_rank)
        with self._error_put_off(path), draft.path.open("wb") as file:
            torch_files.save(state_dict, file)
            file.flush()
            os.fsync(file.fileno())  # a late write error must show before any rank commits

    def write_on_rank_zero(self, write: Callable[..., None], folder: Any, *args: Any) -> None:
        with self._error_put_off(folder):
            write(folder, *args)

    @contextlib.contextmanager
    def _error_put_off(self, path: Any) -> Iterator[None]:
        """Until `raise_on_every_rank`: the other ranks would wait for this one."""
        try:
            yield
        except OSError as error:
            self._error = self._error or CheckpointError(
                f"cannot write {path}: {error.strerror}. Earlier checkpoints are unchanged."
            )

    def raise_on_every_rank(self) -> None:
        with failing_together():
            if self._error:
                raise self._error

    def commit(self, info: Any) -> bool:
        """`info.save_latest` is false, since DeepSpeed would write `latest` unchecked."""
        self.raise_on_every_rank()
        with self._error_put_off(info.save_dir):
            for draft in self._drafts.values():
                draft.commit()
        self.raise_on_every_rank()
        if self.save_latest and self._engine.global_rank == 0:
            with self._error_put_off(latest := Path(info.save_dir, "latest")):
                write_text(latest, info.tag)
        return True

    def discard(self) -> None:
        for draft in self._drafts.values():
            draft.discard()

    def load(self, path: str, map_location: Any = None) -> Any:
        """As DeepSpeed does, but the optimizer's tensors stay on disk until they are copied."""
        if not str(path).endswith("_optim_states.pt"):
            return super().load(path, map_location)
        content = mapped(path, map_location)
        copied_swap_folder.fill_in(self._engine, content, Path(path).parent)
        return content


def mapped(path: str, map_location: Any) -> Any:
    options = {"map_location": map_location, "mmap": zipfile.is_zipfile(path)}
    try:
        return torch.load(path, weights_only=False, **options)
    except RuntimeError as error:
        if "unable to mmap" not in str(error):
            raise
    # Linux refuses a private mapping that is larger than the memory.
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        return torch.load(path, weights_only=False, **options)


@contextlib.contextmanager
def files_of(engine: Any, options: dict[str, Any]) -> Iterator[None]:
    """For one save or load with these arguments. A writer that the config names does the saving."""
    theirs, ours = engine.checkpoint_engine, _Files(engine)
    with contextlib.ExitStack() as undo:
        if type(theirs) is TorchCheckpointEngine:
            copy_script = functools.partial(ours.write_on_rank_zero, engine._copy_recovery_script)
            undo.enter_context(
                overriding(engine, checkpoint_engine=ours, _copy_recovery_script=copy_script)
            )
            undo.callback(ours.discard)
            if options.get("save_latest"):
                ours.save_latest, options["save_latest"] = True, False
        elif isinstance(theirs, _WRITERS):
            undo.enter_context(overriding(theirs, load=ours.load))
        yield
    ours.raise_on_every_rank()
