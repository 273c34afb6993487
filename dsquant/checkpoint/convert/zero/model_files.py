"""The *_model_states.pt files: weights, buffers, the scheduler and the client's state."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dsquant.checkpoint import torch_files
from dsquant.checkpoint.convert import segments
from dsquant.checkpoint.convert.large_files import Allocate, Build
from dsquant.checkpoint.convert.segments import Segment, Vector
from dsquant.checkpoint.convert.zero.partitioning import Flat, Scheme, Shapes, share
from dsquant.deepspeed import internals
from dsquant.deepspeed.checkpoints import stamps
from dsquant.deepspeed.nvme import copied_swap_folder
from dsquant.deepspeed.weights import frozen
from dsquant.errors import CheckpointError, UnsupportedError

_WHOLE = "mp_rank_00_model_states.pt"
_PARTITIONED = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
_NEEDED = ("module", "param_shapes", "buffer_names", "dp_world_size", "ds_config", "global_steps")
# These files show a set-up that partitions by other rules.
_FOREIGN = {
    "*expert_*": "mixtures of experts",
    "expp_rank_*": "mixtures of experts",
    "layer_*": "pipeline parallelism",
    "*mp_rank_01_*": "tensor or pipeline parallelism",
}


def load(path: Path, needed: Sequence[str] = ()) -> Any:
    content = torch_files.load(path, str(path), internals.checkpoint_classes())
    require(content, needed, str(path))
    return content


def require(content: Any, keys: Sequence[str], where: str) -> None:
    if missing := [key for key in keys if not isinstance(content, Mapping) or key not in content]:
        raise CheckpointError(f"{where} lacks {missing}")


class ModelFiles:
    """One file in stages 1 and 2. In stage 3 one per rank, with empty tensors for parameters."""

    def __init__(self, folder: Path) -> None:
        for pattern, set_up in _FOREIGN.items():
            for path in folder.glob(pattern):
                raise UnsupportedError(f"{path}: checkpoints of {set_up} are not converted")
        if (copies := folder / copied_swap_folder.NAME).exists():
            raise UnsupportedError(
                f"{copies} holds the state of DeepSpeed's own optimizer on NVMe, which is not "
                "converted. Resume on NVMe with a dsquant optimizer, and convert what that saves."
            )
        self.partitioned = any(folder.glob(_PARTITIONED.format("*")))
        self.paths = [folder / (_PARTITIONED.format(0) if self.partitioned else _WHOLE)]
        self.first = first = load(self.paths[0], _NEEDED)
        if not first["param_shapes"]:
            raise UnsupportedError(
                f"{self.paths[0]} was saved without ZeRO. Such a checkpoint loads as it is at any "
                "world size, and a dsquant optimizer converts the state to its bits as it loads."
            )
        if first.get("mp_world_size", 1) != 1:
            raise UnsupportedError(f"{self.paths[0]}: model parallelism is not converted")
        if first.get("num_experts"):  # stage 3 gives them no files of their own
            raise UnsupportedError(
                f"{self.paths[0]}: checkpoints of mixtures of experts are not converted"
            )
        self.states = [first]
        self._save_id = stamps.of(first).get("id")
        first.pop(stamps.KEY, None)  # converted files carry no save id
        for rank in range(1, first["dp_world_size"] if self.partitioned else 1):
            self.paths.append(folder / _PARTITIONED.format(rank))
            self.states.append(load(self.paths[-1], _NEEDED))
            for key in ("global_steps", "dp_world_size", "param_shapes"):
                if self.states[-1][key] != first[key]:
                    raise CheckpointError(
                        f"{self.paths[-1]} is of another save than {self.paths[0]}: {key} differs"
                    )
            self.require_same_save(self.paths[-1], self.states[-1], rank)
        self.trained: Shapes = {n: s for flat in first["param_shapes"] for n, s in flat.items()}
        self.dtype = self._dtype()
        if isinstance(first["ds_config"], str):
            raise CheckpointError(
                f"this checkpoint holds only the name of its config, {first['ds_config'][:200]}. "
                "Resume it with dsquant, or with the config as a dict, and convert what that saves."
            )
        self.scheme = Scheme.of(first["ds_config"], first["dp_world_size"], self.dtype)
        if self.partitioned != (self.scheme.stage == 3):
            raise CheckpointError(f"{self.paths[0]} is not named as in its stage")
        # Stages 1 and 2 find ties by address, which all empty tensors share.
        ties = (first.get("shared_params") or {}).items()
        self._ties = {
            alias: name
            for alias, name in ties
            if alias in first["module"] and (self.partitioned or first["module"][alias].numel())
        }
        # Below stage 3 a packed FPQuantLinear has these keys in place of its weight's.
        self._fp_quant_keys = {
            name: [f"{stem}qweight", f"{stem}scales"]
            for name in first.get(frozen.KEY, ())
            if f"{(stem := name.removesuffix('weight'))}qweight" in first["module"]
        }
        self._frozen = self._frozen_shapes()
        self.has_frozen = bool(self._frozen or self._fp_quant_keys)
        self._frozen_segments = {name: self._frozen_parts(name) for name in self._frozen}

    def require_same_save(self, path: Path, content: dict[str, Any], rank: int) -> None:
        stamp = stamps.of(content)
        content.pop(stamps.KEY, None)
        if stamp.get("id") != self._save_id:
            raise CheckpointError(f"{path} is of another save than {self.paths[0]}")
        if stamp.get("rank", rank) != rank:
            raise CheckpointError(f"{path} holds what rank {stamp['rank']} saved")

    def _dtype(self) -> torch.dtype:
        module = self.first["module"]
        dtypes: set[torch.dtype] = {module[name].dtype for name in self.trained if name in module}
        if len(dtypes) != 1:
            found = f"of the dtypes {sorted(map(str, dtypes))}" if dtypes else "under other names"
            raise UnsupportedError(f"{self.paths[0]} holds the trained parameters {found}")
        return dtypes.pop()

    def _frozen_shapes(self) -> Shapes:
        if self.scheme.stage > 1:
            return dict(self.first.get("frozen_param_shapes") or {})
        if self._fp_quant_keys:  # a partial list is no use; without one DeepSpeed reads `module`
            return {}
        others = {*self.trained, *self._ties, *self.first["buffer_names"]}
        return {  # stage 1 does not list them
            name: value.shape
            for name, value in self.first["module"].items()
            if name not in others and torch.is_tensor(value) and not name.endswith("_extra_state")
        }

    def _frozen_parts(self, name: str) -> list[Segment]:
        numel = self._frozen[name].numel()
        size, found = share(numel, len(self.states)), []
        for rank, (path, state) in enumerate(zip(self.paths, self.states, strict=True)):
            part = (state.get("frozen_param_fragments") or state["module"]).get(name)
            if part is None or part.numel() != size:
                raise CheckpointError(f"{path} lacks its {size} elements of the frozen {name}")
            vector = Vector(part.reshape(-1), f"{name} in {path}")
            found.append(Segment(rank * size, max(min(size, numel - rank * size), 0), vector, 0))
        return found

    def _frozen_dtype(self, name: str) -> torch.dtype:
        saved = self.first.get("frozen_param_fragments") or self.first["module"]
        dtype: torch.dtype = saved[name].dtype
        return dtype

    def converted(
        self,
        scheme: Scheme,
        config: Mapping[str, Any],
        flats: Sequence[Flat],
        weights: Callable[[str], Sequence[Segment]],
    ) -> dict[str, Build]:
        """The files for `scheme`. `weights` gives a trained parameter's master copy."""
        if self.partitioned != (scheme.stage == 3):
            for name in self._fp_quant_keys.keys() - self._frozen.keys():
                raise UnsupportedError(
                    f"{self.paths[0]} lacks the flat form of FP-Quant's {name}, which stage 3 "
                    "needs. Stage 2 saves it, without exclude_frozen_parameters."
                )
            held = self.first["module"].keys() | self._fp_quant_keys.keys()
            for name in (self.trained.keys() | self._frozen.keys()) - held:
                raise UnsupportedError(
                    f"{self.paths[0]}: the model's state dict does not hold {name} under that "
                    "name, so it cannot move to or from stage 3"
                )
        changes = {
            "param_shapes": [flat.shapes for flat in flats],
            "frozen_param_shapes": self._frozen or None,
            "dp_world_size": scheme.world_size,
            "ds_config": config,
        }
        if scheme.stage < 3:
            return {_WHOLE: partial(self._whole, changes, weights)}
        return {
            _PARTITIONED.format(rank): partial(self._part, changes, rank, scheme.world_size)
            for rank in range(scheme.world_size)
        }

    def _whole(
        self,
        changes: dict[str, Any],
        weights: Callable[[str], Sequence[Segment]],
        allocate: Allocate,
    ) -> dict[str, Any]:
        module = copy.copy(self.first["module"])  # a plain dict would lose `_metadata`
        if self.partitioned:
            for name, shape in self.trained.items():
                module[name] = segments.gather(weights(name), shape, self.dtype, allocate)
            for name, shape in self._frozen.items():
                parts = self._frozen_segments[name]
                module[name] = segments.gather(parts, shape, self._frozen_dtype(name), allocate)
            for alias, name in self._ties.items():
                if name in module:
                    module[alias] = module[name]
                else:  # left out by exclude_frozen_parameters
                    del module[alias]
        saved = self.first.get("frozen_param_fragments") or {}
        values = {name: module.get(name, saved.get(name)) for name in self._frozen}
        return {**self.first, **changes, "module": module, "frozen_param_fragments": values or None}

    def _part(
        self, changes: dict[str, Any], rank: int, world_size: int, allocate: Allocate
    ) -> dict[str, Any]:
        # Buffers and client state may differ by rank. At the same world size each keeps its own.
        state = self.states[rank] if len(self.states) == world_size else self.first
        module = copy.copy(state["module"])
        for name in module.keys() & {*self.trained, *self._frozen, *self._ties}:
            module[name] = torch.empty(0, dtype=module[name].dtype)
        for name, keys in self._fp_quant_keys.items():
            module[name] = torch.empty(0, dtype=self.dtype)
            for key in keys:
                del module[key]
        values = {}
        for name, shape in self._frozen.items():
            size = share(shape.numel(), world_size)
            parts = list(segments.cut(self._frozen_segments[name], rank * size, size))
            values[name] = segments.gather(parts, (size,), self._frozen_dtype(name), allocate)
        return {**state, **changes, "module": module, "frozen_param_fragments": values or None}
