"""ZeRO stage 3's one-pass step of offloaded master weights, which it keeps for its own CPU Adam.

The results are those of its three passes: scaling the gradient, the step, and the cast.
"""

import inspect
from typing import Any

import torch
from torch.optim import optimizer as torch_optimizer

from dsquant.deepspeed import internals
from dsquant.deepspeed.patching import Method, Patches
from dsquant.optim.base import QuantizedOptimizer
from dsquant.optim.step.copy_back import CopyBack, cast_and_upload

_HALVES = (torch.bfloat16, torch.float16)
PATCHES = Patches(
    when=lambda zero: zero.offload_optimizer and internals.is_quantized(zero),
    needs={"Stage3": "_combined_grad_scale _deferred_grad_scale _unflatten_partitioned_parameters"},
)


@PATCHES.wraps("Stage3._grad_scale_for_cpu_adam")
def _grad_scale(original: Method, zero: Any, sub_group_id: int, total_norm: Any) -> float | None:
    """The factor that the kernel is to apply. With None, DeepSpeed makes its three passes."""
    master = zero.fp32_partitioned_groups_flat[sub_group_id]
    if zero.torch_autocast_gradscaler or _runs_other_code(zero.optimizer):
        return None
    if master in getattr(zero.optimizer, "partitions", ()):  # Muon's update takes several passes
        return None
    if master.grad is None or master.dtype != torch.float32 or not master.is_cpu:
        return None
    return float(1.0 / zero._combined_grad_scale(total_norm))


def _runs_other_code(optimizer: QuantizedOptimizer[Any]) -> bool:
    """A hook or an overriding step may read the scaled gradient, or change the new weights."""
    hooks = (
        optimizer._optimizer_step_pre_hooks,
        optimizer._optimizer_step_post_hooks,
        torch_optimizer._global_optimizer_pre_hooks,
        torch_optimizer._global_optimizer_post_hooks,
    )
    # PyTorch and its schedulers wrap every step.
    overridden = inspect.unwrap(optimizer.step) is not inspect.unwrap(QuantizedOptimizer.step)
    return overridden or any(hooks)


@PATCHES.wraps("Stage3._can_copy_back_from_cpu_adam")
def _can_copy_back(original: Method, zero: Any, sub_group_id: int) -> bool:
    """DeepSpeed says yes for its own Adam only. Weights on NVMe have no flat tensor."""
    weights = zero.fp16_partitioned_groups_flat[sub_group_id]
    return weights is not None and weights.dtype in _HALVES


@PATCHES.wraps("Stage3._cpu_adam_step_and_copy_back")
def _step_and_copy_back(original: Method, zero: Any, sub_group_id: int, grad_scale: float) -> None:
    """DeepSpeed would call a method that only its own Adam has."""
    weights = zero.fp16_partitioned_groups_flat[sub_group_id].data
    _step(zero, sub_group_id, CopyBack(grad_scale, weights, zero.offload_optimizer_pin_memory))
    zero._unflatten_partitioned_parameters(sub_group_id)


@PATCHES.wraps("Stage3._optimizer_step")
def _step_without_copy(
    original: Method, zero: Any, sub_group_id: int, grad_scale: float | None = None
) -> None:
    """DeepSpeed would pass the factor to step(), which takes none."""
    if grad_scale is None:
        original(zero, sub_group_id)
    else:
        _step(zero, sub_group_id, CopyBack(grad_scale))


def _step(zero: Any, sub_group: int, copy_back: CopyBack) -> None:
    if zero._swappable_optimizer_subgroup(sub_group):
        # DeepSpeed would scale these gradients later, and they are dropped after the step.
        zero._deferred_grad_scale.pop(sub_group, None)
    zero.optimizer.copy_back = copy_back
    try:
        zero._optimizer_step(sub_group)
    finally:
        zero.optimizer.copy_back = None


@PATCHES.wraps("Stage3._copy_pinned_master_to_device")
def _upload(original: Method, zero: Any, dst: torch.Tensor, src: torch.Tensor) -> None:
    """Where the kernel wrote no copy, DeepSpeed would upload the float32 and cast it there."""
    cast_and_upload(dst, src, pinned=True)
