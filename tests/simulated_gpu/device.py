"""Registering the device with PyTorch, and with dsquant's kernels."""

import contextlib
import functools
import os

import torch

from dsquant.kernels import backends
from tests.simulated_gpu import NAME, build, runtime

# The operators of a transformer that CUDA's autocast lists.
IN_16_BITS = "linear", "mm", "addmm", "bmm", "baddbmm", "matmul", "scaled_dot_product_attention"
IN_FLOAT32 = "layer_norm", "nll_loss", "mse_loss", "rsqrt", "exp", "pow.Tensor_Scalar"


def install():
    os.environ["TRITON_INTERPRET"] = "1"
    torch.ops.load_library(build.library())
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, runtime)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.ops.simulated_gpu.draw_from(runtime.generator)
    _install_autocast()
    # The C++ kernels give the same bits as Triton's interpreter, and are a thousand times faster.
    backends._NATIVE[NAME] = os.environ.get("SIMULATED_GPU_KERNELS", "cpu")


@contextlib.contextmanager
def triton_kernels():
    """Serve the device, and not the host, as a card is served. On a card this changes nothing."""
    before = backends._NATIVE.copy()
    backends._NATIVE[NAME] = "triton"
    backends._choose.cache_clear()
    try:
        yield
    finally:
        backends._NATIVE.update(before)
        backends._choose.cache_clear()


_libraries = []  # a registration lasts as long as its library


def _install_autocast():
    others, listed = (torch.library.Library(name, "IMPL") for name in ("_", "aten"))
    _libraries.extend((others, listed))
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in (*IN_16_BITS, *IN_FLOAT32):
        listed.impl(name, functools.partial(_autocast, name), "AutocastPrivateUse1")


def _autocast(name, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME) if name in IN_16_BITS else torch.float32

    def cast(tensor):
        eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if eligible and not tensor.is_cpu else tensor

    with torch.autocast(NAME, enabled=False):
        args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, cast, (args, kwargs))
        return functools.reduce(getattr, name.split("."), torch.ops.aten)(*args, **kwargs)
