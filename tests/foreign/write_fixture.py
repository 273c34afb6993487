"""Writes fixtures/foreign_layers.pt with libraries that cannot be installed beside the others.

    pip install --no-deps --target LIBRARIES auto-gptq==0.7.1 autoawq==0.2.7.post3 \\
        auto-round==0.16.1 compressed-tensors==0.12.2
    PYTHONPATH=LIBRARIES python -m tests.foreign.write_fixture
"""

import importlib
import importlib.util
import sys
from unittest import mock

import torch

from tests.foreign.support import FIXTURE, quantized_by


def imported(name):
    """Without running the packages' __init__.py, which need an older transformers."""
    parts = name.split(".")
    for package in (".".join(parts[:count]) for count in range(1, len(parts))):
        if package not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(
                importlib.util.find_spec(package)
            )
    return importlib.import_module(name)


def on_a_grid(weight, bits, size, symmetric=False, act_order=False):
    """A Linear with rounded weights, and its scales, zero points and each column's group."""
    groups, top = torch.arange(weight.shape[1]) // size, 2**bits - 1
    groups = groups[torch.randperm(len(groups))] if act_order else groups
    blocks = [weight[:, groups == group].float() for group in groups.unique()]
    low, high = (
        torch.stack([end(block, 1) for block in blocks], 1) for end in (torch.amin, torch.amax)
    )
    if symmetric:
        low, high = torch.minimum(low, -high), torch.maximum(-low, high)
    scales = ((high - low) / top).half().float()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = ((codes - zeros[:, groups]) * scales[:, groups]).half()
    return linear, scales, zeros, groups.int()


def gptq(module, layout, bits, size, sym=False, desc_act=False):
    def write(weight):
        layer = imported(module).QuantLinear(bits, size, *weight.shape[::-1], bias=sym)
        layer.device = "cpu"
        layer.pack(*on_a_grid(weight, bits, size, sym, desc_act))
        return layer.state_dict(), layer(torch.eye(weight.shape[1], dtype=torch.float16)).T

    config = {"quant_method": "gptq", "checkpoint_format": layout, "bits": bits, "group_size": size}
    config |= {"sym": sym, "desc_act": desc_act}
    return quantized_by(write, dtype=torch.float16) | {"config": config}


def awq():
    gemm = imported("awq.modules.linear.gemm")

    def write(weight):
        linear, scales, zeros, _ = on_a_grid(weight, 4, 32)
        layer = gemm.WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T, zeros=zeros.T)
        decoded = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, 32)
        return layer.state_dict(), decoded.T

    config = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": 32}
    return quantized_by(write, dtype=torch.float16) | {"config": config | {"zero_point": True}}


def compressed_with_act_order():
    """Later releases refuse `actorder: group`."""
    packed = imported("compressed_tensors.compressors.quantized_compressors.pack_quantized")
    weights = {"num_bits": 4, "strategy": "group", "group_size": 32, "actorder": "group"}
    arguments, compressor = (
        packed.QuantizationArgs(**weights),
        packed.PackedQuantizationCompressor(),
    )

    def write(weight):
        _, scales, _, groups = on_a_grid(weight, 4, 32, True, True)
        written = {"weight_scale": scales.half(), "weight_g_idx": groups}
        written |= compressor.compress_weight(weight, scales.half(), arguments, g_idx=groups)
        return written, compressor.decompress_weight(written, arguments)

    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    config["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return quantized_by(write, dtype=torch.float16) | {"config": config}


if __name__ == "__main__":
    sys.modules["datasets"] = mock.MagicMock(__spec__=mock.Mock())  # for AutoRound's calibration
    auto_gptq = "auto_gptq.nn_modules.qlinear.qlinear_cuda", "gptq"
    with torch.no_grad():
        cases = {
            "gptq": gptq(
                *auto_gptq, 4, 32, sym=True
            ),  # with the biases of zeros that it once saved
            "gptq-act-order": gptq(*auto_gptq, 4, 64, desc_act=True),
            "gptq-8": gptq(*auto_gptq, 8, 32),
            "gptq-v2": gptq("auto_round_extension.torch.qlinear_torch", "gptq_v2", 4, 32),
            "awq": awq(),
            "w4a16-act-order": compressed_with_act_order(),
        }
    torch.save(cases, FIXTURE)
