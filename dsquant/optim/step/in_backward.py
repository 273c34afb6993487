"""Gradient release: parameters are updated during the backward pass, and their gradients freed.

An update costs the host about as much for one tensor as for many, so small gradients wait in a
bucket until it is full or the backward pass ends.
"""

import contextlib
import functools
import itertools
import threading
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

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
_HOOKS = WeakIdKeyDictionary()  # each parameter's handle of the hook that updates it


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


@dataclass
class _Bucket:
    by_group: dict[int, list[torch.Tensor]] = field(default_factory=dict)
    size: int = 0


def remove_hooks(params: list[torch.Tensor]) -> None:
    """Stop an earlier optimizer from updating `params`. A scheduler may have kept it alive."""
    for param in params:
        if param in _HOOKS:
            _HOOKS.pop(param).remove()


class Updater:
    """Hooks an optimizer's parameters, and updates each once its gradient is complete."""

    def __init__(self) -> None:
        # A bucket for each stream that makes gradients, since only it can use them without a wait.
        self._buckets: dict[torch.Stream | None, _Bucket] = defaultdict(_Bucket)
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._watched_bytes = 0
        self._backward_pass = -1  # the one whose end will empty the buckets
        self._arrived: set[torch.Tensor] = set()
        self._settings_used: set[tuple[int, Any]] = set()  # a group, and its settings then
        self._placeholders: dict[torch.Tensor, tuple[Any, torch.Tensor]] = {}

    def watch(self, optimizer: Any, number: int) -> None:
        """Hook the parameters of group `number`."""
        self._optimizer = weakref.ref(optimizer)  # the parameters must not keep its state alive
        remove_hooks(params := optimizer.param_groups[number]["params"])
        for index, param in enumerate(params):
            if param.requires_grad:
                hook = functools.partial(self._arrive, number, index)
                _HOOKS[param] = param.register_post_accumulate_grad_hook(hook)
                weakref.finalize(optimizer, _HOOKS[param].remove)
                self._watched_bytes += local(param).nbytes

    def _arrive(self, number: int, index: int, param: torch.Tensor) -> None:
        """The hook: `param`'s gradient is complete."""
        if (grad := param.grad) is None:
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
            bucket.by_group.setdefault(number, []).append(param)
            bucket.size += shard.nbytes
            if bucket.size >= min(BUCKET_BYTES, BUCKET_SHARE * self._watched_bytes):
                self._empty(self._buckets.pop(stream))
            elif (running := torch._C._current_graph_task_id()) not in (-1, self._backward_pass):
                self._backward_pass = running
                torch.autograd.Variable._execution_engine.queue_callback(self._empty_all)

    def _empty(self, bucket: _Bucket) -> None:
        optimizer: Any = self._optimizer()
        self._settings_used.update(optimizer.update_groups(bucket.by_group).items())
        for param in itertools.chain(*bucket.by_group.values()):
            if param.grad is not None:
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
        """Reused from step to step, since making one takes the host longer than the update."""
        shard = local(param.grad)  # type: ignore[arg-type]
        kind = shard.shape, shard.dtype, shard.device
        if (kept := self._placeholders.get(param)) is None or kept[0] != kind:
            kept = kind, distribute_like(param, ReleasedGradient(shard), tuple(param.shape))
            self._placeholders[param] = kept
        return kept[1]

    def finish(self, optimizer: Any) -> None:
        """Called by `step()`: update what still waits, and clear the placeholder gradients."""
        self._empty_all()  # hooks that ran outside a backward pass, or in one that failed
        arrived, used = self._arrived, self._settings_used
        self._arrived, self._settings_used = set(), set()
        for param in arrived:
            if is_released(param.grad):
                param.grad = None
        for number, settings in used:
            if optimizer.settings_of(number) != settings:
                raise UnsupportedError(
                    f"the settings of group {number} changed between backward() and step(). With "
                    "gradient_release=True the update is made in backward(), so set them earlier."
                )
