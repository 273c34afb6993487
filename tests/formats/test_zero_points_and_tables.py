"""The formats of version 2, against their peers and across the backends."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dsquant import DSQuantError, QuantizedWeight, quantize_weights
from dsquant.formats.packing import Packing, packing_for
from dsquant.kernels import weights as weight_kernels
from dsquant.observers import MinMaxObserver
from tests.hf.support import TOKENS, logits, tiny
from tests.kernels.test_integers import DTYPES, LAYOUTS, hostile, raw
from tests.support import ROOT, TRITON, backend


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_the_zero_point_grid_is_that_of_compressed_tensors(bits, symmetric):
    from compressed_tensors import quantization as theirs
    from compressed_tensors.quantization.utils import calculate_qparams

    values = torch.randn(24, 128) + torch.linspace(-4, 4, 24)[:, None]  # some rows have one sign
    ours = QuantizedWeight.from_float(values, f"int{bits}_zp", symmetric=symmetric)
    grid = theirs.QuantizationArgs(num_bits=bits, symmetric=symmetric, group_size=64)
    scales, zeros = calculate_qparams(*values.view(24, 2, 64).aminmax(dim=2), grid)
    assert torch.equal(ours.parts["scales"], scales)
    assert symmetric or torch.equal(ours.parts["zeros"].int() - 2 ** (bits - 1), zeros.int())
    differs = ours.dequantize() != theirs.fake_quantize(values, scales, zeros, grid)
    assert differs.float().mean() < 1e-3  # it adds the zero point first, which can make a tie


@given(st.sampled_from(LAYOUTS), st.sampled_from([4, 8]), st.booleans(), st.integers(-20, 20))
def test_with_a_zero_point_zero_is_exact_and_the_rest_within_half_a_step(
    layout, bits, symmetric, power
):
    shape, size, dim = layout
    values = torch.randn(shape) * 10.0**power * (torch.rand(shape) < 0.8)
    options = {"group_size": size, "group_dim": dim, "symmetric": symmetric}
    weight = QuantizedWeight.from_float(values, f"int{bits}_zp", **options)
    steps = weight.parts["scales"].repeat_interleave(size, dim)
    assert ((weight.dequantize() - values).abs() <= 0.501 * steps).all()
    assert not weight.dequantize()[values == 0].any()


@pytest.mark.parametrize(("format", "theirs"), [("nf4", "nf4"), ("bnb_fp4", "fp4")])
def test_tables_round_as_bitsandbytes_does(format, theirs):
    from bitsandbytes import functional

    values = torch.randn(32, 128)
    codes, state = functional.quantize_4bit(values, quant_type=theirs)
    ours = QuantizedWeight.from_float(values, format)
    assert torch.equal(ours.parts["scales"].flatten(), state.absmax)
    assert torch.equal(ours.dequantize(), functional.dequantize_4bit(codes, state))


def test_fp8_rounds_as_pytorch_does():
    values = torch.randn(32, 128) * torch.logspace(-5, 0, 128)
    ours = QuantizedWeight.from_float(values, "fp8", group_size=128)
    scales = ours.parts["scales"]
    assert torch.equal(
        ours.dequantize(), (values / scales).to(torch.float8_e4m3fn).float() * scales
    )


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("format", ["nf4", "fp8"])
@pytest.mark.parametrize("device", ["cpu", TRITON], indirect=True)
def test_backends_decode_tables_alike(device, format, dtype):
    for shape, size, dim in LAYOUTS:
        packing = packing_for(format, shape, dtype, group_size=size, group_dim=dim)
        parts = weight_kernels.quantize(packing, hostile(shape, dtype).to(device))
        with backend("reference"):
            expected = weight_kernels.dequantize(packing, parts)
        assert torch.equal(raw(weight_kernels.dequantize(packing, parts)), raw(expected))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("format", ["int4_zp", "nf4"])
def test_calibration_lowers_the_error(family, format):
    def error(**options):
        quantized = quantize_weights(tiny(family), format, **options)
        return (logits(quantized) - logits(tiny(family))).square().mean()

    assert 0 < error(calibration=[TOKENS]) < error()


def test_an_observer_is_given_the_integer_zero_point():
    plain, observed = (
        quantize_weights(torch.nn.Linear(64, 8).apply(fill), "int4_zp", observer=observer).weight
        for observer in (None, MinMaxObserver)
        for fill in [
            lambda layer: layer.weight.data.copy_(torch.arange(512).view(8, 64).sin() + 0.5)
        ]
    )
    torch.testing.assert_close(observed.parts, plain.parts)


def act_ordered(order_rows=0):
    """A weight with shuffled columns, and its values."""
    stored = QuantizedWeight.from_float(torch.randn(12, 64), "int4_zp", group_size=16)
    rows = order_rows or 12
    positions = torch.stack([torch.randperm(64) for _ in range(12 // rows)])
    packing = dataclasses.replace(stored.packing, order_rows=order_rows)
    weight = QuantizedWeight(
        packing, stored.parts | {"order": (positions - torch.arange(64)).int()}
    )
    return weight, stored.dequantize().gather(1, positions.repeat_interleave(rows, 0))


@pytest.mark.parametrize("order_rows", [0, 6])
def test_an_order_of_columns_follows_the_rows(order_rows):
    (weight, values), (other, others) = act_ordered(order_rows), act_ordered(order_rows)
    indices, linear = torch.tensor([7]), torch.nn.functional.linear
    assert torch.equal(weight[6:].dequantize(), values[6:])
    assert torch.equal(weight[:, 16:32].dequantize(), values[:, 16:32])
    assert torch.equal(torch.nn.functional.embedding(indices, weight), values[indices])
    assert torch.equal(torch.cat([weight, other]).dequantize(), torch.cat([values, others]))
    assert torch.cat(weight.chunk(2)).packing == weight.packing
    for inputs in (torch.randn(2, 64), torch.randn(20, 64)):
        torch.testing.assert_close(linear(inputs, weight), linear(inputs, values))
    with pytest.raises(DSQuantError, match="act-order"):
        weight.copy_(others)
    weight.parts["order"][0, 3] += 1
    with pytest.raises(DSQuantError, match="damaged"):
        weight_kernels.check(weight.packing, weight.parts, "weight")


def test_version_2_files_open():
    cases = torch.load(ROOT / "tests/fixtures/weights_v2.pt", weights_only=True)
    assert len(cases) == 8
    for case in cases:
        flat = QuantizedWeight.from_flat(Packing.from_dict(case["packing"]), case["flat"])
        assert flat.packing.to_dict() == case["packing"]
        assert torch.equal(case["weight"].dequantize(), case["decoded"])
        assert torch.equal(flat.dequantize(), case["decoded"])
    assert packing_for("int4", (2, 64), torch.float32).to_dict()["version"] == 1
