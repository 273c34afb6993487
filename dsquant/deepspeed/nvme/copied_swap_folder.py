"""Reading what DeepSpeed's own Adam saved with offload to NVMe, so that a run can switch over.

Its swapped tensors are in a copy of the swap folder. In their place, the rank's file holds empty
tensors, or with a pipelined swapper whatever was left in a buffer.
"""

from pathlib import Path
from typing import Any

import torch
from deepspeed.checkpoint.constants import FP32_FLAT_GROUPS as MASTERS

from dsquant.deepspeed.nvme import aio
from dsquant.errors import CheckpointError

NAME = "offloaded_tensors"


def fill_in(engine: Any, content: Any, checkpoint: Path) -> None:
    """Put the files into the content of a rank's file, mapped. Other checkpoints are let be."""
    saved, zero = content["optimizer_state_dict"], engine.optimizer
    config, is_copy = content.get("ds_config", {}), (checkpoint / NAME).is_dir()
    if not isinstance(config, str):  # 0.18 saves a path as it was given
        offload = config.get("zero_optimization", {}).get("offload_optimizer")
        is_copy = (offload or {}).get("device") == "nvme"
    # dsquant's masters are saved without a file name.
    names = [getattr(master, "ds_id", None) for master in saved.get(MASTERS, ())]
    if not is_copy or not all(names):
        return
    rank = engine.local_rank if engine.use_node_local_storage() else engine.global_rank
    folder = checkpoint / NAME / f"rank{rank:02}"
    states = saved["optimizer_state_dict"]["state"]
    for sub_group, name in enumerate(names[: len(zero.fp16_groups)]):
        if zero._swappable_optimizer_subgroup(sub_group):
            size = int(zero.fp16_partitioned_groups_flat_numel[sub_group])
            saved[MASTERS][sub_group] = _floats(zero, folder / f"{name}.tensor.swp", size)
            state = states.get(sub_group, {})
            for key in state.keys() - {"step"}:
                state[key] = _floats(zero, folder / f"{key}-{name}.tensor.swp", size)


def _floats(zero: Any, path: Path, count: int) -> torch.Tensor:
    like = torch.empty(count, dtype=torch.float32, device="meta")
    size = zero.optimizer_swapper._io_aligned_numel(count) * like.element_size()
    if not path.is_file() or path.stat().st_size != size:
        raise CheckpointError(
            f"{path} should have {size} bytes; sub_group_size and aio must be those of the job "
            "that saved it"
        )
    return aio.tensor_at(aio.map_file(path, size, shared=False), 0, like)
