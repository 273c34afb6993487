"""`save_checkpoint` and `load_checkpoint` succeed on all ranks, or fail on all with one message.

DeepSpeed meets a bad file on that file's rank alone, halfway through the load, and leaves the
others waiting. So each rank first checks the files that it will read, and no others.
"""

import contextlib
import inspect
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dsquant.checkpoint import integrity
from dsquant.deepspeed import compat, internals, patching
from dsquant.deepspeed.checkpoints import checkpoint_engine, checkpoint_files, layout_check, stamps
from dsquant.deepspeed.internals import swapper_of
from dsquant.deepspeed.nvme import copied_swap_folder
from dsquant.deepspeed.optimizer import parking
from dsquant.deepspeed.patching import Method, Patches
from dsquant.errors import CheckpointError
from dsquant.optim.base import QuantizedOptimizer
from dsquant.utils.ranks import failing_together, gather_objects
from dsquant.weights.layers import packed_slots

_WITH_MANIFESTS: weakref.WeakSet[Any] = weakref.WeakSet()
PATCHES = Patches(
    when=lambda engine: _takes_part(engine),
    needs={
        "Engine": "_get_rank_zero_ckpt_name _get_mp_rank_zero_checkpoint_names "
        "_get_expert_ckpt_name _get_optimizer_ckpt_name _get_zero_param_shapes "
        "_copy_recovery_script _load_checkpoint _load_zero_checkpoint "
        "_commit_decoupled_checkpoint checkpoint_engine param_names mp_world_size"
    },
)


def join(engine: Any) -> None:
    """For the recipe, whose optimizer may be DeepSpeed's, and which has checksums of its own."""
    patching.install("the engine's set-up and checkpoints")
    _WITH_MANIFESTS.add(engine)


def _takes_part(engine: Any) -> bool:
    is_ours = isinstance(engine.basic_optimizer, QuantizedOptimizer)
    return is_ours or engine in _WITH_MANIFESTS or bool(packed_slots(engine.module))


def _bind(original: Method, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    call = inspect.signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    return call


@PATCHES.wraps("Engine.save_checkpoint")
def _save(original: Method, engine: Any, *args: Any, **kwargs: Any) -> Any:
    """DeepSpeed overwrites files in place, and a rank that fails leaves the others waiting."""
    parking.before_save(engine)
    if swapper := swapper_of(engine.optimizer):
        with failing_together():
            swapper.require_whole()
    call = _bind(original, engine, *args, **kwargs)
    with checkpoint_engine.files_of(engine, call.arguments), stamps.stamping(engine):
        return original(*call.args, **call.kwargs)


@PATCHES.wraps("Engine.load_checkpoint")
def _load(original: Method, engine: Any, *args: Any, **kwargs: Any) -> Any:
    """DeepSpeed copies partitions by position, without checking that they are this job's."""
    parking.before_load(engine)
    call = _bind(original, engine, *args, **kwargs)
    options, swapper = call.arguments, swapper_of(engine.optimizer)
    if not engine.load_universal_checkpoint():
        options["tag"] = _agree_on_tag(engine, Path(options["load_dir"]), options["tag"])
        if options["tag"] is not None:
            _agree_on_files(engine, Path(options["load_dir"], str(options["tag"])), options)
    if swapper:
        with failing_together():
            swapper.require_intact()
    try:
        with (
            checkpoint_engine.files_of(engine, options) if swapper else contextlib.nullcontext(),
            compat.loading_saved_masters(engine, options),
            compat.loading_under_ulysses(engine),
        ):
            path, client_state = original(*call.args, **call.kwargs)
    except CheckpointError as error:
        internals.recover_from_failed_load(engine)
        raise CheckpointError(
            f"cannot resume from {options['load_dir']} on rank {engine.global_rank}: {error}. "
            "DeepSpeed may have replaced the model's weights already, so load a checkpoint again "
            "before training."
        ) from error
    internals.renew_state_views(engine.optimizer)
    if client_state:
        client_state.pop(stamps.KEY, None)
    return path, client_state


@PATCHES.wraps("Engine._get_all_zero_checkpoint_names")
def _zero_file_names(
    original: Method, engine: Any, load_dir: Any, tag: Any, bf16_mode: bool
) -> Any:
    """Each rank would look for every rank's file, which node-local storage does not have."""
    is_rigid = engine.loaded_checkpoint_dp_world_size == engine.seq_dp_world_size
    if is_rigid and not engine.load_universal_checkpoint():
        return checkpoint_files.zero_file_names(engine, load_dir, tag, bf16_mode)
    return original(engine, load_dir, tag, bf16_mode)


def _agree_on_tag(engine: Any, load_dir: Path, tag: Any) -> Any:
    """Only rank 0 writes `latest`, so on node-local storage the other nodes have none."""
    if tag is not None:
        return tag
    with failing_together():
        try:
            tag = (load_dir / "latest").read_text(encoding="utf-8", errors="replace").strip()
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            raise CheckpointError(f"cannot read {load_dir / 'latest'}: {error.strerror}") from error
    tags = gather_objects(tag, near=engine.device)
    for rank, other in enumerate(tags):
        if other not in (None, tags[0]):
            raise CheckpointError(
                f"{load_dir / 'latest'} names {other!r} on rank {rank}, and "
                f"{tags[0] or 'nothing'!r} on rank 0. Pass the tag to load. Nothing was loaded."
            )
    return tags[0]


class _Origin(NamedTuple):
    """What shows which save a file is of."""

    path: Path
    save_id: str | None
    counter: str  # "global_steps" in a model's file, "step" in an optimizer's
    steps: int


def _agree_on_files(engine: Any, folder: Path, options: Mapping[str, Any]) -> None:
    own: list[_Origin] | str
    try:
        own = _check_own_files(engine, folder, options)
    except CheckpointError as error:
        own = str(error)
    except Exception as error:  # a file that is no checkpoint's can make the reading raise anything
        own = f"{folder} is not a checkpoint that DeepSpeed saved ({error!r})"
    reports = gather_objects(own, near=engine.device)
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            raise CheckpointError(f"{report}. Nothing was loaded (checked on rank {rank}).")
    origins = [origin for report in reports for origin in report]
    first_with: dict[str, _Origin] = {}
    for origin in origins:
        alike = first_with.setdefault(origin.counter, origin)
        if origin.save_id != origins[0].save_id:
            alike = origins[0]
        elif origin.save_id or origin.steps == alike.steps:
            continue
        raise CheckpointError(
            f"{origin.path} is of another save than {alike.path}. Nothing was loaded."
        )


def _check_own_files(engine: Any, folder: Path, options: Mapping[str, Any]) -> list[_Origin]:
    stage, module_only = int(engine.zero_optimization_stage()), options["load_module_only"]
    has_optimizer = engine.basic_optimizer is not None
    loads_state = has_optimizer and options["load_optimizer_states"] and not module_only

    def refuse(problem: str | None) -> None:
        if problem:
            raise CheckpointError(f"{folder} {problem}")

    path = checkpoint_files.model_file(engine, folder)
    other_path = checkpoint_files.first_model_file(folder, partitioned=stage != 3)
    if not path.exists() and other_path.exists():
        other = _read(engine, other_path)
        other_stage = (2 if stage == 3 else 3) * bool(other["param_shapes"])
        refuse(layout_check.other_partitioning(engine, other_stage, other["dp_world_size"]))
    reads_partitions = stage == 3 or (stage and has_optimizer and not module_only)
    if problem := layout_check.other_model_ranks(engine, _saved_model_ranks(engine, folder)):
        refuse(problem if reads_partitions or loads_state else None)
        return []  # DeepSpeed picks and merges the weights' files by rules of its own
    model = _read(engine, path, per_rank=stage == 3)
    if module_only and stage < 3:  # for which DeepSpeed takes a file that has little else
        model = {"global_steps": 0, "ds_config": {}, "optimizer": None, **model}
    if "num_experts" in model and "ds_config" not in model:  # 0.18 saves less of a model with MoE
        shapes = checkpoint_files.flat_shapes(engine) if stage else None
        model = {"ds_config": {}, "optimizer": None, "param_shapes": shapes, **model}
    if isinstance(model["ds_config"], str):  # 0.18 saves a path as it was given
        model = {**model, "ds_config": {}}
    origins = [_Origin(path, stamps.of(model).get("id"), "global_steps", model["global_steps"])]
    for path in checkpoint_files.expert_files(engine, folder, loads_state):
        if save_id := stamps.of(_read(engine, path)).get("id"):  # only the optimizer's has one
            origins.append(_Origin(path, save_id, "global_steps", model["global_steps"]))
    for path in checkpoint_files.layer_files(engine, folder):
        _require_sound(engine, path)

    is_elastic = stage < 3 and not loads_state and _is_elastic(model["ds_config"])
    if (reads_partitions and not is_elastic) or loads_state:
        saved_stage = 3 if stage == 3 else 2 * bool(model["param_shapes"])
        refuse(layout_check.other_partitioning(engine, saved_stage, model["dp_world_size"]))
    optimizer = model["optimizer"] or {}
    if loads_state and not stage:
        refuse(layout_check.other_groups(engine, model))
    elif reads_partitions and has_optimizer and not is_elastic:
        path = checkpoint_files.zero_file(engine, folder)
        content = _read(engine, path, per_rank=True)
        optimizer = content["optimizer_state_dict"]
        refuse(layout_check.other_experts(engine, content))
        refuse(layout_check.other_partitions(engine, model, optimizer))
        steps = [int(state["step"]) for state in _states(optimizer) if "step" in state]
        origins.append(_Origin(path, stamps.of(content).get("id"), "step", max(steps, default=0)))
    refuse(_other_optimizer(engine, folder, optimizer if loads_state else {}))
    return origins


def _saved_model_ranks(engine: Any, folder: Path) -> int:
    """From this rank's file, or else from rank 0's. The files are checked later."""
    partitioned = engine.zero_optimization_partition_weights()
    own = checkpoint_files.model_file(engine, folder)
    for path in (own, checkpoint_files.first_model_file(folder, partitioned)):
        with contextlib.suppress(Exception):  # a missing or damaged file may raise anything
            return int(checkpoint_engine.mapped(str(path), "cpu")["mp_world_size"])
    return int(engine.mp_world_size)


def _is_elastic(config: Mapping[str, Any]) -> bool:
    """DeepSpeed repartitions the master weights of such a checkpoint."""
    zero = config.get("zero_optimization")
    return isinstance(zero, Mapping) and bool(zero.get("elastic_checkpoint"))


def _states(saved: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Each master tensor's, from the state dict of an optimizer or of DeepSpeed's wrapper."""
    inner = saved.get("base_optimizer_state") or saved.get("optimizer_state_dict") or saved
    return list(inner.get("state", {}).values()) if isinstance(inner, Mapping) else []


def _other_optimizer(engine: Any, folder: Path, saved: Mapping[str, Any]) -> str | None:
    if not isinstance(engine.basic_optimizer, QuantizedOptimizer):
        if any(isinstance(value, Mapping) for state in _states(saved) for value in state.values()):
            return (
                f"holds quantized state, which {type(engine.basic_optimizer).__name__} cannot "
                "load. Restore optimizer.type and dsquant.optimizer, or run `dsquant convert "
                "--optimizer torch`"
            )
    elif (folder / copied_swap_folder.NAME).is_dir() and not swapper_of(engine.optimizer):
        return (
            f"is of DeepSpeed's own optimizer, and its {copied_swap_folder.NAME} holds the swap "
            'files. Resume from it with offload_optimizer.device "nvme"; what that job saves loads '
            "anywhere"
        )
    return None


def _require_sound(engine: Any, path: Path) -> None:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing")
    if damage := integrity.damage_in(path, tensors=engine not in _WITH_MANIFESTS):
        raise CheckpointError(damage)


def _read(engine: Any, path: Path, per_rank: bool = False) -> Any:
    """The file's content, with its tensors left on disk."""
    _require_sound(engine, path)
    try:
        content = checkpoint_engine.mapped(str(path), "cpu")
    except Exception as error:  # the legacy format has no checksums, and may raise anything
        raise CheckpointError(f"{path} is truncated or damaged ({error})") from error
    stamp = stamps.of(content)
    if stamp.get("version", 0) > stamps.VERSION:
        raise CheckpointError(f"{path} is of a newer format. Upgrade dsquant")
    if per_rank and stamp.get("rank", engine.global_rank) != engine.global_rank:
        raise CheckpointError(f"{path} holds what rank {stamp['rank']} saved")
    return content
