"""DeepSpeed's parameter swapper, with a folder of its own, checked I/O and enough buffers."""

import contextlib
import os
import shutil
import types
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from deepspeed import get_accelerator
from deepspeed.runtime.swap_tensor.partitioned_param_swapper import (
    AsyncPartitionedParameterSwapper,
)
from deepspeed.runtime.zero import partition_parameters

from dsquant.deepspeed import compat
from dsquant.deepspeed.nvme import aio, swap_checksums
from dsquant.deepspeed.nvme.swap_folders import SwapFolder, nvme_path_of
from dsquant.deepspeed.patching import Method, Patches
from dsquant.errors import ConfigError, SwapError
from dsquant.import_hooks.deepspeed import IN_OUR_SET_UP
from dsquant.utils.heap import Recycler
from dsquant.utils.ranks import failing_together

_SMALLEST_BUFFER = 2**18  # elements
_LOCK_LESS = "lower offload_param.buffer_size or buffer_count"
_swappers: "weakref.WeakSet[ParameterSwapper]" = weakref.WeakSet()
PATCHES = Patches(
    needs={
        "ParameterSwapper": "_allocate_and_return_buffers_for_swap_in _update_inflight_swap_in "
        "_io_aligned_numel param_id_to_numel param_id_to_swap_buffer available_buffer_ids "
        "inflight_params pending_reads pending_writes invalid_buffer id_to_path min_aio_bytes"
    }
)


def is_in_our_swapper(param: Any) -> bool:
    """Other jobs in the process keep DeepSpeed's own."""
    is_swapped = getattr(getattr(param, "ds_tensor", None), "final_location", None) == "nvme"
    return is_swapped and isinstance(param.nvme_swapper, ParameterSwapper)


class ParameterSwapper(AsyncPartitionedParameterSwapper):  # type: ignore[misc]
    """Without a `buffer_size` in the config, the buffers grow to fit, up to its default."""

    def __init__(self, ds_config: Any, model_dtype: torch.dtype) -> None:
        settings = ds_config.zero_config.offload_param
        if settings.buffer_count < 1:
            raise ConfigError("offload_param.buffer_count must be at least 1")
        self._folder = SwapFolder(settings.nvme_path, "offload_param.nvme_path")
        self._largest_buffer = int(settings.buffer_size)
        self._sizes_itself = not (
            "buffer_size" in settings.model_fields_set or ds_config.aio_config["use_gds"]
        )
        size = _SMALLEST_BUFFER if self._sizes_itself else self._largest_buffer
        aio.load_op()
        if not ds_config.aio_config["use_gds"]:
            aio.require_lockable(size * settings.buffer_count * model_dtype.itemsize, _LOCK_LESS)
        ours = settings.model_copy(update={"nvme_path": self._folder.path, "buffer_size": size})
        zero_config = types.SimpleNamespace(offload_param=ours)
        super().__init__(
            types.SimpleNamespace(zero_config=zero_config, aio_config=ds_config.aio_config),
            model_dtype,
        )
        self._start_checking()

    @classmethod
    def adopt(cls, swapper: Any, params: Iterable[Any]) -> None:
        """Make DeepSpeed's swapper, which holds some of `params`, one of these, at its size."""
        if isinstance(swapper, cls):
            return
        swapper.synchronize_reads()
        swapper.synchronize_writes()
        swapper.__class__ = cls
        swapper._largest_buffer, swapper._sizes_itself = swapper.elements_per_buffer, False
        swapper._folder = SwapFolder(Path(swapper.swap_config.nvme_path), "offload_param.nvme_path")
        swapper.swap_folder = shutil.move(swapper.swap_folder, str(swapper._folder.path))
        for key, old in swapper.id_to_path.items():
            swapper.id_to_path[key] = os.path.join(swapper.swap_folder, os.path.basename(old))
            swap_checksums.note_file(swapper.id_to_path[key])
        swapper._start_checking()
        for param in filter(is_in_our_swapper, params) if compat.is_old() else ():
            if param.nvme_swapper is swapper:
                swapper._clear_padding(param)

    def _clear_padding(self, param: Any) -> None:
        """Old versions write there whatever their buffer held, and masters are copied from it."""
        if (used := compat.padding_start(param)) < param.ds_tensor.ds_numel:
            partition = self.mapped(param).clone()
            partition[used:] = 0
            self.overwrite(param, partition)

    def _start_checking(self) -> None:
        self._inherited = set(self.id_to_path)  # whose parameters may be another model's
        self.invalid_buffer = torch.tensor(1, dtype=self.dtype)  # float16 in some versions
        self.aio_read_handle: Any = aio.CheckedHandle(self.aio_read_handle)
        self.aio_write_handle: Any = aio.CheckedHandle(self.aio_write_handle)
        self._free_pool = self._pool_finalizer()
        self._owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._read_error: SwapError | None = None
        self.spares = Recycler()
        _swappers.add(self)

    @contextlib.contextmanager
    def threshold_times(self, factor: float) -> Iterator[None]:
        """Scale the size from which a partition is swapped."""
        before: float = self.min_aio_bytes
        self.min_aio_bytes: float = max(1, before * factor)
        try:
            yield
        finally:
            self.min_aio_bytes = before

    def _pool_finalizer(self) -> Any:
        handles = self.aio_read_handle, self.aio_write_handle
        finalizer = weakref.finalize(self, _free, self.buffers, *handles)
        finalizer.atexit = False  # another exit handler may still use the model
        return finalizer

    def _grow_pool(self, numel: int) -> None:
        idle = len(self.available_buffer_ids) == self.param_buffer_count
        if self._sizes_itself and idle and self.elements_per_buffer < numel:
            total = self._io_aligned_numel(numel) * self.param_buffer_count
            aio.require_lockable(total * self.swap_element_size, _LOCK_LESS)
            get_accelerator().synchronize()
            self._free_pool()
            self.buffers = self.aio_read_handle.new_cpu_locked_tensor(total, self.invalid_buffer)
            self._free_pool = self._pool_finalizer()
            self.elements_per_buffer: int = numel
            self.aligned_elements_per_buffer = self._io_aligned_numel(numel)

    def require_room(self, numel: int, owner: str) -> None:
        if not self._sizes_itself and numel > self._largest_buffer:
            raise ConfigError(
                f"offload_param.buffer_size is {self._largest_buffer}, and {owner} needs {numel} "
                "elements on each rank. Raise it, or leave it out to have it fitted."
            )

    def get_buffer(self, param: Any, numel: int) -> torch.Tensor:
        self._owners[param.ds_id] = param
        if numel <= self._largest_buffer:
            self._grow_pool(numel)
        self.param_id_to_numel[param.ds_id] = numel
        return self._assign_buffer(param).zero_()[:numel]

    def _assign_buffer(self, param: Any) -> torch.Tensor:
        """One from the pool, or a spare: a parameter keeps its buffer while it is gathered."""
        numel = self.param_id_to_numel[param.ds_id]
        if self.available_buffer_ids and numel <= self.elements_per_buffer and not param.ds_persist:
            _, (buffer,) = super()._allocate_and_return_buffers_for_swap_in([param])
        else:
            size = self._io_aligned_numel(numel)
            if get_accelerator().device_name() != "cpu":
                buffer = torch.empty(size, dtype=self.dtype, device="cpu", pin_memory=True)
            else:  # the op then reads through a locked buffer of its own
                buffer = self.spares.empty(size, self.dtype)
                aio.require_lockable(buffer.nbytes, "lower stage3_max_reuse_distance")
            self.param_id_to_swap_buffer[param.ds_id] = buffer
        return buffer  # type: ignore[no-any-return]

    def _allocate_and_return_buffers_for_swap_in(self, params: Sequence[Any]) -> Any:
        buffers = [self._assign_buffer(param) for param in params]
        sizes = [self.param_id_to_numel[param.ds_id] for param in params]
        return [buffer[:size] for buffer, size in zip(buffers, sizes, strict=True)], buffers

    def swap_in(
        self, params: Sequence[Any], async_op: bool = True, swap_in_buffers: Any = None
    ) -> None:
        if swap_in_buffers is not None:
            return super().swap_in(params, async_op, swap_in_buffers)  # type: ignore[no-any-return]
        for param in dict.fromkeys(params):  # 0.18 may list one twice
            param.nvme_swapper._start_read(param)  # another zero.Init has another swapper
        if not async_op:
            self.synchronize_reads()

    def _start_read(self, param: Any) -> None:
        buffer = self._assign_buffer(param)
        try:
            self.aio_read_handle.async_pread(buffer, self.get_path(param), 0)
        except SwapError as error:
            # It counts as in flight, or this rank would choose other weights to gather ahead.
            self._read_error = self._read_error or error
        self._update_inflight_swap_in([param], [buffer], self.param_id_to_numel[param.ds_id])

    def synchronize_reads(self) -> None:
        try:
            for swapper in [swapper for swapper in _swappers if swapper.pending_reads]:
                if swapper._read_error:
                    raise swapper._read_error
                AsyncPartitionedParameterSwapper.synchronize_reads(swapper)
        except SwapError:
            for swapper in list(_swappers):
                swapper._forget_reads()
            raise

    def _forget_reads(self) -> None:
        """After an error no buffer is trusted, and the next use reads the files again."""
        with contextlib.suppress(SwapError):
            self.aio_read_handle.wait()
        self.remove_partition_and_release_buffers(self.inflight_params)
        self._read_error = None
        self.inflight_params: list[Any] = []
        self.inflight_swap_in_buffers: list[torch.Tensor] = []
        self.inflight_numel = self.pending_reads = 0

    def swap_out_and_release(self, params: Sequence[Any], *args: Any, **kwargs: Any) -> None:
        try:
            super().swap_out_and_release(params, *args, **kwargs)
        except SwapError:
            self.remove_partition_and_release_buffers(params)
            self.swap_out_params: list[Any] = []
            self.pending_writes = 0
            for param in params:  # half new and half old, it would pass for whole
                with contextlib.suppress(OSError):
                    Path(self.get_path(param)).unlink()
            raise

    def remove_partition_and_release_buffers(self, params: Sequence[Any]) -> None:
        for param in params:
            if param.ds_status == partition_parameters.ZeroParamStatus.INFLIGHT:
                continue  # DeepSpeed asks early for a persistent one, while the all-gather reads it
            swapper = param.nvme_swapper
            AsyncPartitionedParameterSwapper.remove_partition_and_release_buffers(swapper, [param])
            swapper.param_id_to_swap_buffer.pop(param.ds_id, None)
            swapper.available_params.discard(param.ds_id)

    def reserve_available_buffers(self) -> Any:
        """The optimizer's swapper borrows the pool, and expects the configured size."""
        self._grow_pool(max(self._largest_buffer, *self.param_id_to_numel.values(), 0))
        return super().reserve_available_buffers()

    def mapped(self, param: Any) -> torch.Tensor:
        """The partition as a view of its file, which takes no memory but the page cache."""
        self.synchronize_writes()
        path, numel = self.get_path(param), param.ds_tensor.ds_numel
        aio.require_sound(path, numel * self.swap_element_size)
        return torch.from_file(path, shared=True, size=numel, dtype=self.dtype)

    def overwrite(self, param: Any, partition: torch.Tensor) -> None:
        self.synchronize_reads()
        self.remove_partition_and_release_buffers([param])
        self.get_buffer(param, partition.numel()).copy_(partition)
        self.swap_out_and_release([param])

    def discard(self, param: Any) -> None:
        self.synchronize_reads()
        self.remove_partition_and_release_buffers([param])
        self._owners.pop(param.ds_id, None)
        self._inherited.discard(param.ds_id)
        self.discard_orphans()

    def discard_orphans(self) -> None:
        for orphan in self.id_to_path.keys() - self._owners.keys() - self._inherited:
            Path(self.id_to_path.pop(orphan)).unlink(missing_ok=True)


def _free(pool: torch.Tensor, *handles: Any) -> None:
    for handle in handles:
        with contextlib.suppress(SwapError):
            handle.wait()
    if pool.is_cpu:
        handles[0].free_cpu_locked_tensor(pool)


@PATCHES.wraps(
    "partition_parameters.AsyncPartitionedParameterSwapper", when=lambda _: IN_OUR_SET_UP.get()
)
def _make_swapper(original: Method, ds_config: Any, model_dtype: torch.dtype) -> ParameterSwapper:
    """DeepSpeed's runs out of buffers (DeepSpeed#3062), or has too small ones (DeepSpeed#3506)."""
    return ParameterSwapper(ds_config, model_dtype)


@PATCHES.wraps("Init._validate_remote_device", when=lambda _: IN_OUR_SET_UP.get())
def _check_path(original: Method, init: Any, remote_device: Any, ds_config: Any) -> None:
    """A rank that cannot write there would leave the others waiting."""
    offload = ds_config and ds_config.zero_config.offload_param
    if init.enabled and offload and remote_device == "nvme":
        with failing_together(init.ds_process_group):
            aio.require_writable(nvme_path_of(offload, "offload_param"))
    original(init, remote_device, ds_config)


@PATCHES.wraps("Init._ensure_availability_of_partitioned_params")
def _read_together(original: Method, init: Any, params: Sequence[Any]) -> None:
    """This reads before each all-gather, in which the others would wait for a failed rank."""
    released = partition_parameters.ZeroParamStatus.NOT_AVAILABLE
    needed = [param for param in params if is_in_our_swapper(param) and param.ds_status == released]
    groups = dict.fromkeys(param.ds_process_group for param in needed)
    reading = [*needed, *(param for swapper in _swappers for param in swapper.inflight_params)]
    error = None
    try:
        original(init, params)
    except SwapError as own:
        error = own
    for group in groups:
        error = _error_of_any_rank(error, group)
    if error:
        for swapper in list(_swappers):  # so that the ranks are alike if they go on
            swapper._forget_reads()
        for param in reading:
            param.nvme_swapper.remove_partition_and_release_buffers([param])
        raise error


def _error_of_any_rank(own: SwapError | None, group: Any) -> SwapError | None:
    """When all is well this costs one all-reduce of one number."""
    if torch.distributed.get_world_size(group) == 1:
        return own
    failures = torch.full([1], int(own is not None), device=get_accelerator().current_device_name())
    torch.distributed.all_reduce(failures, group=group)
    if failures.item():
        try:
            with failing_together(group):
                if own:
                    raise own
        except SwapError as error:
            return error
    return None


@PATCHES.wraps("partition_parameters._no_gather_coalesced")
def _copy_out_of_buffers(original: Method, params: Sequence[Any]) -> Any:
    """A lone rank can "gather" a view of the swap buffer, and others' reads would change it."""
    handle = original(params)
    for param in params:
        if is_in_our_swapper(param) and param.data_ptr() == param.ds_tensor.data_ptr():
            if not param.is_cpu:  # under GDS the buffers are on the GPU
                param.data = param.data.clone()
                continue
            spare = param.nvme_swapper.spares.empty(param.numel(), param.dtype)
            param.data = spare.view(param.shape).copy_(param.data)
    return handle


@PATCHES.wraps("Stage3._partitioned_params_swap_out")
def _drop_read_ahead(original: Method, zero: Any, i: int, *args: Any, **kwargs: Any) -> None:
    """DeepSpeed loses the updated weights of sub-group `i` if a read of the old ones is left.

    It would update a finished read's buffer and not the file, and keep an unfinished one's values.
    """
    for param in filter(is_in_our_swapper, zero.fp16_groups[i]):
        param.nvme_swapper._forget_reads()
        param.nvme_swapper.remove_partition_and_release_buffers([param])
    original(zero, i, *args, **kwargs)
