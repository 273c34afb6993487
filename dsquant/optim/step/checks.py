"""Which parameters and gradients a kernel can take."""

from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from dsquant import kernels
from dsquant.errors import DSQuantError, UnsupportedError
from dsquant.optim.state.placement import local


def name_of(group: dict[str, Any], number: int, index: int) -> str:
    names = group.get("param_names", ())
    if len(names) == len(group["params"]):
        return f"parameter {names[index]!r}"
    return f"parameter {index} of group {number}"


class Name(NamedTuple):
    """A parameter's name, which is looked up only if an error needs it."""

    groups: list[dict[str, Any]]
    param: torch.Tensor
    prefix: str = ""

    def __str__(self) -> str:
        for number, group in enumerate(self.groups):
            for index, param in enumerate(group["params"]):
                if param is self.param:
                    return self.prefix + name_of(group, number, index)
        return f"{self.prefix}a parameter"


def check_tensor(tensor: torch.Tensor, name: str | Name) -> None:
    """Kernels write through addresses, so the tensor must be ordinary memory."""
    tensor = local(tensor)
    if tensor.layout != torch.strided:
        problem = f"is sparse ({tensor.layout}); for an Embedding, use sparse=False"
    elif tensor.dtype not in kernels.WEIGHT_DTYPES:
        problem = f"is {tensor.dtype}; float32, bfloat16 and float16 are supported"
    elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        problem = f"is a {type(tensor).__name__}; plain tensors and DTensors are supported"
    else:
        return
    raise UnsupportedError(f"{name} {problem}")


def local_gradient(param: torch.Tensor, name: Name) -> torch.Tensor:
    grad = param.grad
    assert grad is not None
    if isinstance(grad, DTensor) and isinstance(param, DTensor):
        if grad.placements != param.placements:  # a partial sum, under sequence parallelism
            grad = grad.redistribute(placements=param.placements)
        grad = grad._local_tensor
        grad = grad.wait() if hasattr(grad, "wait") else grad
    check_tensor(grad, name._replace(prefix="the gradient of "))
    weight = local(param)
    if (grad.shape, grad.device) != (weight.shape, weight.device):
        raise DSQuantError(
            f"{name} is {tuple(weight.shape)} on {weight.device}, and its gradient "
            f"{tuple(grad.shape)} on {grad.device}"
        )
    if weight.numel() and not (weight.untyped_storage().size() and grad.untyped_storage().size()):
        raise DSQuantError(
            f"the memory of {name}, or of its gradient, has been freed. Under FSDP, give the "
            "optimizer the sharded parameters: make it after wrapping the model."
        )
    return grad.resolve_neg()


def refuse_graph_capture() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError(
            "step() cannot be captured in a CUDA graph: every replay would repeat this step's "
            "rate, bias correction and rounding noise. Call it outside the graph."
        )
