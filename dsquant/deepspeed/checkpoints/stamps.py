"""The stamp in each file of a checkpoint, which shows that the files are of one save."""

import contextlib
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import wrapt

from dsquant.deepspeed.checkpoints import checkpoint_files
from dsquant.deepspeed.patching import overriding
from dsquant.utils.ranks import gather_objects

KEY = "dsquant_save"
VERSION = 1


@contextlib.contextmanager
def stamping(engine: Any) -> Iterator[None]:
    """On all ranks, for the length of one save."""
    save_id = gather_objects(uuid.uuid4().hex, near=engine.device)[0]
    stamp = {"version": VERSION, "id": save_id, "rank": engine.global_rank}
    if engine.optimizer and not engine.zero_optimization():  # ZeRO's files say this themselves
        stamp["groups"] = checkpoint_files.stepped_shapes(engine)
    if places := checkpoint_files.expert_places(engine):
        stamp["experts"] = places

    class Stamper(wrapt.ObjectProxy):  # type: ignore[type-arg]
        def save(self, state_dict: Any, path: str) -> Any:
            # An expert's file is a module's state dict, which takes no further key.
            if "dp_world_size" in state_dict or str(path).endswith("_optim_states.pt"):
                state_dict = {**state_dict, KEY: stamp}
            return self.__wrapped__.save(state_dict, path)

    with overriding(engine, checkpoint_engine=Stamper(engine.checkpoint_engine)):
        yield


def of(content: Mapping[str, Any]) -> Mapping[str, Any]:
    """Empty for a file of DeepSpeed alone, of `dsquant convert` or of dsquant 0.1.0."""
    stamp = content.get(KEY)
    return stamp if isinstance(stamp, Mapping) else {}
