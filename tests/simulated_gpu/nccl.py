"""A process group for the device alone, which checks NCCL's rules and then uses gloo."""

import functools
import os
import warnings

import torch
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.simulated_gpu import BACKEND, NAME, runtime

# As in PyTorch's NCCLUtils.cpp. NCCL moves the 8-bit floats as bytes.
FLOAT8 = {torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz}
DTYPES = {torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64, *FLOAT8}
DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}

# The operators that return their leading arguments, and then a Work; and those that return a Work.
RETURNING = (
    *("broadcast_", "allreduce_", "allgather_", "_allgather_base_", "reduce_scatter_"),
    *("_reduce_scatter_base_", "scatter_", "alltoall_"),
)
OTHERS = (
    *("allreduce_coalesced_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    *("reduce_scatter_tensor_coalesced_", "reduce_", "gather_", "alltoall_base_"),
    *("send", "recv_", "barrier"),
)
# For these NCCL counts elements, where gloo compares shapes.
FLAT = {name for name in (*RETURNING, *OTHERS) if name.endswith(("_base_", "tensor_coalesced_"))}
FLAT -= {"alltoall_base_"}

_library = torch.library.Library("c10d", "IMPL")


def install():
    dist.Backend.register_backend(BACKEND, dist.ProcessGroupGloo, devices=[NAME])
    with warnings.catch_warnings(action="ignore"):  # that these replace PyTorch's kernels
        for name in (*RETURNING, *OTHERS):
            kernel = functools.partial(_collective, name)
            _library.impl(name, kernel, "PrivateUse1", allow_override=True)
    device_mesh.split_group = _refuse_to_split


def _refuse_to_split(**_):
    """In PyTorch's words, on which DeepSpeed's AutoTP makes new groups instead."""
    raise RuntimeError(
        "No backend for the parent process group or its backend does not support splitting"
    )


def _check(tensor):
    own = torch.device(NAME, int(os.environ.get("LOCAL_RANK", 0)))
    if tensor.is_cpu:
        raise ValueError("Tensors must be CUDA and dense")
    if tensor.device != own:
        raise dist.DistBackendError(f"Duplicate GPU detected: {own} was due, not {tensor.device}")
    if tensor.dtype not in DTYPES:
        raise TypeError(f"{tensor.dtype} is not supported for NCCL process group")


def _on_host(name, tensor):
    view = torch.ops.simulated_gpu.host_view(tensor)
    view = view.view(torch.uint8) if view.dtype in FLOAT8 else view
    return view.view(-1) if name in FLAT else view


def _collective(name, *args):
    if name == "barrier":  # the one that makes the host wait, and that can guess the rank's GPU
        runtime.synchronize()
    else:
        for tensor in filter(torch.is_tensor, tree_leaves(args)):
            _check(tensor)
        place = next(i for i, arg in enumerate(args) if isinstance(arg, torch.ScriptObject))
        # Lists of outputs, or of inputs to scatter, are copied. The other tensors are used as is.
        copied = {"allgather_": 0, "gather_": 0, "reduce_scatter_": 1}.get(name)
        direct = tree_leaves([arg for i, arg in enumerate(args[:place]) if i != copied])
        if not all(map(torch._prims_common.is_non_overlapping_and_dense_or_false, direct)):
            raise ValueError("Tensors must be contiguous")
    on_host = list(tree_map_only(torch.Tensor, functools.partial(_on_host, name), args))
    place = next(i for i, arg in enumerate(args) if isinstance(arg, torch.ScriptObject))
    on_host[place] = _twin(dist.ProcessGroup.unbox(args[place])).boxed()
    result = getattr(torch.ops.c10d, name)(*on_host)
    work = result[-1] if name in RETURNING else result
    if name not in ("send", "recv_"):
        dist.Work.unbox(work).wait()
    return (args[0], work) if name in RETURNING else work


def _twin(group):
    """A group that takes host tensors to the same gloo backend."""
    twin = dist.ProcessGroup(group.get_group_store(), group.rank(), group.size())
    gloo = dist.ProcessGroup.BackendType.GLOO
    twin._register_backend(torch.device("cpu"), gloo, group._get_backend(torch.device(NAME)))
    twin._set_default_backend(gloo)
    return twin
