"""Which of a checkpoint's files a rank reads, and how its engine lays out what they hold."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import deepspeed
from deepspeed.moe.layer import MoE
from deepspeed.utils import groups

from dsquant.deepspeed import compat, internals


def model_file(engine: Any, folder: Path) -> Path:
    if engine.zero_optimization_partition_weights():
        name = f"zero_pp_rank_{_rank(engine)}_mp_rank_{compat.model_rank(engine):02d}"
    else:
        name = f"mp_rank_{compat.model_rank(engine) if engine.mp_world_size > 1 else 0:02d}"
    return folder / f"{name}_model_states.pt"


def first_model_file(folder: Path, partitioned: bool) -> Path:
    """Rank 0's, of a save by stage 3 or by another stage."""
    return folder / f"{'zero_pp_rank_0_' if partitioned else ''}mp_rank_00_model_states.pt"


def zero_file(engine: Any, folder: Path) -> Path:
    """Like DeepSpeed, this takes the name of the other 16-bit type if only that file exists."""
    usual, model_rank = engine.bfloat16_enabled(), compat.model_rank(engine)
    paths = [
        Path(engine._get_rank_zero_ckpt_name(folder, "", model_rank, _rank(engine), bf16))
        for bf16 in (usual, not usual)
    ]
    return next(filter(Path.exists, paths), paths[0])


def _rank(engine: Any) -> int:
    return int(groups._get_sequence_data_parallel_rank())


def expert_files(engine: Any, folder: Path, with_optimizer: bool) -> Iterator[Path]:
    """Those of this rank's experts. Stage 3 keeps experts in its partitions instead."""
    if not engine.has_moe_layers or engine.zero_optimization_partition_weights():
        return
    mpu = engine.mpu if compat.model_rank(engine) else None
    for number, (layer, group) in enumerate(_expert_layers(engine)):
        first = groups._get_expert_parallel_rank(group) * layer.num_local_experts
        for expert in range(first, first + layer.num_local_experts):
            yield Path(engine._get_expert_ckpt_name(folder, number, expert, None, mpu))
    if with_optimizer and not engine.zero_optimization():
        rank = groups._get_expert_parallel_rank(groups._get_max_expert_size_name())
        yield Path(engine._get_optimizer_ckpt_name(folder, "", rank))


def _expert_layers(engine: Any) -> Iterator[tuple[Any, str]]:
    """Each with the name of its expert-parallel group."""
    for module in engine.module.modules():
        if isinstance(module, MoE):
            yield module, module.expert_group_name
        elif compat.is_autoep_layer(module):
            yield module, module.ep_group_name


def expert_places(engine: Any) -> dict[str, list[int]]:
    """For each expert-parallel group: which experts this rank has, and which partition of them."""
    return {
        name: [groups._get_expert_parallel_rank(name), groups._get_expert_data_parallel_rank(name)]
        for _, name in (_expert_layers(engine) if engine.has_moe_layers else ())
    }


def layer_files(engine: Any, folder: Path) -> Iterator[Path]:
    """Those of this rank's layers in a pipeline. One with experts is saved as any other model."""
    model = engine.module
    if not isinstance(model, deepspeed.PipelineModule) or engine.has_moe_layers:
        return
    for phase in range(len(getattr(model, "phase_funcs", ()))) or [None]:
        if phase is not None:  # DualPipeV, which gives each rank two stages
            model.activate_phase(phase)
        for number, layer in enumerate(model.forward_funcs):
            if hasattr(layer, "state_dict"):
                yield Path(model.ckpt_layer_path(str(folder), number))


def zero_file_names(engine: Any, load_dir: Any, tag: Any, bf16: bool) -> list[str] | None:
    """Every rank's, as DeepSpeed lists them, if this rank's exists. It opens no other."""
    place = load_dir, tag, compat.model_rank(engine), engine.loaded_checkpoint_dp_world_size
    names: list[str] = engine._get_mp_rank_zero_checkpoint_names(*place, bf16)
    return names if Path(names[_rank(engine)]).exists() else None


def flat_shapes(engine: Any) -> list[dict[str, Any]]:
    """Under ZeRO, the parameters in each master tensor, in their order there."""
    return list(engine._get_zero_param_shapes())


def flat_paddings(engine: Any) -> list[list[int]] | None:
    """The gap after each of those, if this flavour of ZeRO can leave any."""
    return getattr(engine.optimizer, "round_robin_bit16_padding", None)


def stepped_shapes(engine: Any) -> list[dict[str, Any]]:
    """Without ZeRO, the parameters of each group."""
    lists = internals.stepped_parameters(engine)
    return [{name: tuple(param.shape) for name, param in params.items()} for params in lists]


def finish_save(engine: Any) -> None:
    """With checkpoint.writer.decoupled, `save_checkpoint` returns before the files are written."""
    if engine.checkpoint_engine.is_decoupled():
        engine._commit_decoupled_checkpoint()
