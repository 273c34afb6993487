"""MXFP4, NVFP4 and MXFP8: each backend against the others and against the peers."""

import importlib.util
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dsquant
from dsquant.formats.minifloats import (
    MXFP4,
    MXFP4_ABS_MAX,
    MXFP4_QUEST,
    MXFP8,
    MXFP8_TILES,
    NVFP4,
    ROTATION_SIZES,
)
from dsquant.formats.packing import WEIGHT_DTYPES
from dsquant.kernels import minifloats
from dsquant.kernels.minifloats import dequantize, fake_quantize, quantize
from dsquant.kernels.rotations import rotation_matrix
from tests.fp_quant import oracles
from tests.kernels.test_build import start
from tests.kernels.test_integers import assert_close_product
from tests.support import assert_identical, backend

MX_METHODS = {"abs_max": (MXFP4_ABS_MAX, 3.0), "quest": (MXFP4_QUEST, 1.0)}
SEARCHED = [MXFP4._replace(below=1, above=1), NVFP4._replace(below=2, above=3)]
CODECS = [MXFP4, MXFP4_ABS_MAX, MXFP4_QUEST, NVFP4, MXFP8, *SEARCHED]
needs_torchao = pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="needs torchao")


def spread(rows, cols):
    """Rows of many sizes, with heavy tails."""
    return torch.randn(rows, cols) ** 3 * torch.logspace(-3, 2, rows)[:, None]


def hostile(rows, cols, dtype):
    values = spread(rows, cols)
    values[0] = torch.arange(cols) % 64 / 8 - 4  # ties
    values[1, :32], values[1, 32:64] = 0.0, -0.0
    values[2, :3] = torch.tensor([torch.nan, 1e-42, -1e-30])
    values[3, -1], values[4, :32] = -torch.inf, 0.3
    values[5] *= 1e-37
    values[6] = values[6].sign() * torch.finfo(dtype).max * torch.rand(cols) / 128
    return values.to(dtype)


def everything(values, codec, global_scale, rotation, importance):
    codes, scales = quantize(values, codec, global_scale, rotation, importance)
    decoded = dequantize(codes, scales, codec, global_scale, values.dtype)
    fake = fake_quantize(values, codec, global_scale, rotation, mask=True)
    return [part.cpu() for part in (codes, scales, decoded, *fake)]


@pytest.mark.parametrize(
    ("codec", "size", "dtype"),
    [
        (MXFP4_ABS_MAX, 32, torch.bfloat16),
        (MXFP4_ABS_MAX._replace(ties_to_even=False), None, torch.float16),
        (MXFP4_QUEST, 128, torch.float32),
        (MXFP4_QUEST, None, torch.bfloat16),
        (NVFP4, 16, torch.float16),
        (NVFP4, 64, torch.float32),
        (MXFP8, None, torch.float32),
        (MXFP8_TILES, None, torch.bfloat16),
        (SEARCHED[0], None, torch.float32),
        (SEARCHED[1], None, torch.bfloat16),
    ],
)
def test_backends_agree_bit_for_bit(device, codec, size, dtype):
    rows, cols = 9, max(codec.block, 384)
    values, importance = hostile(rows, cols, dtype), torch.rand(cols)
    rotation = size and torch.linalg.qr(torch.randn(size, size)).Q
    global_scale = torch.rand(rows) * 50 + 1 if codec.block == 16 else 3.0
    actual = everything(values.to(device), codec, global_scale, rotation, importance)
    with backend("reference"):
        assert_identical(actual, everything(values, codec, global_scale, rotation, importance))
    if not codec.above:
        assert_identical(actual[3], actual[2])


@given(st.sampled_from(CODECS), st.integers(0, 20), st.integers(0, 70), st.data())
def test_cpu_equals_reference_at_any_shape(codec, rows, groups, data):
    size = data.draw(st.sampled_from([None, *ROTATION_SIZES]))
    dtype = data.draw(st.sampled_from(WEIGHT_DTYPES))
    cols = groups * max(codec.block, size or 0)
    values = spread(cols, rows).to(dtype).T  # not contiguous
    arguments = (values, codec, 3.0, size and rotation_matrix("gsr", size), None)
    with backend("reference"):
        expected = everything(*arguments)
    with backend(""):
        assert_identical(everything(*arguments), expected)


@pytest.mark.parametrize(
    ("codec", "size", "dtype"),
    [
        (NVFP4, 16, torch.bfloat16),
        (MXFP4_ABS_MAX, 32, torch.float32),
        (NVFP4, 64, torch.float16),
        (MXFP4_QUEST, 128, torch.float32),
    ],
)
def test_hadamard_matrices_and_their_near_misses_round_as_the_reference(device, codec, size, dtype):
    """The last rows rotate onto ties, where the last bit of a sum decides the code."""
    hadamard = rotation_matrix("hadamard", size)
    ties = (torch.randint(-24, 25, (4, 384)) / 4).view(-1, size) @ hadamard.T
    values = torch.cat([hostile(7, 384, dtype), ties.view(4, 384).to(dtype)])
    near_miss = hadamard.clone()
    near_miss[-1, -2] *= -1
    for rotation in (hadamard, near_miss):
        actual = fake_quantize(values.to(device), codec, 1.0, rotation)[0]
        with backend("reference"):
            expected = fake_quantize(values, codec, 1.0, rotation)[0]
        assert_identical(actual.cpu(), expected)


@pytest.mark.parametrize(
    ("codec", "tokens", "cols", "dtype"),
    [
        (MXFP4, 1, 544, torch.float32),
        (NVFP4, 5, 2096, torch.float32),
        (MXFP4, 8, 2112, torch.bfloat16),
        (NVFP4, 2, 48, torch.float16),
    ],
)
def test_the_direct_product_equals_that_of_the_decoded_matrix(device, codec, tokens, cols, dtype):
    weight, inputs = spread(11, cols).to(device) / 100, torch.randn(tokens, cols).to(device, dtype)
    global_scale = torch.logspace(5, 0, 11) if codec is NVFP4 else 1.0
    bias = torch.randn(11).to(device, dtype) if tokens > 1 else None
    stored = (*quantize(weight, codec, global_scale), codec, global_scale)
    actual = minifloats.multiply(inputs, *stored, bias)
    assert_close_product(actual, inputs, dequantize(*stored), bias)


@needs_torchao
@pytest.mark.parametrize("method", MX_METHODS)
def test_mxfp4_bytes_equal_the_formulas_and_torchao_decodes_them(device, method):
    from torchao.prototype.mx_formats.mx_tensor import to_dtype

    codec, global_scale = MX_METHODS[method]
    values, rotation = spread(24, 128), rotation_matrix("hadamard", 32)
    codes, scales, decoded, _, mask = everything(
        values.to(device), codec, global_scale, rotation, None
    )
    expected = oracles.mxfp4(oracles.rotated(values, rotation), method)
    assert_identical([codes, scales, mask], [expected[0], expected[1], expected[3]])
    assert mask.all() == (method == "abs_max")
    theirs = to_dtype(
        codes, scales.view(torch.float8_e8m0fnu), torch.float4_e2m1fn_x2, 32, torch.float32
    )
    torch.testing.assert_close(decoded, theirs / global_scale, rtol=2e-7, atol=0)


@pytest.mark.slow
@oracles.on_cpu
@pytest.mark.parametrize("method", MX_METHODS)
@pytest.mark.parametrize(("kind", "size"), [("hadamard", 32), ("gsr", 128), ("identity", 64)])
def test_mxfp4_equals_the_peers_pseudoquantization(method, kind, size):
    codec, global_scale = MX_METHODS[method]
    values, rotation = spread(64, 256).bfloat16().float(), rotation_matrix(kind, size)
    codec = codec._replace(ties_to_even=False)
    actual = fake_quantize(values, codec, global_scale, rotation, mask=True)
    assert_identical(actual, oracles.pseudoquantize(values, rotation, method))


@needs_torchao
@pytest.mark.parametrize("global_scale", [3.0, 37.5])
def test_nvfp4_bytes_equal_torchaos(device, global_scale):
    values, rotation = torch.randn(24, 128) * 3, rotation_matrix("hadamard", 16)
    actual = everything(values.to(device), NVFP4, global_scale, rotation, None)
    codes, scales, decoded = oracles.nvfp4(oracles.rotated(values, rotation), global_scale)
    assert_identical(actual[:2], [codes, scales])
    torch.testing.assert_close(actual[2], decoded.float(), rtol=3e-7, atol=0)


def test_nvfp4_scales_round_as_e4m3_from_zero_to_saturation(device):
    exact = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    wanted = torch.cat([exact, (exact[1:] + exact[:-1]) / 2, exact * 1.03, torch.tensor([1e4])])
    values = torch.nn.functional.pad(wanted[:, None] * 6, (0, 15))
    scales = quantize(values.to(device), NVFP4)[1].cpu().view(-1)
    assert torch.equal(scales, wanted.clamp(max=448).to(torch.float8_e4m3fn).view(torch.uint8))


def test_mxfp8_bytes_equal_pytorchs_e4m3(device):
    values = (spread(24, 128) * torch.logspace(-6, 0, 32).repeat(4)).bfloat16().float()
    values[3, :32] = 0
    codes, scales, decoded = oracles.mxfp8(values)
    actual = everything(values.to(device), MXFP8, 1.0, None, None)
    assert_identical(actual[:3], [codes, scales, decoded.float()])


@pytest.mark.parametrize(
    ("to_even", "expected"), [(True, [0, 1, 1, 2, 2, 4, 4]), (False, [0, 0.5, 1, 1.5, 2, 3, 4])]
)
def test_ties(device, to_even, expected):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5] + [0] * 9)
    values = torch.cat([ties, -ties])[None].to(device)
    decoded = fake_quantize(values, MXFP4._replace(ties_to_even=to_even))[0][0].cpu()
    assert decoded[:7].tolist() == (-decoded[16:23]).tolist() == expected


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_non_finite_value_shows_in_its_block_alone(codec, fault):
    values = torch.randn(2, 64)
    values[0, 40], values[1] = fault, 0
    decoded = dequantize(*quantize(values, codec), codec)
    assert decoded[0, 32 : 32 + codec.block].isnan().all()
    assert decoded.isnan().sum() == codec.block
    assert not decoded[1].any()


@pytest.mark.parametrize("codec", SEARCHED)
def test_the_search_lowers_the_weighted_error_and_raises_no_blocks(codec):
    values, importance = torch.randn(64, 256), torch.rand(256) ** 8

    def errors(codec, counted):
        decoded = dequantize(*quantize(values, codec, importance=counted), codec)
        return ((decoded - values) ** 2 * importance).view(-1, codec.block).sum(1)

    plain, weighted = errors(codec._replace(below=0, above=0), None), errors(codec, importance)
    assert (weighted <= plain * 1.00001).all()
    assert weighted.sum() < errors(codec, None).sum() < plain.sum()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize(torch.ones(2, 48), MXFP4), "32 do not divide a width of 48"),
        (lambda: quantize(torch.ones(2, 32), NVFP4, 1.0, torch.eye(64)), "64 do not divide"),
        (lambda: quantize(torch.ones(2, 32), NVFP4, 1.0, torch.eye(8)), "rotation's size"),
        (lambda: quantize(torch.ones(2, 32), NVFP4, torch.ones(3)), "2 global scales"),
        (lambda: quantize(torch.ones(2, 32).double(), NVFP4), "float64"),
        (lambda: dequantize(torch.ones(2, 16).byte(), torch.ones(2, 1).byte(), NVFP4), "scales"),
    ],
)
def test_what_would_overrun_a_buffer_is_refused(call, message):
    with pytest.raises(dsquant.DSQuantError, match=message):
        call()


@pytest.mark.slow
def test_triton_compiles_for_sm90():
    pytest.importorskip("triton")
    output, errors = start(
        "-m", "tests.fp_quant.compile_for_sm90", TRITON_INTERPRET=0
    ).communicate()
    assert output, errors
    results = json.loads(output)
    assert len(results) == 6
    assert not any(result["fused"] or result["approximate"] for result in results), results
