"""`quantize_weights` with "mxfp4" and "nvfp4"."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional

import dsquant
from dsquant.formats.packing import Packing
from dsquant.kernels.rotations import rotation_matrix
from dsquant.tensors import QuantizedWeight
from tests.fp_quant import oracles
from tests.fp_quant.oracles import distance
from tests.support import ROOT, assert_identical

FORMATS = ["mxfp4", "nvfp4"]
FIXTURE = ROOT / "tests/fixtures/fp4_weights_v1.pt"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [1, 6, 20])
@pytest.mark.parametrize("format", FORMATS)
def test_a_layer_and_its_gradient_are_those_of_the_decoded_weight(format, tokens, dtype):
    layer = dsquant.quantize_weights(nn.Linear(96, 21, dtype=dtype), format)
    inputs, grad = torch.randn(tokens, 96).to(dtype), torch.randn(tokens, 21).to(dtype)
    output, weight = layer(inputs.requires_grad_()), layer.weight.dequantize().double()
    output.backward(grad)
    bound = 2 * torch.finfo(dtype).eps
    assert output.dtype == dtype
    assert distance(output, inputs.double() @ weight.T + layer.bias) < bound
    assert distance(inputs.grad, grad.double() @ weight) < bound


@pytest.mark.parametrize(("format", "bits"), [("mxfp4", 4.25), ("nvfp4", 4.5 + 32 / 256)])
def test_torchao_decodes_the_bytes_and_its_own_are_no_closer(format, bits):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor, to_dtype

    values = torch.randn(64, 256) * 0.02
    weight = QuantizedWeight.from_float(values, format)
    assert weight.packing.nbytes * 8 == bits * values.numel()
    if format == "mxfp4":
        kind = (torch.float4_e2m1fn_x2, 32)
        read = to_dtype(
            weight.codes, weight.scales.view(torch.float8_e8m0fnu), *kind, torch.float32
        )
        theirs = MXTensor.to_mx(values, *kind).dequantize(torch.float32)
    else:
        steps = weight.scales.view(torch.float8_e4m3fn).float() / weight.global_scales
        read = oracles.e2m1_values(weight.codes) * steps.repeat_interleave(16, 1)
        theirs = oracles.nvfp4(values, 2688 / values.abs().max().item())[2]
    assert torch.equal(weight.dequantize(), read)
    assert distance(read, values) < 0.99 * distance(theirs, values) < 0.12


@pytest.mark.parametrize("format", FORMATS)
def test_rows_are_quantized_alone_at_any_size(format):
    values = torch.randn(8, 64) * torch.logspace(-25, 15, 8)[:, None]
    values[3] = 0
    whole = QuantizedWeight.from_float(values, format)
    assert_identical(whole[2:5].parts, QuantizedWeight.from_float(values[2:5], format).parts)
    errors = (whole.dequantize() - values).abs().amax(1)
    assert (errors <= values.abs().amax(1) / 4).all()


@pytest.mark.parametrize("tokens", [3, 20])
@pytest.mark.parametrize("format", FORMATS)
def test_activations_are_rounded_when_asked(format, tokens):
    plain, inputs = nn.Linear(64, 24), torch.randn(tokens, 64, requires_grad=True)
    layer = dsquant.quantize_weights(copy.deepcopy(plain), format, activations=True)
    weight = layer.weight.dequantize()
    assert distance(weight, plain.weight) < 0.13
    if format == "mxfp4":
        rotation = rotation_matrix("hadamard", 32)
        rounded = oracles.mxfp4(oracles.rotated(inputs, rotation), "abs_max")[2]
        rounded = oracles.rotated(rounded, rotation.T)
    else:
        rows = inputs.detach().split(1)
        rounded = torch.cat([oracles.nvfp4(row, 2688 / row.abs().max().item())[2] for row in rows])
    output = layer(inputs)
    torch.testing.assert_close(output, functional.linear(rounded.float(), weight, plain.bias))
    output.sum().backward()
    torch.testing.assert_close(inputs.grad, weight.sum(0).expand_as(inputs))


def test_a_rotated_weight_can_be_summed_over_its_outputs():
    """As a decoder that is tied to its encoder does."""
    weight = dsquant.quantize_weights(nn.Linear(64, 96), "mxfp4", activations=True).weight
    inputs = torch.randn(20, 96)
    assert (
        distance(torch.addmm(torch.zeros(64), inputs, weight), inputs @ weight.dequantize()) < 0.2
    )


@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_gpt2_with_its_conv1d_and_tied_embedding(format, activations):
    import transformers

    config = transformers.GPT2Config(vocab_size=51, n_embd=64, n_layer=1, n_head=2, n_positions=16)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(51, (2, 9))
    exact = model(tokens).logits
    dsquant.quantize_weights(model, format, include="*", activations=activations)
    assert model.lm_head.weight is model.transformer.wte.weight
    logits = model(tokens).logits
    gap = distance(logits, dsquant.dequantize_weights(model)(tokens).logits)
    assert 0.01 < gap < 0.2 if activations else gap < 1e-5
    assert distance(logits, exact) < 0.3


@pytest.mark.parametrize("format", FORMATS)
def test_calibration_lowers_the_error_of_the_outputs(format):
    plain, inputs = nn.Linear(128, 64), torch.randn(256, 128) * torch.rand(128) ** 6
    nn.init.normal_(plain.weight)
    default, calibrated = (
        dsquant.quantize_weights(copy.deepcopy(plain), format, calibration=batches)(inputs)
        for batches in (None, [inputs])
    )
    assert distance(calibrated, plain(inputs)) < 0.97 * distance(default, plain(inputs))


@pytest.mark.parametrize(
    ("width", "options", "message"),
    [
        (48, {"format": "mxfp4"}, r"first: mxfp4's groups of 32 .* \(8, 48\)"),
        (24, {"format": "nvfp4"}, "first: nvfp4's groups of 16"),
        (64, {"format": "nvfp4", "group_size": 64}, "group_size=64: nvfp4 has groups of 16"),
        (64, {"format": "mxfp4", "activations": "yes"}, "activations='yes'"),
        (64, {"format": "mxfp4", "symmetric": True}, "unknown option 'symmetric'"),
    ],
)
def test_what_does_not_fit_is_named(width, options, message):
    with pytest.raises(dsquant.DSQuantError, match=message):
        dsquant.quantize_weights(nn.ModuleDict({"first": nn.Linear(width, 8)}), **options)


@pytest.mark.parametrize(
    ("format", "part", "fault"),
    [("mxfp4", "scales", 0xFF), ("nvfp4", "scales", 0x7F), ("nvfp4", "global_scales", -1.0)],
)
def test_damaged_scales_are_not_loaded(format, part, fault):
    layer = dsquant.quantize_weights(nn.Linear(64, 8), format)
    state = copy.deepcopy(layer.state_dict())
    state["weight"].parts[part][3] = fault
    with pytest.raises(dsquant.DSQuantError, match="weight is damaged"):
        layer.load_state_dict(state)


def test_the_first_stored_version_still_opens():
    stored = torch.load(FIXTURE, weights_only=True)
    assert len(stored) == 4
    for weight, values in stored:
        torch.testing.assert_close(weight.dequantize(), values, rtol=0, atol=1e-6)
        assert Packing.from_dict(weight.packing.to_dict()) == weight.packing
        file = io.BytesIO()
        torch.save(weight, file)
        again = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        assert_identical(again.parts, weight.parts)
