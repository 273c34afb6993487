"""All that differs between the supported versions of DeepSpeed.

"Old" is before 0.20.3. Each workaround also does no harm in a release that has the fault fixed.
"""

import contextlib
import fcntl
import functools
import importlib.util
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import deepspeed
import torch
from packaging.version import Version

from dsquant.deepspeed.patching import Method, Patches, overriding
from dsquant.errors import UnsupportedError

OLDEST, NEWEST = "0.18.4", "0.20.3"  # tested, as is 0.19.6
PATCHES = Patches()
_SECTOR_BYTES = 512


def is_before(version: str) -> bool:
    return _release(deepspeed.__version__) < _release(version)


@functools.cache
def _release(version: str) -> tuple[int, ...]:
    return Version(version).release


def is_old() -> bool:
    return is_before("0.20.3")


def require_recent_version() -> None:
    if is_before(OLDEST):
        raise UnsupportedError(
            f"dsquant needs DeepSpeed {OLDEST} or newer, and {deepspeed.__version__} is installed. "
            f"Run: pip install 'deepspeed>={OLDEST}'"
        )


@functools.cache
def warn_if_untested() -> None:
    if _release(deepspeed.__version__) > _release(NEWEST):
        warnings.warn(
            f"dsquant was tested with DeepSpeed up to {NEWEST}, and {deepspeed.__version__} is "
            "installed. It checks the names that each feature needs, but not their behaviour.",
            stacklevel=1,
        )


def skip_shared_memory_op() -> None:
    """On CPUs, use gloo alone: the op takes a long build and leaves large files in /dev/shm."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def has_keep_in_fp32() -> bool:
    return importlib.util.find_spec("deepspeed.runtime.keep_in_fp32") is not None


def is_autoep_layer(module: torch.nn.Module) -> bool:
    if not importlib.util.find_spec("deepspeed.module_inject.auto_ep_layer"):
        return False
    from deepspeed.module_inject.auto_ep_layer import AutoEPMoELayer

    return isinstance(module, AutoEPMoELayer)


def refuse_replaced_experts(engine: Any, optimizer: torch.optim.Optimizer) -> None:
    """Old AutoEP leaves the experts that it has discarded in an optimizer, and not the new ones."""
    if not (is_old() and any(map(is_autoep_layer, engine.module.modules()))):
        return
    stepped = {param for group in optimizer.param_groups for param in group["params"]}
    trained = {param for param in engine.module.parameters() if param.requires_grad}
    if stepped - set(engine.module.parameters()) and trained - stepped:
        raise UnsupportedError(
            f"the optimizer holds the experts that AutoEP has replaced, so DeepSpeed "
            f"{deepspeed.__version__} would not train the new ones. Name the optimizer in the "
            "config and pass no model_parameters, or use DeepSpeed 0.20.3 or newer."
        )


def refuse_frozen_group(engine: Any, optimizer: torch.optim.Optimizer) -> None:
    """0.18's stage 3 leaves such a group out, and steps each later one with the wrong settings."""
    if not (is_before("0.19.6") and engine.zero_optimization_partition_weights()):
        return
    trains = [any(p.requires_grad for p in group["params"]) for group in optimizer.param_groups]
    for number, group in enumerate(optimizer.param_groups):
        if group["params"] and not trains[number] and any(trains[number:]):
            raise UnsupportedError(
                f"all of group {number} is frozen, so DeepSpeed {deepspeed.__version__} would give "
                "its settings to the next one. Give the optimizer only the parameters that train."
            )


def model_rank(engine: Any) -> int:
    """The "mp_rank" in the names of this rank's files. In 0.18, Ulysses' ranks have one too."""
    if hasattr(engine, "checkpoint_mp_rank"):
        return int(engine.checkpoint_mp_rank)
    return 0 if engine.mpu is None else int(engine.mpu.get_model_parallel_rank())


def refuse_mics(config: Mapping[str, Any]) -> None:
    """Old versions' MiCS partitions by a smaller group than the `ds_process_group` that we read."""
    zero = config.get("zero_optimization")
    if is_old() and isinstance(zero, Mapping) and int(zero.get("mics_shard_size", -1)) > 0:
        raise UnsupportedError(
            "dsquant cannot partition as zero_optimization.mics_shard_size asks. Remove it."
        )


def refusals(engine: Any) -> Iterator[str]:
    if not (is_before("0.19.6") and engine.bfloat16_enabled()):
        return
    stage, name = engine.zero_optimization_stage(), f"DeepSpeed {deepspeed.__version__}"
    if stage == 0:  # DeepSpeed#7786
        yield (
            f"With bf16 and without ZeRO, {name} does not restore the optimizer's state from a "
            "checkpoint. Use ZeRO stage 1, or DeepSpeed 0.19.6 or newer."
        )
    elif (
        stage == 1 and engine.get_data_types()[1] == torch.float32 and not engine.zero_cpu_offload()
    ):
        yield (
            f'With bf16 and a grad_accum_dtype of "fp32", {name} does not apply stage 1. Use stage '
            "2, or DeepSpeed 0.19.6 or newer."
        )


@PATCHES.wraps("Init._allgather_params_coalesced", exists=is_old())
def _gather_in_turn(
    original: Method, init: Any, param_list: Any, *args: Any, **kwargs: Any
) -> None:
    """It waits only for the last all-gather. Over gloo, an earlier one may not have ended then."""
    in_order = torch.distributed.get_backend(init.ds_process_group) == "nccl"
    for params in [param_list] if in_order else ([param] for param in param_list):
        original(init, params, *args, **kwargs)


def zero_the_padding(zero: Any) -> None:
    """Old stage 3 leaves it uninitialized, and L2 decay would carry it into a block's scale."""
    for param in (param for group in zero.fp16_groups for param in group) if is_old() else ():
        if param.ds_tensor.dim():  # and not on NVMe, where our swapper clears it
            param.ds_tensor.data[padding_start(param) :] = 0


def padding_start(param: Any) -> int:
    """In this rank's partition. It is at or past the end if there is no padding."""
    start = deepspeed.comm.get_rank(param.ds_process_group) * param.ds_tensor.ds_numel
    return int(max(param.ds_numel - start, 0))


def is_last_micro_batch(zero: Any) -> bool:
    boundary = zero.is_gradient_accumulation_boundary  # a flag in 0.18, and later a method
    return bool(boundary() if callable(boundary) else boundary)


def check_gradients(engine: Any) -> None:
    """Old ZeRO skips a step whose gradients are not finite only in fp16, or if it is told to."""
    if is_old() and engine.zero_optimization() and not engine.fp16_enabled():
        if engine.zero_optimization_partition_weights():
            engine.optimizer.check_overflow()
        else:
            engine.optimizer.check_grad_overflow = True


@contextlib.contextmanager
def loading_saved_masters(engine: Any, options: Mapping[str, Any]) -> Iterator[None]:
    """Around `load_checkpoint`, for a load without the optimizer's state.

    Old stage 3 then takes the weights of the latest tag, whichever was asked for (DeepSpeed#8499),
    or with load_module_only keeps its own. This loads the tag's master weights, as 0.20.3 does.
    """
    is_whole = options["load_optimizer_states"] and not options["load_module_only"]
    steps = engine.zero_optimization_partition_weights() and engine.basic_optimizer is not None
    if not is_old() or is_whole or not steps or engine.zero_nvme_offload_optimizer():
        yield
        return
    load_model_file, place = engine._load_checkpoint, (options["load_dir"], options["tag"])
    load_masters = functools.cache(lambda: engine._load_zero_checkpoint(*place, False))

    def without_merging(*args: Any, **kwargs: Any) -> Any:
        return load_model_file(*args, **kwargs | {"load_optimizer_states": True})

    with (
        overriding(engine, _load_checkpoint=without_merging),
        overriding(engine.optimizer, _restore_from_bit16_weights=load_masters),
    ):
        yield


@contextlib.contextmanager
def loading_under_ulysses(engine: Any) -> Iterator[None]:
    """Around `load_checkpoint`. 0.18 would pick among the model's files by the sequence's rank."""
    if engine.mp_world_size > 1 or not model_rank(engine):
        yield
        return
    load_model_file = engine._load_checkpoint

    def without_mpu(*args: Any, **kwargs: Any) -> Any:
        with overriding(engine, mpu=None):
            return load_model_file(*args, **kwargs)

    with overriding(engine, _load_checkpoint=without_mpu):
        yield


# Offload to NVMe


def can_fast_init() -> bool:
    """Old versions read a partition of unaligned length into a buffer that is too short."""
    return not is_old()


def needs_staging(buffer: torch.Tensor) -> bool:
    """The old op gives a pinned buffer to the kernel at any address, and ignores the error."""
    return is_old() and buffer.is_cpu and buffer.data_ptr() % _SECTOR_BYTES != 0


def allow_swapping_on_cpus() -> None:
    """0.18 asserts that swap buffers are pinned, which the CPU accelerator cannot do."""
    accelerator = deepspeed.get_accelerator()
    if is_before("0.19.6") and accelerator.device_name() == "cpu":
        accelerator.is_pinned = lambda tensor: True  # the op copies through a locked buffer


def close_leaked_files(paths: set[str]) -> None:
    """0.18's op never closes a file after a transfer (DeepSpeed#8075), until none can be opened."""
    if not is_before("0.19.6"):
        return
    paths = set(map(os.path.realpath, paths))
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            is_the_ops = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT
            if is_the_ops and os.readlink(f"/proc/self/fd/{descriptor}") in paths:
                os.close(descriptor)


class PipelinedAccess:
    """What `safe_get_*` and `safe_set_*` call, and the old pipelined swapper lacks."""

    def release_swap_buffers(self: Any, parameter: Any) -> None:
        if read := self.swap_ops["sync_swap_in"]:
            self.swap_buffer_manager.free(read.allocated_buffers)
            self.swap_ops["sync_swap_in"] = None

    def writeback_optimizer_state_and_gradients(
        self: Any, parameter: Any, write_opt_state: bool, write_gradients: bool
    ) -> None:
        info = self._get_param_swap_info(parameter)
        if write_opt_state:
            self.aio_handle.async_pwrite(info.tensors[0].swap_tensor, info.tensors[0].swap_path)
        self.aio_handle.wait()
        PipelinedAccess.release_swap_buffers(self, parameter)
