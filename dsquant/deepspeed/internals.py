"""Reading an engine's private state, and DeepSpeed's private names that many modules use."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed import git_version_info
from deepspeed.runtime.fp16 import loss_scaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.runtime.zero.utils import ZERO_SUPPORTED_OPTIMIZERS
from deepspeed.utils import bwc
from deepspeed.utils.tensor_fragment import fragment_address

from dsquant.optim.base import QuantizedOptimizer


def is_joined(engine: Any) -> bool:
    """Whether the engine's job uses dsquant."""
    return "dsquant_model" in vars(engine)


def is_pipeline(engine: Any) -> bool:
    return isinstance(engine.dsquant_model, deepspeed.PipelineModule)


def autocasts_to_float16(engine: Any) -> bool:
    return bool(engine.torch_autocast_enabled() and engine.torch_autocast_dtype() == torch.float16)


def is_quantized(zero: Any) -> bool:
    """Whether a ZeRO optimizer steps one of ours."""
    return isinstance(zero.optimizer, QuantizedOptimizer)


def swapper_of(zero: Any) -> Any:
    """The `QuantizedSwapper` of a ZeRO optimizer, or None."""
    swapper = getattr(zero, "optimizer_swapper", None)
    return swapper if hasattr(swapper, "states") else None


def vouch_for(engine: Any, optimizer: torch.optim.Optimizer) -> None:
    """Spare the user the two flags that DeepSpeed asks of an optimizer that it does not know."""
    engine._config.zero_force_ds_cpu_optimizer = False
    if type(optimizer) not in ZERO_SUPPORTED_OPTIMIZERS:
        ZERO_SUPPORTED_OPTIMIZERS.append(type(optimizer))


def is_parallel(engine: Any) -> bool:
    """Whether the ranks may hold different parameters. Known once the model is set up."""
    return bool(engine.mp_world_size > 1 or engine.has_moe_layers)


def tensor_parallel_size(mpu: Any) -> int:
    if hasattr(mpu, "initialize_sequence_parallel"):  # Ulysses, whose ranks hold whole replicas
        return 1
    return int(bwc.bwc_tensor_model_parallel_world_size(mpu))


def tensor_parallel_group(mpu: Any) -> Any:
    return bwc.bwc_tensor_model_parallel_group(mpu)


def pipeline_stages(mpu: Any) -> int:
    return int(bwc.bwc_pipeline_parallel_world_size(mpu))


def is_partly_replicated(param: torch.Tensor) -> bool:
    """A fused weight of multi-query attention under AutoTP, as in GPTBigCode."""
    return hasattr(param, "_ds_replicated_kv_reducer")


def masters(engine: Any) -> Iterator[tuple[int, torch.Tensor, torch.Size]]:
    """The tensors that the optimizer will step, each with its group's number and its shape.

    A tensor that is on NVMe is empty.
    """
    wrapper = engine.optimizer
    if engine.zero_optimization_partition_weights():
        for sub_group, flat in enumerate(wrapper.fp32_partitioned_groups_flat):
            size = int(wrapper.fp16_partitioned_groups_flat_numel[sub_group])
            yield wrapper.sub_group_to_group_id[sub_group], flat, torch.Size([size])
    else:
        for number, group in enumerate(wrapper.param_groups):
            yield from ((number, p, p.shape) for p in group["params"] if _trains(engine, p))


def named_masters(engine: Any) -> Iterator[tuple[torch.Tensor, str]]:
    """Each tensor that the optimizer may step, with the name of the first parameter in it."""
    wrapper = engine.optimizer
    if hasattr(wrapper, "dp_process_group"):  # ZeRO, or BF16_Optimizer, which flattens too
        flats = [master for _, master, _ in masters(engine)]
        names = [next(iter(shapes)) for shapes in engine._get_zero_param_shapes()]
    else:
        flats = [param for group in wrapper.param_groups for param in group["params"]]
        names = [name for group in stepped_parameters(engine) for name in group]
    return zip(flats, names, strict=True)


def stepped_parameters(engine: Any) -> list[dict[str, torch.Tensor]]:
    """Without ZeRO, the parameters of each group. The 16-bit wrappers step copies of them."""
    wrapper = engine.optimizer
    lists = getattr(wrapper, "fp16_groups", None) or [g["params"] for g in wrapper.param_groups]
    return [
        {engine.param_names.get(param, f"#{n}"): param for n, param in enumerate(params)}
        for params in lists
    ]


def _trains(engine: Any, param: torch.Tensor) -> bool:
    return bool(param.requires_grad or engine.zero_optimization())


def partition(engine: Any) -> tuple[int, int]:
    """This rank's number among those that share out the state, and how many they are."""
    if not engine.zero_optimization():
        return 0, 1
    group = engine.optimizer.dp_process_group
    return deepspeed.comm.get_rank(group), deepspeed.comm.get_world_size(group)


def keeps_state_views(wrapper: Any) -> bool:
    return hasattr(wrapper, "_hp_optimizer_states_linked")


def forget_state_views(wrapper: Any) -> None:
    """Have stages 1 and 2 slice the state again, for safe_get and safe_set, after this step."""
    if keeps_state_views(wrapper):
        wrapper._hp_optimizer_states_linked = False


def renew_state_views(wrapper: Any) -> None:
    """As `forget_state_views`, but at once."""
    forget_state_views(wrapper)
    if keeps_state_views(wrapper) and any(wrapper.optimizer.state.values()):
        wrapper._lazy_init_hp_params_optimizer_state()


def recover_from_failed_load(engine: Any) -> None:
    """Stage 3 fills the groups for a load, and after an error would step and load them twice."""
    if engine.zero_optimization_partition_weights():
        engine.optimizer._clear_fp32_optimizer_param_groups()


def is_installed(builder: Any) -> bool:
    """Whether the op was compiled when DeepSpeed was installed."""
    return bool(git_version_info.installed_ops.get(builder.name))


def build_folder(builder: Any) -> Path:
    from torch.utils.cpp_extension import _get_build_directory

    return Path(_get_build_directory(builder.name, verbose=False))


def is_built(builder: Any) -> bool:
    return is_installed(builder) or (build_folder(builder) / f"{builder.name}.so").exists()


def checkpoint_classes() -> list[type]:
    """All that DeepSpeed's checkpoints hold beside tensors and plain values. None runs code."""
    scalers = [loss_scaler.LossScaler, loss_scaler.DynamicLossScaler]
    return [*scalers, ZeroStageEnum, fragment_address]


def no_loss_scaling() -> Any:
    return loss_scaler.LossScaler(1.0)


def slice_address(start: int, length: int) -> Any:
    """Where a parameter's piece lies in a partition, as ds_to_universal reads it."""
    return fragment_address(numel=length, start=start)
