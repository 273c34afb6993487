"""A zero gradient for a parameter that a step did not use, in stage 3 of the old versions.

DeepSpeed 0.20.3 does this itself. Before it, the parameter keeps its last gradient.
"""

from typing import Any

import torch
from deepspeed import get_accelerator

from dsquant.deepspeed import compat, internals
from dsquant.deepspeed.patching import Method, Patches, overriding

PATCHES = Patches(
    when=internals.is_quantized,
    needs={
        "Stage3": "grad_partitions_flat_buffer norm_for_param_grads micro_step_id partition_grads "
        "get_param_id gradient_accumulation_dtype"
    },
)


@PATCHES.wraps("Stage3.step", exists=compat.is_old())
def _clear_after_step(original: Method, zero: Any, closure: Any = None) -> None:
    """Only a gradient in the first micro-batch would overwrite the last step's."""
    original(zero, closure)
    zero.grad_partitions_flat_buffer.zero_()


@PATCHES.wraps("Stage3.independent_gradient_partition_epilogue", exists=compat.is_old())
def _offload_the_unused(original: Method, zero: Any) -> None:
    """Only a gradient in the last micro-batch would send the sum to the offloaded master."""
    original(zero)
    if not (zero.offload_optimizer and compat.is_last_micro_batch(zero)):
        return
    sent = zero.norm_for_param_grads
    unused = [p for group in zero.fp16_groups for p in group if zero.get_param_id(p) not in sent]
    dtype, device = zero.gradient_accumulation_dtype, get_accelerator().current_device_name()
    with overriding(zero, micro_step_id=1):  # so that the zeros are added, and replace nothing
        for param in unused:
            zeros = torch.zeros(param.partition_numel(), dtype=dtype, device=device)
            zero.partition_grads([param], [zeros])
