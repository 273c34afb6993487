"""Fitting `dcp.load` to the optimizer state that a distributed checkpoint really holds.

DCP reads the entries that its template names and no others, and the optimizer never sees the file.
Without this, a partial load of PyTorch's AdamW would bring the step count and not the moments.

With or without flatten_optimizer_state_dict, the keys are PREFIXstate.PARAMETER.NAME and
PREFIXparam_groups.GROUP.NAME, and a quantized moment's go on with .codes, .layout.bits and so on.
"""

import bisect
import inspect
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import wrapt
from torch.distributed.tensor import DTensor

from dsquant.errors import CheckpointError
from dsquant.formats.state import Encoded, Layout
from dsquant.fsdp.dtensors import cut_dimensions, distribute_like, local, local_shape
from dsquant.optim.state import master_weights, state_dict
from dsquant.optim.state.buffers import bits_of
from dsquant.tensors import QuantizedState, patching, stored

_GROUP = re.compile(r"(((?:.*?\.)??)param_groups\..+\.)lr")
_COUNTERS = ("step", "noise_key")
# A checkpoint of another optimizer, or of ours with other settings, may lack these.
_OPTIONAL_SETTINGS = (
    "bits",
    "seed",
    "master_bits",
    "maximize",
    "decoupled_weight_decay",
    "use_muon",
)
_ASIDE = "dsquant: entries to convert"


class _Mismatch(CheckpointError):
    """The checkpoint does not fit. Raised while planning, before anything is read."""


def install(_: Any) -> None:
    # The one function behind dcp.load and dcp.load_state_dict, whatever the planner.
    otherwise = "dcp.load with allow_partial_load may drop moments that were saved in another form"
    patching.wrap(dcp, "state_dict_loader._load_state_dict", _load, otherwise)


def _load(original: Callable[..., None], _: Any, args: Any, kwargs: Any) -> None:
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    planner = arguments["planner"] = arguments.get("planner") or dcp.DefaultLoadPlanner()
    flat = isinstance(planner, dcp.DefaultLoadPlanner) and vars(planner).get("flatten_state_dict")
    # With no template, as in dcp_to_torch_save, the planner reads the file as it is.
    if not (flat and arguments["state_dict"]):
        return original(**arguments)
    adapter = _Adapter(planner)

    def plan(create_local_plan: Callable[[], dcp.LoadPlan], *_: Any) -> dcp.LoadPlan:
        adapter.adjust()
        return create_local_plan()

    planner.create_local_plan = wrapt.FunctionWrapper(planner.create_local_plan, plan)  # type: ignore[method-assign]
    try:
        original(**arguments)
    except dcp.CheckpointException as error:  # which holds every rank's failure, on every rank
        for cause, _ in error.failures.values():
            if isinstance(cause, _Mismatch):
                raise CheckpointError(str(cause)) from None
        raise
    finally:
        del planner.create_local_plan
        getattr(planner, "original_state_dict", {}).pop(_ASIDE, None)
    adapter.finish()


class _Keys:
    def __init__(self, keys: Iterable[str]) -> None:
        self._sorted = sorted(keys)

    def under(self, stem: str) -> list[str]:
        """What follows `stem`, which ends in a dot, in the keys that start with it."""
        start, stop = (bisect.bisect_left(self._sorted, key) for key in (stem, stem[:-1] + "/"))
        return [key.removeprefix(stem) for key in self._sorted[start:stop]]


class _Adapter:
    """Makes the planner ask for what the file holds, and converts that after the read."""

    def __init__(self, planner: dcp.DefaultLoadPlanner) -> None:
        self._planner = planner
        self._afterwards: list[Callable[[], Any]] = []
        self._changes: set[str] = set()
        self._unread: list[str] = []

    def adjust(self) -> None:
        assert self._planner.metadata is not None
        self._wanted = self._planner.state_dict
        self._file = self._planner.metadata.state_dict_metadata
        self._restore_tensors_without_rows()
        self._wanted_keys, self._file_keys = _Keys(self._wanted), _Keys(self._file)
        groups = {match[1]: match[2] for key in self._wanted if (match := _GROUP.fullmatch(key))}
        ours = [
            group for group in groups if {group + "bits", group + "seed"} <= self._wanted.keys()
        ]
        our_prefixes = {groups[group] for group in ours}
        for prefix in dict.fromkeys(groups.values()):
            for name in self._wanted_keys.under(states := f"{prefix}state."):
                if prefix not in our_prefixes:
                    self._refuse_codes_for_floats(states + name)
                elif name.endswith(".step"):
                    self._adjust_state(states + name.removesuffix("step"))
        for group in ours:
            self._adjust_group(group)
            label = group.removeprefix(f"{groups[group]}param_groups.")[:-1]
            for parameter in self._wanted.get(group + "params", [label]) or ():
                stem = f"{groups[group]}state.{parameter}."
                if self._file_keys.under(stem) and not self._wanted_keys.under(stem):
                    self._unread.append(stem[:-1])

    def finish(self) -> None:
        with torch.no_grad():
            for work in self._afterwards:
                work()
        for change in sorted(self._changes):
            warnings.warn(f"dsquant is converting {change}", stacklevel=1)
        if self._unread:
            warnings.warn(
                f"dsquant: the saved state of {len(self._unread)} parameter(s), such as "
                f"{self._unread[0]}, was not read, since the optimizer had none to read it into. "
                "Take the state dict from get_state_dict, before the optimizer's first step.",
                stacklevel=1,
            )

    def _restore_tensors_without_rows(self) -> None:
        """The planner drops FSDP1's tensors of which this rank has no rows, such as a reward
        head's. They would look like moments that the optimizer lacks, and DCP itself would take
        the file for one of PyTorch 2.3."""
        whole = dcp.DefaultLoadPlanner(flatten_sharded_tensors=False)
        whole.set_up_planner(self._planner.original_state_dict, self._planner.metadata)
        for key, value in whole.state_dict.items():
            if key in self._file and hasattr(value, "local_shards") and not value.local_shards():
                self._wanted[key] = value

    def _refuse_codes_for_floats(self, key: str) -> None:
        if key not in self._file and f"{key}.layout.block_size" in self._file:
            raise _Mismatch(
                f"{key} is quantized in the checkpoint, and this optimizer is not dsquant's. "
                "Run `dsquant convert INPUT OUTPUT --optimizer torch` first."
            )

    def _adjust_group(self, stem: str) -> None:
        if stem + "lr" not in self._file:
            return
        for key in (stem + name for name in _OPTIONAL_SETTINGS):
            if key not in self._file:
                self._wanted.pop(key, None)
        rate = self._file[stem + "lr"]
        in_tensor = isinstance(rate, dcp.TensorStorageMetadata)  # as torchao saves it
        if in_tensor and not torch.is_tensor(self._wanted[stem + "lr"]):
            holder: Any = self._planner.original_state_dict
            *parents, last = self._planner.mappings[stem + "lr"]
            for parent in parents:
                holder = holder[parent]
            tensor = self._wanted[stem + "lr"] = _buffer(rate)
            self._afterwards.append(lambda: holder.update({last: tensor.item()}))

    def _adjust_state(self, stem: str) -> None:
        wanted, found = (
            {name.partition(".")[0] for name in keys.under(stem)}
            for keys in (self._wanted_keys, self._file_keys)
        )
        if not found:  # a new parameter, which DCP refuses unless it may load partially
            return
        needed, saved = (names - {*_COUNTERS, master_weights.KEY} for names in (wanted, found))
        if needed != saved:
            raise _Mismatch(
                f"{stem[:-1]} holds {sorted(saved)} in the checkpoint, and this optimizer keeps "
                f"{sorted(needed)}. Use the optimizer and the amsgrad that saved it, or load the "
                "weights alone. State of bitsandbytes' goes into its own optimizer first, and from "
                "that one's state_dict() into load_state_dict()."
            )
        if "noise_key" not in found:
            self._wanted.pop(stem + "noise_key", None)
        if "step" not in found and len(needed) == 1:  # other SGDs and Lions count no steps
            step = self._wanted.pop(stem + "step")
            self._afterwards.append(lambda: step.fill_(1))
        elif "step" not in found:
            raise _Mismatch(f"{stem[:-1]} has moments in the checkpoint, but no step count")
        for name in sorted(needed):
            self._adjust_moment(stem + name)
        key = master_weights.KEY
        self._adjust_correction(stem + key, key in wanted, key in found)

    def _adjust_moment(self, key: str) -> None:
        parts = ("", ".codes", ".scales")
        if all(_shape(self._wanted.get(key + p)) == _shape(self._file.get(key + p)) for p in parts):
            return
        target, whole = self._take(key), None
        if isinstance(target, dict):
            whole, target = _as_state(stored.unpack(target, key))
        if type(target) not in (torch.Tensor, DTensor, QuantizedState):
            raise _Mismatch(
                f"{key} has another shape or format in the checkpoint than FSDP1 can take. If it "
                "is quantized there, run `dsquant convert INPUT OUTPUT --wrapper fsdp1` first."
            )
        entry = self._file.get(key)
        if entry is not None and _shape(entry) != tuple(target.shape):
            raise _Mismatch(
                f"{key} is {_shape(entry)} in the checkpoint, not {tuple(target.shape)}"
            )
        if whole and entry is not None and _keeps_blocks_whole(entry, whole):
            self._wanted[key] = target  # quantized a chunk at a time, as it is read
            self._changes.add(f"32-bit optimizer state to {bits_of(target)} bits")
            return
        aside, load = self._read_aside(key, target), state_dict.load_moment
        self._afterwards.append(lambda: self._changes.update(load(target, aside[key], whole, key)))

    def _adjust_correction(self, key: str, wanted: bool, found: bool) -> None:
        if not wanted:
            self._changes.update([master_weights.DROPS_CORRECTIONS] * found)
            return
        parts = (key, f"{key}.bytes")
        if all(_shape(self._wanted.get(part)) == _shape(self._file.get(part)) for part in parts):
            return
        target = self._take(key)
        if not found:  # the weights are exact as saved
            self._afterwards.append(lambda: _zero(target))
            return
        if not isinstance(target, dict):
            raise _Mismatch(f"{key} was not saved under FSDP1; load it without master_bits")
        aside, load = self._read_aside(key, into := target["bytes"]), master_weights.load
        self._afterwards.append(lambda: self._changes.update(load(into, aside[key], key)))

    def _take(self, key: str) -> Any:
        """Take a tensor, or all parts of a stored form, out of what DCP will read."""
        if key in self._wanted:
            return self._wanted.pop(key)
        nest: dict[str, Any] = {}
        for name in self._wanted_keys.under(f"{key}."):
            _put(nest, name.split("."), self._wanted.pop(f"{key}.{name}"))
        return nest

    def _read_aside(self, key: str, like: torch.Tensor) -> dict[str, Any]:
        """Have DCP read `key` to the host, in the file's own form, into the returned dict."""
        aside: dict[str, Any] = self._planner.original_state_dict.setdefault(_ASIDE, {})
        codes = self._file.get(f"{key}.codes")
        # Codes and scales can be sharded as their moment only if that is cut between rows.
        dims = len(_shape(codes or self._file.get(key)) or like.shape) - (codes is not None)
        sharded_as = like if all(dim < dims for dim in cut_dimensions(like)) else None
        paths = [[key]] if key in self._file else []
        for path in paths or [[key, *name.split(".")] for name in self._file_keys.under(f"{key}.")]:
            entry = self._file[flat := ".".join(path)]
            is_tensor = isinstance(entry, dcp.TensorStorageMetadata)
            self._wanted[flat] = _buffer(entry, sharded_as) if is_tensor else None
            self._planner.mappings[flat] = (_ASIDE, *path)
            _put(aside, path, self._wanted[flat])
        return aside


def _put(nest: dict[str, Any], path: list[str], value: Any) -> None:
    for name in path[:-1]:
        nest = nest.setdefault(name, {})
    nest[path[-1]] = value


def _shape(entry: Any) -> tuple[int, ...] | None:
    """Of a tensor, or of an entry of the file."""
    size = getattr(entry, "size", None)
    return None if size is None else tuple(size() if callable(size) else size)


def _keeps_blocks_whole(entry: Any, layout: Layout) -> bool:
    cuts = {cut for chunk in entry.chunks for cut in enumerate(chunk.offsets) if cut[1]}
    return all(layout.can_cut(dim, index) for dim, index in cuts)


def _buffer(entry: Any, like: Any = None) -> Any:
    shard = torch.zeros(local_shape(entry.size, like), dtype=entry.properties.dtype, device="cpu")
    return distribute_like(like, shard, tuple(entry.size))


def _as_state(encoded: Encoded) -> tuple[Layout, torch.Tensor]:
    """The whole layout, and the moment whose stored form this is. They share memory."""
    codec, whole, codes, scales = encoded
    layout = Layout(local_shape(whole.shape, codes), whole.block_size, whole.row_dims)
    shard = QuantizedState(Encoded(codec, layout, local(codes), local(scales)))
    return whole, distribute_like(codes, shard, whole.shape)


def _zero(correction: Any) -> None:
    if hasattr(correction, "local_shards"):  # FSDP1's ShardedTensor
        for shard in correction.local_shards():
            shard.tensor.zero_()
    else:
        local(correction["bytes"] if isinstance(correction, dict) else correction).zero_()
