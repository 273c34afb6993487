"""DeepSpeed's two optimizer swappers, for a state that is not shaped like its master.

They go on swapping the masters. The state goes through `StateFiles`, in step. Gradients stay off
the disk, since ZeRO-3 holds their sums in host memory anyway.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from deepspeed.runtime.swap_tensor.optimizer_utils import OptimizerSwapper
from deepspeed.runtime.swap_tensor.partitioned_optimizer_swapper import PartitionedOptimizerSwapper
from deepspeed.runtime.swap_tensor.pipelined_optimizer_swapper import PipelinedOptimizerSwapper

from dsquant.deepspeed import compat
from dsquant.deepspeed.nvme import aio
from dsquant.deepspeed.nvme.state_files import SMALLER_SUB_GROUPS, StateFiles
from dsquant.errors import ConfigError, DSQuantError, SwapError
from dsquant.kernels.rules import mean_bits
from dsquant.utils.ranks import failing_together
from dsquant.utils.swap_limits import locked_bytes


def sub_groups_in_memory(swap_config: Any) -> int:
    return int(1 + swap_config.pipeline_read + swap_config.pipeline_write)


def buffers_needed(swap_config: Any) -> int:
    """Of DeepSpeed's own, which `buffer_count` counts: one for each master."""
    return sub_groups_in_memory(swap_config)


def _locked_bytes(swap_config: Any, optimizer: Any, elements: int, dtype: torch.dtype) -> int:
    """At most, so that one error gives the whole figure."""
    bits = mean_bits(optimizer.moments, max(group["bits"] for group in optimizer.param_groups))
    sub_groups = sub_groups_in_memory(swap_config)
    return locked_bytes(elements, sub_groups, len(optimizer.moments), bits, dtype.itemsize)


class QuantizedSwapper(OptimizerSwapper):  # type: ignore[misc]
    def __init__(self, swap_config: Any, aio_config: Any, **others: Any) -> None:
        op = aio.load_op()
        with failing_together():
            aio.require_writable(others["base_folder"])
            size = _locked_bytes(
                swap_config, others["optimizer"], others["largest_numel"], others["dtype"]
            )
            aio.require_lockable(size, SMALLER_SUB_GROUPS)
        swap_config = swap_config.model_copy(update={"buffer_count": buffers_needed(swap_config)})
        super().__init__(swap_config, aio_config, **others)

        self.aio_handle: Any = aio.CheckedHandle(self.gradient_swapper.aio_handle)
        self.gradient_swapper.aio_handle = self.aio_handle
        self._handles = [self.aio_handle]
        if isinstance(self, PipelinedOptimizerSwapper):
            self.write_aio_handle = self.aio_handle
            self.read_aio_handle: Any = aio.CheckedHandle(self.read_aio_handle)
            self._handles.append(self.read_aio_handle)
        settings = {key: value for key, value in aio_config.items() if key != "use_gds"}
        reader, writer = (aio.CheckedHandle(op.aio_handle(**settings)) for _ in range(2))
        self._handles += [reader, writer]
        self.states = StateFiles(self.optimizer, self.swap_folder, reader, writer)
        self._resident: torch.Tensor | None = None
        self._gradient = torch.empty(self.largest_numel, dtype=self.dtype)  # of the resident master
        self._failure: str | None = None
        self._agreement = contextlib.ExitStack()

    # What DeepSpeed calls

    def initialize_from_swapped_fp16_params(self, fp16_pinned_buffers: Any, **others: Any) -> None:
        if min(buffer.numel() for buffer in fp16_pinned_buffers) < self.largest_numel:
            raise ConfigError(
                "offload_optimizer.fast_init needs an offload_param.buffer_size of at least "
                f"{self.largest_numel}. Raise that, or {SMALLER_SUB_GROUPS}."
            )
        super().initialize_from_swapped_fp16_params(
            fp16_pinned_buffers=fp16_pinned_buffers, **others
        )

    def swap_out_gradients(self, parameter: torch.Tensor, **gradients: Any) -> None:
        """Nothing is written: the step reads ZeRO's sums in host memory."""

    def swap_in_optimizer_state(self, parameter: torch.Tensor, async_parameter: Any = None) -> None:
        self._start_afresh()
        self.states.start_reading(parameter)
        super().swap_in_optimizer_state(parameter, async_parameter)
        self._resident = parameter
        self.states.attach(parameter)
        if async_parameter is not None and self.swap_config.pipeline_read:
            self.read_aio_handle.check_ahead()
            self.states.start_reading(async_parameter)

    def swap_out_optimizer_state(self, parameter: torch.Tensor, async_swap: bool = False) -> None:
        self.states.start_writing(parameter)
        super().swap_out_optimizer_state(parameter, async_swap)
        if not (async_swap and self.swap_config.pipeline_write):
            self.states.finish_writing()
        self._forget(parameter)

    def writeback_optimizer_state_and_gradients(
        self, parameter: torch.Tensor, write_opt_state: bool, write_gradients: bool
    ) -> None:
        if write_opt_state:
            self.states.start_writing(parameter)
        super().writeback_optimizer_state_and_gradients(parameter, write_opt_state, write_gradients)
        self.states.finish_writing()
        self._forget(parameter)

    def release_swap_buffers(self, parameter: torch.Tensor) -> None:
        super().release_swap_buffers(parameter)
        self._forget(parameter)

    def _get_state_tensors(self, parameter: torch.Tensor) -> list[torch.Tensor]:
        return []

    # What dsquant calls

    @property
    def buffer_bytes(self) -> int:
        buffers = self.swap_buffer_manager.all_buffers
        return self.states.buffer_bytes + sum(each.nbytes for each in (*buffers, self._gradient))

    def gradient_of(self, master: torch.Tensor, sums: list[torch.Tensor]) -> list[torch.Tensor]:
        """Give the resident master its `.grad`, unfilled, and return a piece for each of `sums`."""
        master.grad = self._gradient[: master.numel()]
        return list(master.grad.split([each.numel() for each in sums]))

    def holds(self, master: torch.Tensor) -> bool:
        return self.parameter_id(master) in self.swap_params_info

    def reserve(self, state_size: int) -> None:
        with failing_together():
            self.states.reserve(sub_groups_in_memory(self.swap_config), state_size)

    @contextlib.contextmanager
    def stepping(self, group: Any) -> Iterator[None]:
        """As `agreeing`, and after an error nothing more is allowed."""
        try:
            with failing_together(group):
                self.require_intact()
            with self.agreeing(group):
                yield
        except BaseException as error:
            self.give_up(error)
            raise

    @contextlib.contextmanager
    def agreeing(self, group: Any) -> Iterator[None]:
        """One rank's error is raised on all, at the latest by `agree`."""
        with self._agreement:
            self._agreement.enter_context(failing_together(group))
            yield

    def agree(self) -> None:
        """Call this after the last use of a file, and before the next collective."""
        self._agreement.close()

    def give_up(self, error: BaseException) -> None:
        """Some sub-groups have been stepped and some have not, so nothing more is allowed."""
        self._failure = self._failure or str(error) or type(error).__name__
        for handle in self._handles:
            with contextlib.suppress(SwapError):
                handle.wait()
        # The optimizer may outlive the buffers.
        for info in self.swap_params_info.values():
            master = info.get_compute_tensors()[0]
            master.grad = None
            with contextlib.suppress(DSQuantError):
                self._forget(master)

    def require_intact(self) -> None:
        for failure in (*(handle.failure for handle in self._handles), self._failure):
            if failure:
                raise SwapError(
                    "the optimizer's swap files are incomplete since an earlier error "
                    f"({failure}). Start a new engine and load the last checkpoint."
                )

    def require_whole(self) -> None:
        self._start_afresh()
        self.states.require_whole()
        for info in self.swap_params_info.values():
            aio.require_sound(info.get_swap_paths()[0], info.numel() * self.swap_element_size)

    @contextlib.contextmanager
    def mapped(self, master: torch.Tensor) -> Iterator[None]:
        """Show a master and its state as tensors that are backed by their files."""
        info = self._get_param_swap_info(master)
        like = torch.empty(info.numel(), dtype=info.dtype(), device="meta")
        values = aio.tensor_at(aio.map_file(info.get_swap_paths()[0], like.nbytes), 0, like)
        with self._showing(master, values), self.states.mapped(master):
            yield

    @contextlib.contextmanager
    def replacing(self, master: torch.Tensor, values: torch.Tensor) -> Iterator[None]:
        """Give a master new values, then write it and its state. Its old files are not read."""
        self._start_afresh()
        with self._showing(master, values.to(self.dtype)):
            yield
            os.makedirs(self.swap_folder, exist_ok=True)
            self.states.start_writing(master)
            paths = self._get_param_swap_info(master).get_swap_paths()
            buffers = self.swap_buffer_manager.allocate(self.largest_numel, 1, self.dtype)
            self._swap_out_unpinned_tensors(self.aio_handle, [master], paths, buffers)
            self.swap_buffer_manager.free(buffers)
            self.states.finish_writing()

    @contextlib.contextmanager
    def _showing(self, master: torch.Tensor, values: torch.Tensor) -> Iterator[None]:
        master.data = values
        try:
            yield
        finally:
            self._get_param_swap_info(master).release_memory()

    def _start_afresh(self) -> None:
        self.require_intact()
        if (master := self._resident) is not None:  # a getter or a setter raised an error
            self.release_swap_buffers(master)
            master.grad = None

    def _forget(self, master: torch.Tensor) -> None:
        # The pipelined swapper would leave the master pointing into a buffer that it reuses.
        self._get_param_swap_info(master).release_memory()
        self.states.detach(master)
        self._resident = None


class Partitioned(QuantizedSwapper, PartitionedOptimizerSwapper):  # type: ignore[misc]
    pass


class Pipelined(QuantizedSwapper, PipelinedOptimizerSwapper, compat.PipelinedAccess):  # type: ignore[misc]
    pass
