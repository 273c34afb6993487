"""Which parameters and gradients a kernel can take."""

from typing import Any

import torch

from dsquant import kernels
from dsquant.errors import DSQuantError, UnsupportedError
from dsquant.fsdp.dtensors import local, local_gradient
from dsquant.kernels.rules import Moment, Rule
from dsquant.optim.state.keeper import ParameterName


def check_tensor(tensor: torch.Tensor, name: ParameterName) -> None:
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


def checked_gradient(param: torch.Tensor, groups: list[dict[str, Any]]) -> torch.Tensor:
    """This rank's part of `param.grad`, if a kernel can take both. `groups` name it in errors."""
    name, grad = ParameterName(groups, param), local_gradient(param)
    check_tensor(grad, ParameterName(groups, param, "the gradient of "))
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
    check_tensor(param, name)
    return grad.resolve_neg()


def check_rule(rule: Rule, moments: tuple[Moment, ...], optimizer: str) -> None:
    """A subclass may get this wrong, and the kernel would then step without a moment."""
    if [moment.signed for moment in moments] != [moment.signed for moment in rule.moments]:
        raise DSQuantError(f"{optimizer}.moments_of does not give the moments of {rule.name!r}")


def refuse_graph_capture() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError(
            "step() cannot be captured in a CUDA graph: every replay would repeat this step's "
            "rate, bias correction and rounding noise. Call it outside the graph."
        )
