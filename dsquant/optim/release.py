"""Gradient release: each parameter is updated during the backward pass, and its gradient freed."""

import weakref
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from dsquant.errors import UnsupportedError
from dsquant.optim import flattened
from dsquant.optim.placement import distribute_like, local

if TYPE_CHECKING:
    from dsquant.optim.base import QuantizedOptimizer

_CANNOT = (
    "gradient_release=True has updated this parameter in the backward pass and freed its gradient. "
    "So it cannot honour what needs the gradient later: clipping by the global norm, a GradScaler, "
    "or a second backward pass before step(), as in gradient accumulation or when reentrant "
    "checkpoints share a parameter. Remove that, or gradient_release, and start again from the "
    "weights before this step."
)
_WATCHERS = WeakIdKeyDictionary()  # a parameter to the `Release` that may update it


class ReleasedGradient(torch.Tensor):
    """Stands in until `step()`. With None there, clipping would do nothing, without a word."""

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


def check(param: torch.Tensor, name: str) -> None:
    """Only FSDP2 runs a parameter's hooks after its gradient has been reduced."""
    many_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if flattened.is_flattened(param) or (many_ranks and not isinstance(param, DTensor)):
        raise UnsupportedError(
            f"gradient_release works in one process and under FSDP2, and {name} is not sharded by "
            "fully_shard. DDP, FSDP1 and DeepSpeed reduce a gradient after its hooks have run."
        )


def take_over(params: list[torch.Tensor], successor: "Release | None") -> None:
    """An earlier optimizer may live on, in a scheduler, and would go on updating the weights."""
    for param in params:
        if param in _WATCHERS and _WATCHERS[param]() is not successor:
            del _WATCHERS[param]


class Release:
    def __init__(self, optimizer: "QuantizedOptimizer[Any]") -> None:
        self._optimizer = weakref.ref(optimizer)  # the parameters must not keep its state alive
        self._updated: dict[torch.Tensor, tuple[int, Any]] = {}  # the group, and its settings then
        self._handles: list[torch.utils.hooks.RemovableHandle] = []
        weakref.finalize(optimizer, _remove, self._handles)

    def watch(self, number: int, params: list[torch.Tensor]) -> None:
        for index, param in enumerate(params):
            if param.requires_grad:
                handle = param.register_post_accumulate_grad_hook(
                    lambda param, index=index: self._update(param, number, index)
                )
                self._handles.append(handle)
                _WATCHERS[param] = weakref.ref(self)

    def _update(self, param: torch.Tensor, number: int, index: int) -> None:
        optimizer, grad = self._optimizer(), param.grad
        if optimizer is None or grad is None or _WATCHERS.get(param) != weakref.ref(self):
            return
        if param in self._updated or is_released(grad):
            raise UnsupportedError(_CANNOT)
        check(param, f"parameter {index} of group {number}")
        if isinstance(grad, DTensor) and local(grad).device.type != grad.device_mesh.device_type:
            # Older FSDP2 runs the hook while the offloaded gradient is still on its way.
            torch.accelerator.current_stream().synchronize()
        settings = optimizer._settings(optimizer.param_groups[number], number)
        optimizer._update({settings: [param]})
        self._updated[param] = number, settings
        param.grad = distribute_like(param, ReleasedGradient(local(grad)), tuple(param.shape))

    def finish(self) -> None:
        """The step is over."""
        optimizer, updated, self._updated = self._optimizer(), self._updated, {}
        assert optimizer is not None
        for param in updated:
            if is_released(param.grad):
                param.grad = None
        for number, used in set(updated.values()):
            if optimizer._settings(optimizer.param_groups[number], number) != used:
                raise UnsupportedError(
                    f"the settings of group {number} changed between backward() and step(). With "
                    "gradient_release=True the update is made in backward(), so set them earlier."
                )


def _remove(handles: list[torch.utils.hooks.RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
