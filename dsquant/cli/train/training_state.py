"""A model, its optimizer and a few counters, as one distributed checkpoint (DCP)."""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from dsquant.checkpoint import dcp_files, torch_files
from dsquant.cli import ranks
from dsquant.errors import CheckpointError, DSQuantError

_MOMENT = re.compile(r"(optimizer\.state\..+\.(?:\w*exp_avg\w*|momentum_buffer))(?:\.|$)")


def trainable(model: torch.nn.Module, weights: dict[str, Any]) -> dict[str, Any]:
    return {name: weights[name] for name, param in model.named_parameters() if param.requires_grad}


def save(
    folder: Path,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    counters: dict[str, Any],
    trainable_only: bool,
) -> None:
    has_stepped = bool(optimizer.state)
    weights, moments = get_state_dict(model, optimizer)
    weights = trainable(model, weights) if trainable_only else weights
    if not has_stepped:  # get_state_dict has taken a dummy step to create the state
        optimizer.state.clear()
        moments["state"] = {}
    with _named_failures(f"cannot save {folder}"):
        state = {"model": weights, "optimizer": moments, "counters": counters}
        # By default, replicated entries are spread over all files, which every rank then opens.
        planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
        dcp.save(state, storage_writer=_Writer(folder), planner=planner)


def load(
    folder: Path,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    counters: dict[str, Any],
    trainable_only: bool,
) -> dict[str, Any]:
    """Load in place, running no code from the files, and give the saved values of `counters`."""
    metadata, saved_bits = ranks.on_first_rank(lambda: _read_metadata(folder, optimizer))
    # DCP needs a template with the saved bits. set_state_dict then converts to the optimizer's.
    with contextlib.ExitStack() as restore:
        for number, bits in saved_bits.items():
            group = optimizer.param_groups[number]
            restore.callback(group.update, bits=group["bits"])
            group["bits"] = bits
        weights, moments = get_state_dict(model, optimizer)
    weights = trainable(model, weights) if trainable_only else weights
    # A parameter that has had no gradient was saved without state.
    moments["state"] = {
        name: state
        for name, state in moments["state"].items()  # type: ignore[union-attr]
        if f"optimizer.state.{name}.step" in metadata.state_dict_metadata
    }
    state: dict[str, Any] = {"model": weights, "optimizer": moments, "counters": dict(counters)}
    ranks.on_every_rank(lambda: _require_same_entries(state, metadata, folder))
    with _named_failures(f"cannot load {folder}"):
        dcp.load(state, storage_reader=_Reader(folder, metadata), planner=_Planner())
    set_state_dict(
        model,
        optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=StateDictOptions(strict=False),  # the entries were compared above
    )
    return dict(state["counters"])


def _read_metadata(
    folder: Path, optimizer: torch.optim.Optimizer
) -> tuple[dcp.Metadata, dict[int, int]]:
    """The metadata, and each group's saved bits. This stats every file, so one rank does it."""
    reader = dcp_files.Reader(folder)
    keys = (f"optimizer.param_groups.{n}.bits" for n in range(len(optimizer.param_groups)))
    bits = {number: reader.read(key) for number, key in enumerate(keys) if key in reader.entries}
    return reader.metadata, bits


class _Writer(dcp.FileSystemWriter):
    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with torch_files.write_errors_shown():
                return super().write_data(*args, **kwargs)
        except OSError as error:
            name = f"__{dist.get_rank()}_0.distcp"
            raise CheckpointError(f"cannot write {name}: {error.strerror}") from error


class _Reader(dcp.FileSystemReader):
    """Uses metadata that was read safely. DCP's own reader would unpickle anything in it."""

    def __init__(self, folder: Path, metadata: dcp.Metadata) -> None:
        super().__init__(folder)
        self._metadata = metadata

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata


class _Planner(dcp.DefaultLoadPlanner):
    """Loads non-tensor entries safely and pickles them again, as DCP would unpickle anything."""

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        plain = io.BytesIO()
        torch.save(torch_files.load(value, read_item.dest_index.fqn), plain)
        plain.seek(0)
        super().load_bytes(read_item, plain)


def _require_same_entries(state: dict[str, Any], metadata: dcp.Metadata, folder: Path) -> None:
    """DCP would silently skip entries that the checkpoint has and `state` lacks."""
    # Flattening would leave out a tensor of which this rank has no rows.
    planner = dcp.DefaultLoadPlanner(flatten_sharded_tensors=False)
    planner.set_up_planner(state, metadata)
    ours, saved = _described(planner.state_dict), _described(metadata.state_dict_metadata)
    for key in sorted(ours.keys() | saved.keys()):
        if ours.get(key) != saved.get(key):
            raise CheckpointError(
                f"{key} is {saved.get(key, 'absent')} in {folder}, and {ours.get(key, 'absent')} "
                "in this run. Restore the strategy, use_orig_params and optimizer that saved it, "
                "or run `dsquant convert`."
            )


def _described(entries: dict[str, Any]) -> dict[str, str]:
    """A moment counts as one entry, whatever its form: loading converts it and checks its shape."""
    moments = {key: _MOMENT.match(key) for key in entries}
    others = {key: _shape(entries[key]) for key, moment in moments.items() if not moment}
    return others | {moment[1]: "present" for moment in moments.values() if moment}


def _shape(entry: Any) -> str:
    if isinstance(entry, dcp.TensorStorageMetadata):
        return f"of shape {tuple(entry.size)}"
    return f"of shape {tuple(entry.size())}" if torch.is_tensor(entry) else "present"


@contextlib.contextmanager
def _named_failures(what: str) -> Iterator[None]:
    """Turn DCP's exception, which holds every rank's failure, into one plain error."""
    try:
        yield
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        reason = cause if isinstance(cause, DSQuantError) else repr(cause)
        raise CheckpointError(f"{what} on rank {rank}: {reason}") from error
