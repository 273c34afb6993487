"""Gradient release: parameters are updated during the backward pass, and their gradients freed.

An update costs the host about as much for one tensor as for many, so small gradients wait in a
bucket until it is full or the backward pass ends.
"""

import contextlib
import threading
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from dsquant.errors import UnsupportedError
from dsquant.fsdp import flat_parameters
from dsquant.fsdp.dtensors import distribute_like, local

# A bucket is full at this many bytes of gradients, or at this share of all, whichever is less.
BUCKET_BYTES, BUCKET_SHARE = 2**26, 1 / 16

_CANNOT = (
    "gradient_release=True has updated this parameter in the backward pass and freed its gradient. "
    "So it cannot honour what needs the gradient later: clipping by the global norm, a GradScaler, "
    "or a second backward pass before step(), as in gradient accumulation or when reentrant "
    "checkpoints share a parameter. Remove that, or gradient_release, and start again from the "
    "weights before this step."
)
_UPDATERS = WeakIdKeyDictionary()  # a parameter to the `Updater` that may update it


class ReleasedGradient(torch.Tensor):
    """A freed `.grad` until `step()`. It raises on any use, where clipping would skip a None."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type["ReleasedGradient"], grad: torch.Tensor) -> "ReleasedGradient":
        return torch.Tensor._make_wrapper_subclass(
            cls, grad.shape, dtype=grad.dtype, device=grad.device
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "ReleasedGradient()"

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise UnsupportedError(_CANNOT)


def is_released(grad: Any) -> bool:
    return isinstance(local(grad), ReleasedGradient)


def check(param: torch.Tensor, name: object) -> None:
    """Only FSDP2 runs a parameter's hooks after its gradient has been reduced."""
    many_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if flat_parameters.is_flattened(param) or (many_ranks and not isinstance(param, DTensor)):
        raise UnsupportedError(
            f"gradient_release works in one process and under FSDP2, and {name} is not sharded by "
            "fully_shard. DDP, FSDP1 and DeepSpeed reduce a gradient after its hooks have run."
        )


def take_over(params: list[torch.Tensor], successor: "Updater | None") -> None:
    """Stop an earlier optimizer's hooks on `params`. A scheduler may have kept it alive."""
    for param in params:
        if param in _UPDATERS and _UPDATERS[param]() is not successor:
            del _UPDATERS[param]


@dataclass
class _Bucket:
    params: list[tuple[torch.Tensor, int]] = field(default_factory=list)  # each with its group
    size: int = 0


class _Optimizer(Protocol):
    def settings_of(self, number: int) -> Any: ...

    def update_parameters(self, batches: Any) -> None: ...


class Updater:
    """Hooks an optimizer's parameters, and updates each once its gradient is complete."""

    def __init__(self, optimizer: _Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)  # the parameters must not keep its state alive
        # By the stream that made the gradients, which alone may use them without a wait.
        self._buckets: dict[torch.Stream | None, _Bucket] = defaultdict(_Bucket)
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._watched_bytes = 0
        self._backward_pass = -1  # one that is yet to empty the buckets at its end
        self._arrived: set[torch.Tensor] = set()
        self._settings_used: set[tuple[int, Any]] = set()  # a group, and its settings then
        self._placeholders: dict[torch.Tensor, tuple[Any, torch.Tensor]] = {}
        self._handles: list[torch.utils.hooks.RemovableHandle] = []
        weakref.finalize(optimizer, _remove, self._handles)

    def watch(self, number: int, params: list[torch.Tensor]) -> None:
        for index, param in enumerate(params):
            if param.requires_grad:
                handle = param.register_post_accumulate_grad_hook(
                    lambda param, index=index: self._update(param, number, index)
                )
                self._handles.append(handle)
                self._watched_bytes += local(param).nbytes
                _UPDATERS[param] = weakref.ref(self)

    def _update(self, param: torch.Tensor, number: int, index: int) -> None:
        """The hook: `param`'s gradient is complete."""
        grad, watcher = param.grad, _UPDATERS.get(param)
        if grad is None or watcher is None or watcher() is not self:
            return
        shard = local(grad)
        if param in self._arrived or type(shard) is ReleasedGradient:
            raise UnsupportedError(_CANNOT)
        check(param, f"parameter {index} of group {number}")
        if shard is not grad and shard.device.type != grad.device_mesh.device_type:  # type: ignore[attr-defined]
            # Older FSDP2 runs the hook while the offloaded gradient is still on its way.
            torch.accelerator.current_stream().synchronize()
        self._arrived.add(param)
        stream = None if shard.is_cpu else torch.accelerator.current_stream(shard.device)
        if stream and shard is not grad:
            # FSDP2 may have allocated it on another stream, which must not reuse it too early.
            shard.record_stream(stream)
        with self._lock:
            bucket = self._buckets[stream]
            bucket.params.append((param, number))
            bucket.size += shard.nbytes
            if bucket.size >= min(BUCKET_BYTES, BUCKET_SHARE * self._watched_bytes):
                self._empty(self._buckets.pop(stream))
            elif (running := torch._C._current_graph_task_id()) not in (-1, self._backward_pass):
                self._backward_pass = running
                torch.autograd.Variable._execution_engine.queue_callback(self._empty_all)

    def _empty(self, bucket: _Bucket) -> None:
        optimizer, groups = self._optimizer(), defaultdict(list)
        assert optimizer is not None
        for param, number in bucket.params:
            if param.grad is not None:
                groups[number].append(param)
        batches: dict[Any, list[torch.Tensor]] = defaultdict(list)
        for number, params in groups.items():
            settings = optimizer.settings_of(number)
            self._settings_used.add((number, settings))
            batches[settings] += params
        optimizer.update_parameters(batches)
        for params in groups.values():
            for param in params:
                param.grad = self._placeholder(param)

    def _empty_all(self) -> None:
        with self._lock:
            self._backward_pass = -1  # FSDP2 may run more hooks, in a later callback of its own
            while self._buckets:
                stream, bucket = self._buckets.popitem()
                with stream or contextlib.nullcontext():
                    self._empty(bucket)
                if stream:
                    torch.accelerator.current_stream(stream.device).wait_stream(stream)

    def _placeholder(self, param: torch.Tensor) -> torch.Tensor:
        """Kept from step to step, since making one takes longer than a tensor's share of a step."""
        shard = local(param.grad)  # type: ignore[arg-type]
        kind = shard.shape, shard.dtype, shard.device
        if (kept := self._placeholders.get(param)) is None or kept[0] != kind:
            kept = kind, distribute_like(param, ReleasedGradient(shard), tuple(param.shape))
            self._placeholders[param] = kept
        return kept[1]

    def finish(self) -> None:
        """Called by `step()`: update what still waits, and clear the placeholder gradients."""
        self._empty_all()  # hooks that ran outside a backward pass, or in one that failed
        optimizer, arrived, used = self._optimizer(), self._arrived, self._settings_used
        self._arrived, self._settings_used = set(), set()
        assert optimizer is not None
        for param in arrived:
            if is_released(param.grad):
                param.grad = None
        for number, settings in used:
            if optimizer.settings_of(number) != settings:
                raise UnsupportedError(
                    f"the settings of group {number} changed between backward() and step(). With "
                    "gradient_release=True the update is made in backward(), so set them earlier."
                )


def _remove(handles: list[torch.utils.hooks.RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
