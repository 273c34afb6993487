"""The peers' arithmetic, on a CPU."""

import copy
import functools

import pytest
import torch

MX, QUEST = {"forward_dtype": "mxfp4"}, {"forward_dtype": "mxfp4", "forward_method": "quest"}
MASTER, PSEUDO = {"store_master_weights": True}, {"pseudoquantization": True}
MODES = {"packed": {}, "pseudo": PSEUDO, "master": MASTER}

on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")


def distance(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def passes(layer, inputs, grad, call=None):
    """The output, then the gradients of the inputs and of each parameter that is trained."""
    inputs = inputs.clone().requires_grad_()
    layer.zero_grad()
    output = (call or layer)(inputs)
    output.backward(grad)
    trained = [part.grad for part in layer.parameters() if part.requires_grad]
    return [output.detach(), inputs.grad, *trained]


@functools.cache
def peer():
    """The fp_quant package. Its autotuner needs a driver, unless there is nothing to choose."""
    pytest.importorskip("triton")
    package = pytest.importorskip("fp_quant")
    from fp_quant.module.triton import mxfp4, nvfp4

    for kernel in (mxfp4.mxfp4_forward_kernel, nvfp4.nvfp4_forward_kernel):
        kernel.configs = kernel.configs[-1:]
    return package


def peer_config(fields):
    import transformers
    from transformers.integrations.fp_quant import adapt_fp_quant_config

    peer()
    return adapt_fp_quant_config(transformers.FPQuantConfig(**fields))


def peer_layer(linear, fields):
    holder = torch.nn.Sequential(copy.deepcopy(linear))
    return peer().replace_quantize_with_fp_quant_linear(holder, peer_config(fields))[0]


def pseudoquantize(values, rotation, method):
    """MXFP4 by fp_quant's own kernel: the decoded values, and the mask."""
    package = peer()
    from fp_quant.module.pseudoquant_linear_fns import forward_pseudoquantize

    return forward_pseudoquantize(values, rotation, None, package.FPQuantDtype.MXFP4, method)


def rotated(values, rotation):
    groups = values.double().reshape(-1, len(rotation))
    return (groups @ rotation.double()).view(values.shape)


def e2m1_bytes(scaled):
    from torchao.prototype.mx_formats.kernels import f32_to_f4_unpacked, pack_uint4

    return pack_uint4(f32_to_f4_unpacked(scaled.float().clamp(-6, 6).contiguous()))


def e2m1_values(codes):
    from torchao.prototype.mx_formats.kernels import f4_unpacked_to_f32, unpack_uint4

    return f4_unpacked_to_f32(unpack_uint4(codes))


def mxfp4(y, method):
    """The real kernels' formulas in float64: codes, scales, decoded values and the mask."""
    blocks = y.double().unflatten(-1, (-1, 32))
    if method == "quest":
        size, global_scale = blocks.std(-1, correction=0, keepdim=True) * 2.92247856 / 6, 1
    else:
        size, global_scale = blocks.abs().amax(-1, keepdim=True), 3
    exponent = (size + 1e-8).log2().floor()
    scaled = (blocks * global_scale / exponent.exp2()).flatten(-2)
    codes = e2m1_bytes(scaled)
    decoded = e2m1_values(codes).view(blocks.shape) * exponent.exp2() / global_scale
    return codes, (exponent + 127).squeeze(-1).byte(), decoded.flatten(-2), scaled.abs() < 6


def nvfp4(y, global_scale):
    """By torchao: codes, scales and decoded values."""
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

    scales, codes = nvfp4_quantize(y.float().contiguous(), 16, torch.tensor(1 / global_scale))
    assert scales.float().min() > 2**-6, "torchao clamps small scales"
    decoded = e2m1_values(codes).double() * scales.double().repeat_interleave(16, -1) / global_scale
    return codes, scales.view(torch.uint8), decoded


def mxfp8(y, tile_rows=1):
    """By PyTorch's own E4M3, with a scale for each `tile_rows` by 32: codes, scales, decoded."""
    tiles = y.double().unflatten(0, (-1, tile_rows)).unflatten(2, (-1, 32))
    size = tiles.abs().amax((1, 3), keepdim=True)
    exponent = torch.where(size > 0, size.log2().floor() - 7, 0)
    codes = (tiles / exponent.exp2()).float().to(torch.float8_e4m3fn)
    decoded = (codes.double() * exponent.exp2()).reshape(y.shape)
    return codes.view(torch.uint8).reshape(y.shape), (exponent + 127)[:, 0, :, 0].byte(), decoded
