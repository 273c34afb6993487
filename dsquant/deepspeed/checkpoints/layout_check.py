"""Whether a checkpoint's partitions are laid out as an engine's.

DeepSpeed copies them by position, so another order of the same size would scramble the weights.
Each function gives what is wrong, as the rest of a sentence that starts with the checkpoint.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from dsquant.deepspeed import internals
from dsquant.deepspeed.checkpoints import checkpoint_files, stamps

Shapes = Sequence[Mapping[str, Any]]

_CONVERT = "`dsquant convert` makes a checkpoint for another layout"
_PADDINGS = "param_alignment_paddings"
# The keys of zero_optimization that move parameters, with their defaults.
_KEYS_BELOW_STAGE_3 = {"round_robin_gradients": False, "parameter_alignment": False}
_KEYS_OF_STAGE_3 = {"sub_group_size": 10**9}


def other_model_ranks(engine: Any, saved_ranks: int) -> str | None:
    if saved_ranks == engine.mp_world_size:
        return None
    return (
        f"has the model on {saved_ranks} tensor- or pipeline-parallel rank(s), and this run on "
        f"{engine.mp_world_size}. Restore tensor_parallel.autotp_size, the mpu or the number of "
        "stages; the optimizer's state is not resharded over them"
    )


def other_experts(engine: Any, zero_file: Mapping[str, Any]) -> str | None:
    """The same shapes can hide other experts, or another partition of them."""
    saved, ours = stamps.of(zero_file).get("experts"), checkpoint_files.expert_places(engine)
    if saved in (None, ours):
        return None
    return (
        f"has other experts on this rank: its expert-parallel and data-parallel ranks were {saved} "
        f"and are {ours}. Restore the expert-parallel size and use_data_before_expert_parallelism"
    )


def other_partitioning(engine: Any, saved_stage: int, saved_ranks: int | None) -> str | None:
    stage, ranks = int(engine.zero_optimization_stage()), engine.seq_dp_world_size
    saved, ours = _describe(saved_stage, saved_ranks or ranks), _describe(stage, ranks)
    if saved == ours:
        return None
    key = "the number of ranks" if saved[:6] == ours[:6] else "zero_optimization.stage"
    return f"was saved by {saved}, and this run is {ours}. Restore {key}{_or_convert(engine)}"


def _or_convert(engine: Any) -> str:
    return "" if internals.is_parallel(engine) else f"; {_CONVERT}"


def _describe(stage: int, ranks: int) -> str:
    return f"ZeRO-{3 if stage == 3 else '1 or 2'} on {ranks} rank(s)" if stage else "ZeRO-0"


def other_groups(engine: Any, model: Mapping[str, Any]) -> str | None:
    """Without ZeRO. The optimizer's state is matched to the parameters by position too."""
    if (saved := stamps.of(model).get("groups")) is None:
        return None
    difference = _first_difference(engine, model, saved, checkpoint_files.stepped_shapes(engine))
    return difference and _blame_parameters(difference)


def other_partitions(engine: Any, model: Mapping[str, Any], zero: Mapping[str, Any]) -> str | None:
    """`model` is the content of the model's file, and `zero` the state of ZeRO's optimizer."""
    saved, ours = model["param_shapes"], checkpoint_files.flat_shapes(engine)
    difference = _first_difference(engine, model, saved, ours) or _other_paddings(engine, zero)
    if not difference:
        return None
    if changes := _changed_keys(engine, model["ds_config"]):
        return (
            f"was saved with {changes}, so {difference}. Restore the setting{_or_convert(engine)}"
        )
    if engine.mp_world_size > 1 and not stamps.of(model):
        return (
            f"was saved without dsquant, which partitions replicas and shards apart: {difference}. "
            "Start from its weights, with load_module_only=True below stage 3"
        )
    return _blame_parameters(difference)


def _blame_parameters(difference: str) -> str:
    return (
        f"does not fit this optimizer: {difference}. The trained parameters, their order and their "
        "groups must stay; the groups follow optimizer.params.groups, and dsquant.optimizer's "
        "float32 and no_decay_split"
    )


def _first_difference(
    engine: Any, model: Mapping[str, Any], saved: Shapes, ours: Shapes
) -> str | None:
    """A parameter may have a new name, as under a wrapper, unless that is another's old one."""
    known_there = {*(model["module"] or ()), *(name for flat in saved for name in flat)}
    known_here = set(engine.param_names.values())
    absent: Mapping[str, Any] = {}
    for number, (old, new) in enumerate(itertools.zip_longest(saved, ours, fillvalue=absent)):
        for there, here in itertools.zip_longest(old, new):
            moved = there != here and (there in known_here or here in known_there)
            if moved or there is None or here is None or tuple(old[there]) != tuple(new[here]):
                found, wanted = _entry(there, old), _entry(here, new)
                return f"its group or sub-group {number} has {found} where this run's has {wanted}"
    return None


def _entry(name: str | None, shapes: Mapping[str, Any]) -> str:
    return "nothing" if name is None else f"{name} {list(shapes[name])}"


def _other_paddings(engine: Any, zero: Mapping[str, Any]) -> str | None:
    saved, ours = zero.get(_PADDINGS), checkpoint_files.flat_paddings(engine)
    if saved == ours or not any(map(any, [*(saved or ()), *(ours or ())])):
        return None
    return "its parameters have other gaps between them"


def _changed_keys(engine: Any, saved: Mapping[str, Any]) -> str:
    def settings(config: Mapping[str, Any]) -> dict[str, Any]:
        zero = config.get("zero_optimization")
        given = zero if isinstance(zero, Mapping) else {}
        if engine.zero_optimization_partition_weights():
            return {f"zero_optimization.{k}": given.get(k, v) for k, v in _KEYS_OF_STAGE_3.items()}
        found = {f"zero_optimization.{k}": given.get(k, v) for k, v in _KEYS_BELOW_STAGE_3.items()}
        if any(found.values()):
            # These choose the elements' size, and BF16_Optimizer, which ignores the two above.
            found["zero_optimization.stage"] = given.get("stage")
            found["zero_optimization.offload_optimizer"] = given.get("offload_optimizer")
            found |= {key: config.get(key) for key in ("data_types", "bf16", "fp16")}
        return found

    old, new = settings(saved), settings(engine.config)
    changed = [key for key in old if key in new and old[key] != new[key]]
    return ", ".join(f"{key} {old[key]} (this run has {new[key]})" for key in changed)
