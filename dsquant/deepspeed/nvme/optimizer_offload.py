"""ZeRO stage 3 with a dsquant optimizer on NVMe: its swapper, its accessors and its state dict.

The state dict is that of any other stage 3 job. DeepSpeed's own way is to copy the swap folder,
which leaves out step counts, the loss scale and the sub-groups that are too small to swap.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from deepspeed.checkpoint.constants import FP32_FLAT_GROUPS as MASTERS
from deepspeed.runtime.zero import stage3

from dsquant.deepspeed import compat
from dsquant.deepspeed.internals import is_quantized, swapper_of
from dsquant.deepspeed.nvme import optimizer_swappers
from dsquant.deepspeed.optimizer.host_gradients import sums_of
from dsquant.deepspeed.patching import Method, Patches, overriding
from dsquant.errors import CheckpointError
from dsquant.utils.ranks import failing_together

_SWAPPED_TENSOR = "deepspeed.runtime.swap_tensor.optimizer_utils.SwapTensorContext"
PATCHES = Patches(
    when=swapper_of,
    needs={
        "Stage3": "_writeback_swap_state _swappable_optimizer_subgroup params_in_nvme_and_cpu "
        "_set_fp32_optimizer_param_groups _reassign_or_swap_out_partitioned_parameters "
        "swap_optimizer",
        "OptimizerSwapper": "_get_param_swap_info _get_state_tensors _io_aligned_numel "
        "_swap_out_unpinned_tensors swap_in_optimizer_state "
        "swap_out_optimizer_state swap_out_gradients writeback_optimizer_state_and_gradients "
        "release_swap_buffers",
    },
)


def _is_16_bit(swapped: Any) -> bool:
    return bool(swapped.compute_tensor.dtype == torch.bfloat16)


@PATCHES.wraps("Stage3._configure_tensor_swapping", when=is_quantized)
def _make_swapper(original: Method, zero: Any, *args: Any, **kwargs: Any) -> None:
    """DeepSpeed's swappers give every state the size and the dtype of its master tensor."""
    zero.offload_optimizer_fast_init &= compat.can_fast_init()
    with overriding(
        stage3,
        PartitionedOptimizerSwapper=optimizer_swappers.Partitioned,
        PipelinedOptimizerSwapper=optimizer_swappers.Pipelined,
    ):
        original(zero, *args, **kwargs)
    assert swapper_of(zero), "DeepSpeed has made another kind of swapper"


@PATCHES.wraps(f"{_SWAPPED_TENSOR}.release_memory", when=_is_16_bit)
def _keep_dtype(original: Method, swapped: Any) -> None:
    """DeepSpeed leaves an empty float32 tensor, and then asks for a buffer of that dtype."""
    master, dtype = swapped.compute_tensor, swapped.compute_tensor.dtype
    original(swapped)
    master.data = torch.empty(0, dtype=dtype)


def _swaps_anything(zero: Any) -> bool:
    """DeepSpeed's loader also fails on weights that are on NVMe without their optimizer."""
    swaps = zero.swap_optimizer or zero.params_in_nvme_and_cpu
    return bool(swaps) and is_quantized(zero)


@PATCHES.wraps("Stage3._create_fp32_partitions")
def _create_masters(original: Method, zero: Any, **kwargs: Any) -> None:
    """This writes the first swap files, and one rank's disk may be full."""
    with failing_together():
        original(zero, **kwargs)


@PATCHES.wraps("Stage3.step")
def _step(original: Method, zero: Any, *args: Any, **kwargs: Any) -> Any:
    """A rank whose swap file fails would leave the others waiting."""
    with zero.optimizer_swapper.stepping(zero.dp_process_group):
        return original(zero, *args, **kwargs)


@PATCHES.wraps("Stage3.get_full_hp_param", "Stage3.get_fp32_grad_for_param")
def _get_whole(original: Method, zero: Any, param: Any, *args: Any, **kwargs: Any) -> Any:
    """A rank that cannot read its part would leave the others waiting in the all-gather."""
    if not param.requires_grad:  # for which there is none
        return original(zero, param, *args, **kwargs)
    with zero.optimizer_swapper.agreeing(param.ds_process_group):
        return original(zero, param, *args, **kwargs)


@PATCHES.wraps("Stage3._post_step", "Stage3._fp32_state_allgather")
def _agree_first(original: Method, zero: Any, *args: Any) -> Any:
    """For the methods that make the first collective after the swap files were used."""
    zero.optimizer_swapper.agree()
    return original(zero, *args)


@PATCHES.wraps("Stage3._get_fp32_opt_state_partition", "Stage3._get_fp32_grad_state_partition")
def _get_partition(
    original: Method, zero: Any, param: Any, release_swap_buffers: bool, *args: Any, **kwargs: Any
) -> tuple[torch.Tensor, int]:
    """The getters would return a view of a buffer that the next sub-group overwrites."""
    part, sub_group = original(zero, param, release_swap_buffers, *args, **kwargs)
    return part.detach().clone() if release_swap_buffers else part, sub_group


@PATCHES.wraps("Stage3._optimizer_states_and_gradient_swap_in")
def _swap_in(original: Method, zero: Any, sub_group_id: int, timer_names: Any = None) -> None:
    """Only the getters and setters pass no timers. They must not read the next sub-group ahead."""
    if timer_names is None:
        master = zero.fp32_partitioned_groups_flat[sub_group_id]
        zero.optimizer_swapper.swap_in_optimizer_state(master)
    else:
        original(zero, sub_group_id, timer_names)
    for piece, summed in _gradient_pieces(zero, sub_group_id):
        piece.copy_(summed)


@PATCHES.wraps("Stage3._writeback_swap_state")
def _write_back(
    original: Method, zero: Any, sub_group_id: int, write_opt_state: bool, write_gradients: bool
) -> None:
    """A gradient that a setter has changed goes back into the sums."""
    for piece, summed in _gradient_pieces(zero, sub_group_id) if write_gradients else ():
        summed.copy_(piece)
    original(zero, sub_group_id, write_opt_state, write_gradients=False)


def _gradient_pieces(zero: Any, sub_group: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    master, sums = zero.fp32_partitioned_groups_flat[sub_group], sums_of(zero, sub_group)
    pieces = zero.optimizer_swapper.gradient_of(master, sums) if sums else []
    return list(zip(pieces, sums, strict=True))


@PATCHES.wraps("Stage3._optimizer_states_and_gradient_swap_out")
def _swap_out(original: Method, zero: Any, sub_group_id: int, timer_names: Any = None) -> None:
    """Only the setters pass no timers. They would leave a write in flight."""
    if timer_names is None:
        zero._writeback_swap_state(sub_group_id, write_opt_state=True, write_gradients=False)
    else:
        original(zero, sub_group_id, timer_names)


@PATCHES.wraps("Stage3._rigid_state_dict")
def _state_dict(original: Method, zero: Any) -> Any:
    """DeepSpeed would save empty tensors for all that is on NVMe."""
    swapper = zero.optimizer_swapper
    swapper.require_whole()
    with contextlib.ExitStack() as stack:
        for master in filter(swapper.holds, zero.fp32_partitioned_groups_flat):
            stack.enter_context(swapper.mapped(master))
        state_dict = original(zero)
        return {**state_dict, MASTERS: [master.detach() for master in state_dict[MASTERS]]}


@PATCHES.wraps("Stage3._rigid_load_state_dict", when=_swaps_anything)
def _load_state_dict(
    original: Method,
    zero: Any,
    state_dict: Any,
    load_optimizer_states: bool = True,
    load_from_fp32_weights: bool = True,
) -> None:
    """One sub-group at a time, so that it takes no more memory than a step."""
    sizes = [int(size) for size in zero.fp16_partitioned_groups_flat_numel]
    saved_sizes = [values.numel() for values in state_dict[MASTERS]]
    if saved_sizes != sizes:
        raise CheckpointError(
            f"the checkpoint has sub-groups of {saved_sizes} elements, and this job {sizes}; "
            "`dsquant convert` fits a checkpoint to another sub_group_size"
        )
    experts = state_dict.get("ds_zero_partition_groups")
    if experts is not None and experts != zero._zero3_partition_group_metadata():
        raise CheckpointError("the checkpoint places its experts otherwise than this job")
    for sub_group, values in enumerate(state_dict[MASTERS]):
        with _replacing(zero, sub_group, values.detach()):
            if load_optimizer_states:
                _load_state(zero, sub_group, state_dict["optimizer_state_dict"])
            if load_from_fp32_weights:
                zero._reassign_or_swap_out_partitioned_parameters(sub_group)
    if load_optimizer_states:
        for key in ("loss_scaler", "dynamic_loss_scale", "overflow"):
            setattr(zero, key, state_dict[key])
    if not load_from_fp32_weights:
        zero.refresh_fp32_params()


@contextlib.contextmanager
def _replacing(zero: Any, sub_group: int, values: torch.Tensor) -> Iterator[None]:
    master = zero.fp32_partitioned_groups_flat[sub_group]
    if zero._swappable_optimizer_subgroup(sub_group):
        with zero.optimizer_swapper.replacing(master, values):
            yield
    else:
        master.data.copy_(values)
        yield


def _load_state(zero: Any, sub_group: int, saved: Any) -> None:
    optimizer, master = zero.optimizer, zero.fp32_partitioned_groups_flat[sub_group]
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    other_keys = {*keys[:sub_group], *keys[sub_group + 1 :]}
    states = {key: state for key, state in saved["state"].items() if key not in other_keys}
    before = dict(optimizer.state)
    zero._set_fp32_optimizer_param_groups()
    try:
        optimizer.load_state_dict({**saved, "state": states})
    finally:
        zero._clear_fp32_optimizer_param_groups()
    loaded = optimizer.state.pop(master, {})
    optimizer.state.update(before)
    optimizer.state[master] = loaded
