"""Which of a checkpoint's files a rank reads, and how its engine lays out what they hold."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from deepspeed.moe.layer import MoE
from deepspeed.utils import groups


def is_resharded(engine: Any) -> bool:
    """Whether DeepSpeed picks and merges the files by rules of its own."""
    return bool(engine.load_universal_checkpoint() or engine.mp_world_size > 1)


def model_file(engine: Any, folder: Path) -> Path:
    if not engine.zero_optimization_partition_weights():
        return folder / "mp_rank_00_model_states.pt"
    return folder / f"zero_pp_rank_{_rank(engine)}_mp_rank_00_model_states.pt"


def zero_file(engine: Any, folder: Path) -> Path:
    """Like DeepSpeed, this takes the name of the other 16-bit type if only that file exists."""
    usual = engine.bfloat16_enabled()
    paths = [
        Path(engine._get_rank_zero_ckpt_name(folder, "", 0, _rank(engine), bf16))
        for bf16 in (usual, not usual)
    ]
    return next(filter(Path.exists, paths), paths[0])


def _rank(engine: Any) -> int:
    return int(groups._get_sequence_data_parallel_rank())


def expert_files(engine: Any, folder: Path, with_optimizer: bool) -> Iterator[Path]:
    """Those of this rank's experts, in a model with DeepSpeed's MoE layers."""
    layers = [module for module in engine.module.modules() if isinstance(module, MoE)]
    for number, layer in enumerate(layers):
        first = groups._get_expert_parallel_rank(layer.expert_group_name) * layer.num_local_experts
        for expert in range(first, first + layer.num_local_experts):
            yield Path(engine._get_expert_ckpt_name(folder, number, expert, None))
    if layers and with_optimizer and not engine.zero_optimization():
        rank = groups._get_expert_parallel_rank(groups._get_max_expert_size_name())
        yield Path(engine._get_optimizer_ckpt_name(folder, "", rank))


def zero_file_names(engine: Any, load_dir: Any, tag: Any, bf16: bool) -> list[str] | None:
    """Every rank's, as DeepSpeed lists them, if this rank's exists. It opens no other."""
    ranks = engine.loaded_checkpoint_dp_world_size
    names: list[str] = engine._get_mp_rank_zero_checkpoint_names(load_dir, tag, 0, ranks, bf16)
    return names if Path(names[_rank(engine)]).exists() else None


def flat_shapes(engine: Any) -> list[dict[str, Any]]:
    """Under ZeRO, the parameters in each master tensor, in their order there."""
    return list(engine._get_zero_param_shapes())


def flat_paddings(engine: Any) -> list[list[int]] | None:
    """The gap after each of those, if this flavour of ZeRO can leave any."""
    return getattr(engine.optimizer, "round_robin_bit16_padding", None)


def stepped_shapes(engine: Any) -> list[dict[str, Any]]:
    """Without ZeRO, the parameters of each group. The 16-bit wrappers step copies of them."""
    wrapper = engine.optimizer
    lists = getattr(wrapper, "fp16_groups", None) or [g["params"] for g in wrapper.param_groups]
    return [
        {engine.param_names.get(p, f"#{n}"): tuple(p.shape) for n, p in enumerate(params)}
        for params in lists
    ]


def finish_save(engine: Any) -> None:
    """With checkpoint.writer.decoupled, `save_checkpoint` returns before the files are written."""
    if engine.checkpoint_engine.is_decoupled():
        engine._commit_decoupled_checkpoint()
