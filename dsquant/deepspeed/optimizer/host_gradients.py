"""Offload with 16-bit master weights, and with one copy of the gradients in host memory.

Under offload, ZeRO-3 sums the gradients in one host buffer, and then copies each sum to its
master's `.grad`, or through a swap file. The step can read the sums themselves.
"""

from itertools import pairwise
from typing import Any

import torch

from dsquant.deepspeed import compat, internals
from dsquant.deepspeed.patching import Method, Patches, overriding

_SUMS = "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition"
PATCHES = Patches(
    when=internals.is_quantized,
    needs={"Stage3": "__param_id_to_grad_partition master_weights_and_grads_dtype swap_optimizer"},
)


def sums_of(zero: Any, sub_group: int) -> list[torch.Tensor]:
    """One for each of the sub-group's parameters. There are none until ZeRO is set up."""
    sums = getattr(zero, _SUMS, None)
    return [sums[param.ds_id] for param in zero.fp16_groups[sub_group]] if sums else []


@PATCHES.wraps("deepspeed.runtime.base_optimizer.ZeROOptimizer._configure_master_weights")
def _allow_bf16_masters(original: Method, zero: Any, *args: Any, **kwargs: Any) -> Any:
    """DeepSpeed allows them only with its CPU Adam, or with its states in bf16 on the GPU."""
    unchecked = {key: None for key in kwargs if key.startswith("bf16") and "validator" in key}
    return original(zero, *args, **kwargs | unchecked)


def _has_16_bit_masters_on_host(zero: Any) -> bool:
    return bool(zero.offload_optimizer) and zero.master_weights_and_grads_dtype == torch.bfloat16


@PATCHES.wraps("Stage3.initialize_optimizer_states")
def _without_pinning(original: Method, zero: Any) -> None:
    """The `.grad`s that it makes are replaced below, and PyTorch never returns pinned memory."""
    is_replaced = zero.gradient_accumulation_dtype == torch.bfloat16
    is_replaced = is_replaced and _has_16_bit_masters_on_host(zero)
    with overriding(
        zero, offload_optimizer_pin_memory=zero.offload_optimizer_pin_memory and not is_replaced
    ):
        original(zero)


@PATCHES.wraps("Stage3._setup_for_real_optimizer")
def _share_the_sums(original: Method, zero: Any, **kwargs: Any) -> None:
    """DeepSpeed's copy to `.grad` then writes each sum over itself."""
    original(zero, **kwargs)
    if not _has_16_bit_masters_on_host(zero):
        return
    for sub_group, master in enumerate(zero.fp32_partitioned_groups_flat):
        sums = sums_of(zero, sub_group)
        is_one_run = all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in pairwise(sums))
        if (
            master.grad is not None
            and is_one_run
            and {each.dtype for each in sums} == {master.dtype}
        ):
            master.grad = sums[0].as_strided(master.shape, (1,))


@PATCHES.wraps("Stage3._record_grad_set", exists=not compat.is_old())
def _keep_what_is_set(original: Method, zero: Any, param: Any, value: torch.Tensor) -> None:
    """A setter writes the sum too, which DeepSpeed would zero if it had come from no backward."""
    original(zero, param, value)
    was_recorded = param.ds_id in zero._offload_grad_set_param_ids
    sub_group = zero.grad_position[zero.get_param_id(param)][0]
    if was_recorded and (
        _is_shared(zero, sub_group) or zero._swappable_optimizer_subgroup(sub_group)
    ):
        zero._offload_boundary_param_ids.add(param.ds_id)


def _is_shared(zero: Any, sub_group: int) -> bool:
    grad = zero.fp32_partitioned_groups_flat[sub_group].grad
    return grad is not None and grad.data_ptr() == sums_of(zero, sub_group)[0].data_ptr()
