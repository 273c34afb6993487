"""A model, its optimizer and a few counters, as one distributed checkpoint (DCP)."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from dsquant.checkpoint import dcp_files, torch_files
from dsquant.errors import CheckpointError, DSQuantError


def trainable(model: torch.nn.Module, weights: dict[str, Any]) -> dict[str, Any]:
    return {name: weights[name] for name, param in model.named_parameters() if param.requires_grad}


def save(
    folder: Path,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    counters: dict[str, Any],
    trainable_only: bool = False,
) -> None:
    has_stepped = bool(optimizer.state)
    weights, moments = get_state_dict(model, optimizer)
    weights = trainable(model, weights) if trainable_only else weights
    if not has_stepped:  # get_state_dict took a step of its own to make some state
        optimizer.state.clear()
        moments["state"] = {}
    with _named_failures(f"cannot save {folder}"):
        state = {"model": weights, "optimizer": moments, "counters": counters}
        # By default, what all ranks share is spread over all files, and each must open them all.
        planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
        dcp.save(state, storage_writer=_Writer(folder), planner=planner)


def load(
    folder: Path,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    counters: dict[str, Any],
    trainable_only: bool = False,
) -> dict[str, Any]:
    """Load in place, running no code from the files, and give the saved values of `counters`."""
    metadata = _metadata(folder)
    with _saved_bits(folder, metadata, optimizer):
        weights, moments = get_state_dict(model, optimizer)
    weights = trainable(model, weights) if trainable_only else weights
    # A parameter that has had no gradient was saved without state.
    moments["state"] = {
        name: state
        for name, state in moments["state"].items()  # type: ignore[union-attr]
        if f"optimizer.state.{name}.step" in metadata.state_dict_metadata
    }
    state: dict[str, Any] = {"model": weights, "optimizer": moments, "counters": dict(counters)}
    _require_same_entries(state, metadata, folder)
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


def _metadata(folder: Path) -> dcp.Metadata:
    """Reading it looks at every file, so one rank does that for all."""
    found: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            found = [dcp_files.Reader(folder).metadata]
        except DSQuantError as error:
            found = [error]
    dist.broadcast_object_list(found)
    if isinstance(found[0], DSQuantError):
        raise found[0]
    return cast(dcp.Metadata, found[0])


@contextlib.contextmanager
def _saved_bits(
    folder: Path, metadata: dcp.Metadata, optimizer: torch.optim.Optimizer
) -> Iterator[None]:
    """DCP reads into state of the saved form. The optimizer then converts that to its own bits."""
    groups = {f"optimizer.param_groups.{n}.bits": g for n, g in enumerate(optimizer.param_groups)}
    own = {key: g["bits"] for key, g in groups.items() if key in metadata.state_dict_metadata}
    saved = dict(own)
    with _named_failures(f"cannot load {folder}"):
        dcp.load(saved, storage_reader=_Reader(folder, metadata), planner=_Planner())
    try:
        for key, bits in saved.items():
            groups[key]["bits"] = bits
        yield
    finally:
        for key, bits in own.items():
            groups[key]["bits"] = bits


class _Writer(dcp.FileSystemWriter):
    """torch.save hides a failed write's cause behind "unexpected pos"."""

    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().write_data(*args, **kwargs)
        except (RuntimeError, OSError) as error:
            cause: BaseException | None = error
            while cause and not isinstance(cause, OSError):
                cause = cause.__context__
            if not isinstance(cause, OSError):
                raise
            name = f"__{dist.get_rank()}_0.distcp"
            raise CheckpointError(f"cannot write {name}: {cause.strerror}") from error


class _Reader(dcp.FileSystemReader):
    """DCP's own unpickles whatever the metadata holds. Its reading of tensors is safe."""

    def __init__(self, folder: Path, metadata: dcp.Metadata) -> None:
        super().__init__(folder)
        self._metadata = metadata

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata


class _Planner(dcp.DefaultLoadPlanner):
    """DCP's own unpickles each entry that is not a tensor, so it gets one that we pickled."""

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        plain = io.BytesIO()
        torch.save(torch_files.load(value, read_item.dest_index.fqn), plain)
        plain.seek(0)
        super().load_bytes(read_item, plain)


def _require_same_entries(state: dict[str, Any], metadata: dcp.Metadata, folder: Path) -> None:
    """DCP would pass over what the checkpoint has and `state` lacks."""
    planner = dcp.DefaultLoadPlanner()
    planner.set_up_planner(state, metadata)
    ours = {key: _shape(value) for key, value in planner.state_dict.items()}
    saved = {key: _shape(entry) for key, entry in metadata.state_dict_metadata.items()}
    for key in sorted(ours.keys() | saved.keys()):
        if ours.get(key) != saved.get(key):
            raise CheckpointError(
                f"{key} is {saved.get(key, 'absent')} in {folder}, and {ours.get(key, 'absent')} "
                "in this run. Restore the strategy, use_orig_params and optimizer that saved it, "
                "or run `dsquant convert`."
            )


def _shape(entry: Any) -> str:
    if isinstance(entry, dcp.TensorStorageMetadata):
        return f"of shape {tuple(entry.size)}"
    return f"of shape {tuple(entry.size())}" if torch.is_tensor(entry) else "present"


@contextlib.contextmanager
def _named_failures(what: str) -> Iterator[None]:
    """DCP tells every rank of a failure on any."""
    try:
        yield
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        reason = cause if isinstance(cause, DSQuantError) else repr(cause)
        raise CheckpointError(f"{what} on rank {rank}: {reason}") from error
