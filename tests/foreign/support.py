"""A tiny Mixtral as other libraries store it, with digests of what they decode it to."""

import functools
import hashlib
import json
import re
import types

import safetensors.torch
import torch
from transformers.core_model_loading import revert_weight_conversion

from tests.experts.support import tiny
from tests.support import ROOT

FIXTURE = ROOT / "tests/fixtures/foreign_layers.pt"  # see write_fixture.py
LAYERS = r".*\.(._proj|w\d)\.weight"


def model(family="mixtral", dtype=torch.bfloat16):
    """Groups of 64 end short in its 96 columns."""
    return tiny(family, dtype, num_hidden_layers=1, num_local_experts=3, intermediate_size=96)


def as_stored(model):
    state = model.state_dict()
    return revert_weight_conversion(
        model, {name: w.dequantize().to(w.dtype) for name, w in state.items()}
    )


def digest(values):
    return hashlib.sha256((values.float() + 0.0).contiguous().numpy().data).hexdigest()[:16]


def quantized_by(write, layers=LAYERS, dtype=torch.bfloat16):
    """`write(weight)` gives a layer's tensors, and the library's decoding of them."""
    tensors, digests = {}, {}
    for key, weight in as_stored(model(dtype=dtype)).items():
        if re.fullmatch(layers, key):
            written, decoded = write(weight.contiguous())
            tensors |= {key.removesuffix("weight") + name: t.clone() for name, t in written.items()}
            digests[key] = digest(decoded)
    return {"tensors": tensors, "digests": digests, "dtype": dtype}


def bitsandbytes(kind="nf4", nested=False, storage=torch.uint8):
    from bitsandbytes import functional

    def write(weight):
        codes, state = functional.quantize_4bit(
            weight, quant_type=kind, compress_statistics=nested, quant_storage=storage
        )
        parts = {f"weight.{name}": part for name, part in state.as_dict(packed=True).items()}
        return {"weight": codes, **parts}, functional.dequantize_4bit(codes, state)

    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": kind}
    return quantized_by(write, rf"{LAYERS}|.*\.gate\.weight") | {"config": config}  # routers too


def compressed(preset, **changes):
    """The library calibrates, packs and decodes a model of one layer."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import utils

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    arguments = scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | changes)
    config = {}

    def write(weight):
        holder = torch.nn.Sequential(
            torch.nn.Linear(*weight.shape[::-1], False, dtype=weight.dtype)
        )
        layer = holder[0].requires_grad_(False)
        layer.weight.copy_(weight)
        groups = quantization.QuantizationConfig(config_groups={"group_0": scheme})
        quantization.apply_quantization_config(holder, groups, show_progress=False)
        rows, columns = (*layer.weight_scale.shape, 1)[:2]
        tiles = weight.view(rows, len(weight) // rows, columns, -1)
        overall = getattr(layer, "weight_global_scale", None)
        if overall is not None:
            overall.copy_(utils.generate_gparam(weight.min(), weight.max()))
        ends = tiles.amin((1, 3)), tiles.amax((1, 3))
        scale, zero = utils.calculate_qparams(*ends, arguments, overall)
        layer.weight_scale.copy_(scale.view_as(layer.weight_scale))
        layer.weight_zero_point.copy_(zero.view_as(layer.weight_zero_point))
        compressor = ModelCompressor.from_pretrained_model(holder)
        compressor.compress_model(holder)
        config.update(compressor.quantization_config.model_dump(mode="json"))
        written = {name: part.clone() for name, part in layer.state_dict().items()}
        compressor.decompress_model(holder)
        return written, layer.weight

    return quantized_by(write) | {"config": config}


def fp8(scale_fmt="float", block=(32, 32)):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = {"quant_method": "fp8", "weight_block_size": block, "scale_fmt": scale_fmt}
    quantizer = types.SimpleNamespace(quantization_config=types.SimpleNamespace(**config))

    def write(weight):
        codes, scales = Fp8Quantize(quantizer).convert({"layer.weight": weight}).values()
        decoded = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, weight.dtype)
        return {"weight": codes, "weight_scale_inv": scales}, decoded

    return quantized_by(write) | {"config": config}


def gpt_oss():
    """transformers rounds to MXFP4 only on a GPU, so these bytes are random."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, digests = {}, {}
    for key, stack in model("gpt_oss").state_dict().items():
        if stack.dim() == 3:
            shape = len(stack), stack.shape[2], stack.shape[1] // 32
            blocks = tensors[f"{key}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = tensors[f"{key}_scales"] = torch.randint(119, 123, shape, dtype=torch.uint8)
            digests[key] = digest(convert_moe_packed_tensors(blocks, scales))
    found = {"tensors": tensors, "digests": digests, "config": {"quant_method": "mxfp4"}}
    return found | {"family": "gpt_oss", "dtype": torch.bfloat16}


def from_fixture(name):
    return torch.load(FIXTURE, weights_only=True)[name]


_IN_FIXTURE = ("gptq", "gptq-act-order", "gptq-8", "gptq-v2", "awq", "w4a16-act-order")
CASES = {
    **{name: functools.partial(from_fixture, name) for name in _IN_FIXTURE},
    "nf4": bitsandbytes,
    "nf4-double": lambda: bitsandbytes(nested=True, storage=torch.bfloat16),
    "bnb-fp4": lambda: bitsandbytes("fp4"),
    "w4a16": lambda: compressed("W4A16", group_size=32),
    "w4a16-asymmetric": lambda: compressed("W4A16_ASYM", group_size=32),
    "w8a16": lambda: compressed("W8A16", strategy="channel", group_size=None),
    "w8a16-asymmetric": lambda: compressed(
        "W8A16", strategy="group", group_size=32, symmetric=False
    ),
    "w8a8": lambda: compressed("W8A8"),
    "nvfp4": lambda: compressed("NVFP4A16"),
    "mxfp4": lambda: compressed("MXFP4A16"),
    "compressed-fp8": lambda: compressed("FP8"),
    "compressed-fp8-blocks": lambda: compressed("FP8_BLOCK", block_structure=[32, 32]),
    "fp8": fp8,
    "fp8-ue8m0": lambda: fp8("ue8m0"),
    "fp8-per-tensor": lambda: fp8(block=None),
    "gpt-oss": gpt_oss,
}


@functools.cache
def case(name):
    return CASES[name]()


def write(name, folder, change=None, **settings):
    """`change` edits the tensors in place, and `settings` the quantization_config."""
    found = case(name)
    plain = model(found.get("family", "mixtral"), found["dtype"])
    plain.save_pretrained(folder)
    tensors = {key: value for key, value in as_stored(plain).items() if key not in found["digests"]}
    tensors = {
        key: value.clone().contiguous() for key, value in (tensors | found["tensors"]).items()
    }
    if change:
        change(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = found["config"] | settings
    (folder / "config.json").write_text(json.dumps(config))
    return folder
