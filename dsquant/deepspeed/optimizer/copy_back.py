"""ZeRO stage 3's one-pass step of offloaded master weights, which it keeps for its own CPU Adam.

The results are those of its three passes: scaling the gradient, the step, and the cast.
"""

import inspect
from typing import Any

import torch
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from torch.optim import optimizer as torch_optimizer

from dsquant.deepspeed.patching import Method, route
from dsquant.optim.base import QuantizedOptimizer
from dsquant.optim.step.copy_back import CopyBack, cast_and_upload

_HALVES = (torch.bfloat16, torch.float16)


def install() -> None:
    _wrap("_grad_scale_for_cpu_adam", _grad_scale)
    _wrap("_can_copy_back_from_cpu_adam", _can_copy_back)
    _wrap("_cpu_adam_step_and_copy_back", _step_and_copy_back)
    _wrap("_optimizer_step", _step_without_copy)
    _wrap("_copy_pinned_master_to_device", _upload)


def _wrap(name: str, wrapper: Method) -> None:
    def method(original: Method, zero: Any, *args: Any, **kwargs: Any) -> Any:
        if zero.offload_optimizer and isinstance(zero.optimizer, QuantizedOptimizer):
            return wrapper(original, zero, *args, **kwargs)
        return original(zero, *args, **kwargs)

    route(DeepSpeedZeroOptimizer_Stage3, name, method)


def _grad_scale(original: Method, zero: Any, sub_group: int, total_norm: Any) -> float | None:
    """The factor that the kernel is to apply. With None, DeepSpeed makes its three passes."""
    master = zero.fp32_partitioned_groups_flat[sub_group]
    if zero.torch_autocast_gradscaler or _runs_other_code(zero.optimizer):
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


def _can_copy_back(original: Method, zero: Any, sub_group: int) -> bool:
    """Weights that are on NVMe have no flat tensor."""
    weights = zero.fp16_partitioned_groups_flat[sub_group]
    return weights is not None and weights.dtype in _HALVES


def _step_and_copy_back(original: Method, zero: Any, sub_group: int, grad_scale: float) -> None:
    weights = zero.fp16_partitioned_groups_flat[sub_group].data
    _step(zero, sub_group, CopyBack(grad_scale, weights, zero.offload_optimizer_pin_memory))
    zero._unflatten_partitioned_parameters(sub_group)


def _step_without_copy(
    original: Method, zero: Any, sub_group: int, grad_scale: float | None = None
) -> None:
    """DeepSpeed would pass the factor to step(), which takes none."""
    if grad_scale is None:
        original(zero, sub_group)
    else:
        _step(zero, sub_group, CopyBack(grad_scale))


def _step(zero: Any, sub_group: int, copy_back: CopyBack) -> None:
    if zero._swappable_optimizer_subgroup(sub_group):
        # DeepSpeed would scale these gradients later, and they are dropped after the step.
        zero._deferred_grad_scale.pop(sub_group, None)
    zero.optimizer.copy_back = copy_back
    try:
        zero._optimizer_step(sub_group)
    finally:
        zero.optimizer.copy_back = None


def _upload(original: Method, zero: Any, weights: torch.Tensor, master: torch.Tensor) -> None:
    """Where the kernel wrote no copy, DeepSpeed would upload the float32 and cast it there."""
    cast_and_upload(weights, master, pinned=True)
