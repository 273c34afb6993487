"""Group-wise integers in each backend, against DeepSpeed's quantizer and against each other."""

import platform

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dsquant import DSQuantError, QuantizedWeight
from dsquant.formats.packing import packing_for
from dsquant.kernels import cpu
from dsquant.kernels import weights as weight_kernels
from dsquant.kernels.cpu import integers as cpu_integers
from dsquant.weights.slots import Slot
from tests.kernels.test_large import untouched_zeros
from tests.support import OTHER_VECTORS, TRITON, backend

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# Shape, group size and group dimension: whole vectors, tails, odd groups, and columns.
LAYOUTS = [
    ((9, 192), 64, 1),
    ((5, 60), 6, 1),
    ((3, 18), 3, 1),
    ((2, 200), 200, 1),
    ((24, 38), 8, 0),
    ((3, 6, 10), 3, 1),
    ((96,), 32, 0),
    ((33, 80), 16, 1),  # more than one of Triton's tiles
    ((48, 50), 24, 0),
]


def raw(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)


def assert_same_parts(actual, expected):
    assert actual.keys() == expected.keys()
    for name in actual:
        assert torch.equal(raw(actual[name]), raw(expected[name])), name


def hostile(shape, dtype):
    """Rows of very different sizes, constant and signed-zero groups, and ties."""
    values = torch.randn(shape).view(shape[0], -1)
    values *= 10.0 ** torch.linspace(-7, 3, len(values))[:, None]
    flat = values.view(-1)
    flat[:6], flat[6:12], flat[12:18] = -0.0, 0.37, torch.tensor([0, 0.5, 1.5, 2.5, 7.5, 15])
    return values.view(shape).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("bits", [4, 8])
def test_deepspeed_layout_is_read_and_written_bit_for_bit(device, bits, dtype):
    from deepspeed.inference.quantization import utils

    options = {"deepspeed_codes": True} if bits == 8 and dtype != torch.float32 else {}
    for group_dim in (0, 1):
        config = {"num_bits": bits, "group_size": 16, "group_dim": group_dim, "symmetric": False}
        values = torch.randn(32, 48).to(dtype)
        theirs = torch.nn.Parameter(values.clone(), requires_grad=False)
        utils._quantize_param(theirs, config)
        ours = QuantizedWeight.from_float(
            values.to(device), f"int{bits}", group_size=16, group_dim=group_dim, **options
        )
        assert torch.equal(raw(ours.to_flat()), raw(theirs.data))

        codes, scales, mins = theirs.deconcat(theirs.data)
        codes, decoder = codes.view(torch.uint8), theirs.dequantizer
        codes = decoder._decompress_uint4_to_uint8(codes) if bits == 4 else codes
        expected = decoder._dequantize_int8(codes.unflatten(group_dim, (-1, 16)), scales, mins)
        read = QuantizedWeight.from_flat(ours.packing, theirs.data.to(device))
        assert torch.equal(raw(read.dequantize()), raw(expected.view(32, 48)))


@pytest.mark.parametrize("key", ["post_init_quant", "quantized_initialization"])
def test_deepspeeds_own_block_gets_deepspeeds_int8_bytes(key):
    from deepspeed.inference.quantization import utils

    from dsquant.deepspeed.config import block

    given = {"num_bits": 8, "group_size": 16, "group_dim": 1, "symmetric": False}
    config = {"weight_quantization": {key: {"fc": given} if key == "post_init_quant" else given}}
    settings = block.read_initialization(config) or block.read_post_init(config)["fc"]
    layer = torch.nn.Linear(48, 32, dtype=torch.bfloat16).requires_grad_(False)
    packing = settings.packing("fc", Slot(layer))
    ours = packing.flatten(weight_kernels.quantize(packing, layer.weight), torch.bfloat16)
    utils._quantize_param(layer.weight, given)
    assert torch.equal(raw(ours), raw(layer.weight.data))


def check_against_reference(device, format, dtype, layouts):
    for number, (shape, size, dim) in enumerate(layouts):
        for symmetric in (False, True):
            options = {"group_size": size, "group_dim": dim, "symmetric": symmetric}
            packing, values = packing_for(format, shape, dtype, **options), hostile(shape, dtype)
            low = torch.randn(packing.parts["scales"].shape) / 4
            ranges = (low, low + torch.rand_like(low)) if number % 3 == symmetric + 1 else None
            with backend("reference"):
                expected = weight_kernels.quantize(packing, values, ranges)
                decoded = weight_kernels.dequantize(packing, expected)
            actual = weight_kernels.quantize(packing, values.to(device), ranges)
            assert_same_parts(actual, expected)
            assert torch.equal(raw(weight_kernels.dequantize(packing, actual)), raw(decoded))


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("format", ["int4", "int8", "int4_zp", "int8_zp"])
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("triton", marks=pytest.mark.slow)], indirect=True
)
def test_backends_agree_bit_for_bit(device, format, dtype):
    check_against_reference(device, format, dtype, LAYOUTS)


def test_threads_and_chunks_change_nothing():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        layouts = [((1030, 1088), 64, 1), ((1088, 1030), 32, 0)]
        check_against_reference("cpu", "int4", torch.bfloat16, layouts)
        for shape, size, dim in layouts:
            check_product("cpu", "int4", torch.bfloat16, shape, size, dim, 2)
    finally:
        torch.set_num_threads(threads)


@settings(max_examples=30)
@given(st.sampled_from(LAYOUTS), st.sampled_from([4, 8]), st.booleans(), st.integers(-20, 20))
def test_the_error_is_at_most_half_a_step(layout, bits, symmetric, power):
    shape, size, dim = layout
    values = torch.randn(shape) * 10.0**power
    options = {"group_size": size, "group_dim": dim, "symmetric": symmetric}
    error = QuantizedWeight.from_float(values, f"int{bits}", **options).dequantize() - values
    groups = values.unflatten(dim, (-1, size))
    extent = groups.amax(dim + 1) - groups.amin(dim + 1)
    extent = 2 * groups.abs().amax(dim + 1) if symmetric else extent
    worst = error.unflatten(dim, (-1, size)).abs().amax(dim + 1)
    assert (worst <= extent / (2**bits - 1) * 0.501).all()


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("ranges", [None, (-0.03, 0.04)])
def test_no_other_int8_code_decodes_nearer(device, dtype, symmetric, ranges):
    values = (torch.randn(32, 64) * 0.02).to(dtype)
    packing = packing_for("int8", values.shape, dtype, symmetric=symmetric)
    parts = weight_kernels.quantize(
        packing, values.to(device), ranges and tuple(torch.tensor(ranges))
    )
    error = (weight_kernels.dequantize(packing, parts).cpu().double() - values).abs()
    levels = (torch.arange(256) - 128 * symmetric).to(dtype)
    every_value = levels / parts["scales"].cpu() + (0 if symmetric else parts["mins"].cpu())
    least = (every_value[:, None].double() - values[..., None]).abs().amin(2)
    assert torch.equal(error, least)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_reciprocal_rounds_as_the_quotient_for_every_code_and_scale(dtype):
    """Triton's decode relies on it."""
    infinity = torch.tensor(torch.inf, dtype=dtype).view(torch.int16).item()
    scales = torch.arange(1, infinity + 1, dtype=torch.int16).view(dtype)[:, None]
    scales, levels = scales[(8 / scales[:, 0]).isfinite()], torch.arange(256.0)
    assert torch.equal((levels * (1 / scales.float())).to(dtype), levels.to(dtype) / scales)


def test_how_codes_were_chosen_is_no_part_of_the_format():
    ours, theirs = (
        packing_for("int8", (4, 64), torch.bfloat16, deepspeed_codes=flag) for flag in (False, True)
    )
    assert ours == theirs
    assert ours.to_dict() == theirs.to_dict()
    with pytest.raises(DSQuantError, match="deepspeed_codes='no': should be true or false"):
        packing_for("int8", (4, 64), torch.bfloat16, deepspeed_codes="no")


def test_given_ranges_clamp(device):
    packing = packing_for("int4", (1, 6), torch.float32, group_size=6)
    values = torch.tensor([[-9, 0, 1.2, 2.6, 15, 99]], device=device)
    parts = weight_kernels.quantize(packing, values, (torch.tensor(0.0), torch.tensor(15.0)))
    torch.testing.assert_close(
        weight_kernels.dequantize(packing, parts).cpu(), torch.tensor([[0.0, 0, 1, 3, 15, 15]])
    )
    for low, high in [(1.0, 0.0), (0.0, torch.inf), ([0.0, 0.0], 1.0)]:
        with pytest.raises(DSQuantError, match="ranges"):
            weight_kernels.quantize(packing, values, (torch.tensor(low), torch.tensor(high)))


def test_narrow_and_constant_groups_keep_finite_scales(device):
    """In float16 DeepSpeed's scale overflows, and the first row collapses to its minimum."""
    values = torch.stack([torch.linspace(0, 2e-3, 64), torch.full((64,), 0.3)]).half().to(device)
    weight = QuantizedWeight.from_float(values, "int8")
    assert weight.parts["scales"].isfinite().all()
    torch.testing.assert_close(weight.dequantize(), values, rtol=0, atol=1e-5)
    weight.parts["scales"][1] = torch.inf  # as DeepSpeed writes it
    weight_kernels.check(weight.packing, weight.parts, "weight")
    assert torch.equal(weight.dequantize()[1], values[1])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf, 6e4])
def test_values_that_cannot_be_stored_are_refused(bad):
    values = torch.ones(4, 64, dtype=torch.float16)
    values[2, 5], values[2, 6] = bad, -3e4
    with pytest.raises(DSQuantError, match="too wide" if bad == 6e4 else "not finite"):
        QuantizedWeight.from_float(values)


def assert_close_product(actual, inputs, weight, bias):
    """Each output is within a rounding of its dtype, and float32's error for its own terms."""
    assert actual.dtype == inputs.dtype
    inputs, weight = inputs.double(), weight.double()
    expected = inputs @ weight.T + (0 if bias is None else bias)
    limits = torch.finfo(actual.dtype)
    bound = limits.eps * (expected.abs() + limits.tiny) + 1e-6 * (inputs.abs() @ weight.abs().T)
    assert ((actual - expected).abs() <= bound).all()


@pytest.mark.parametrize(
    ("format", "dtype", "width", "size", "tokens", "symmetric"),
    [
        ("int4", torch.bfloat16, 2112, 64, 8, False),
        ("int4", torch.float16, 528, 48, 3, True),
        ("int8", torch.float32, 2064, 16, 1, False),
        ("int8", torch.bfloat16, 64, 32, 2, True),
    ],
    ids=str,
)
@pytest.mark.parametrize("device", [TRITON], indirect=True)
def test_tritons_product_is_exact_to_float32(device, format, dtype, width, size, tokens, symmetric):
    """With rows of many sizes, and codes and inputs that start at awkward addresses."""
    packing = packing_for(format, (11, width), dtype, group_size=size, symmetric=symmetric)
    parts = weight_kernels.quantize(
        packing, (torch.randn(11, width) * torch.logspace(-2, 1, 11)[:, None]).to(device)
    )
    codes = parts["codes"]
    parts["codes"] = torch.cat([codes[0, :2], codes.flatten()])[2:].view(codes.shape)
    inputs = torch.randn(tokens * width + 1).to(device, dtype)[1:].view(tokens, width)
    bias = torch.randn(11).to(device, dtype)
    if format == "int4":
        codes = torch.stack([codes >> 4, codes & 15], -1)
    weight = (codes.view(11, -1, size).double() - packing.zero_code) / parts["scales"][..., None]
    weight += 0 if symmetric else parts["mins"][..., None]
    assert_close_product(
        weight_kernels.product(packing, inputs, parts, 1, bias), inputs, weight.flatten(1), bias
    )


def check_product(device, format, dtype, shape, size, dim, tokens, symmetric=False):
    options = {"group_size": size, "group_dim": dim, "symmetric": symmetric}
    weight = QuantizedWeight.from_float(torch.randn(shape).to(device, dtype), format, **options)
    inputs = torch.randn(shape[dim], tokens).to(device, dtype).T
    bias = torch.randn(shape[1 - dim]).to(device, dtype) if tokens > 1 else None
    actual = weight_kernels.product(weight.packing, inputs, weight.parts, dim, bias)
    decoded = weight.dequantize().double()
    expected = inputs.double() @ (decoded.T if dim else decoded) + (0 if bias is None else bias)
    assert actual.dtype == dtype
    tolerance = max(2 * torch.finfo(dtype).eps, 2e-6) * expected.abs().max().item()
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("format", "dtype", "shape", "size", "dim", "tokens", "symmetric"),
    [
        ("int4", torch.bfloat16, (7, 576), 64, 1, 1, False),
        ("int4", torch.float32, (6, 4800), 192, 1, 2, False),
        ("int4", torch.float32, (5, 120), 24, 1, 3, True),
        ("int4", torch.float32, (9, 30), 6, 1, 2, False),
        ("int4", torch.float32, (128, 150), 64, 0, 2, False),
        ("int8", torch.float16, (3, 320), 64, 1, 8, False),
        ("int8", torch.float32, (40, 37), 5, 0, 1, True),
        ("int4_zp", torch.bfloat16, (7, 576), 64, 1, 2, False),
        ("int8_zp", torch.float32, (5, 96), 16, 1, 1, True),
        ("int8_zp", torch.float32, (40, 37), 5, 0, 3, False),
    ],
    ids=str,
)
def test_the_product_of_a_few_tokens(device, format, dtype, shape, size, dim, tokens, symmetric):
    check_product(device, format, dtype, shape, size, dim, tokens, symmetric)


@pytest.mark.parametrize("input_dim", [0, 1])
@pytest.mark.parametrize("group_dim", [0, 1])
def test_a_few_tokens_never_decode_the_whole_weight(monkeypatch, input_dim, group_dim):
    weight = QuantizedWeight.from_float(torch.randn(1280, 1024), group_dim=group_dim)
    inputs, decoded, sizes = torch.randn(3, weight.shape[input_dim]), weight.dequantize(), []
    real = cpu_integers.dequantize
    monkeypatch.setattr(
        cpu_integers, "dequantize", lambda *args: (sizes.append(args[2].numel()), real(*args))
    )
    actual = weight_kernels.product(weight.packing, inputs, weight.parts, input_dim)
    expected = inputs @ (decoded.T if input_dim else decoded)
    torch.testing.assert_close(actual, expected, rtol=0, atol=3e-4)
    assert sizes == ([] if input_dim == group_dim else [1 << 20, 1 << 18])


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are for x86")
@pytest.mark.parametrize("flags", OTHER_VECTORS)
def test_the_portable_vector_code_agrees(monkeypatch, flags):
    def forget():
        for cached in (
            cpu.build.toolchain,
            cpu_integers.codec_library,
            cpu_integers.product_library,
        ):
            cached.cache_clear()

    monkeypatch.setenv("DSQUANT_CXXFLAGS", flags)
    forget()
    try:
        check_against_reference("cpu", "int4", torch.float16, LAYOUTS)
        check_against_reference("cpu", "int4_zp", torch.float16, LAYOUTS)
        check_product("cpu", "int4", torch.float16, (7, 576), 64, 1, 2)
        check_product("cpu", "int4", torch.float16, (128, 150), 64, 0, 2)
        assert flags.split()[-1] in cpu.build.toolchain().command
    finally:
        forget()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_tokens_of_any_size_do_not_disturb_each_other(dtype):
    weight = QuantizedWeight.from_float(torch.randn(5, 192).to(dtype))
    sizes = torch.tensor([1, 2.0**-60, 2.0**60, 0, 1, 1])[:, None]
    inputs = (torch.randn(192) * sizes).to(dtype)
    inputs[4, 7], inputs[5, 190] = torch.nan, torch.inf
    outputs = weight_kernels.product(weight.packing, inputs, weight.parts, 1)
    alone = weight_kernels.product(weight.packing, inputs[:1], weight.parts, 1)
    assert torch.equal(outputs[:4], (alone * sizes[:4]).to(dtype))
    assert not outputs[4:].isfinite().any()


def test_float32_inputs_meet_exactly_the_values_that_a_bfloat16_weight_decodes_to():
    weight, inputs = QuantizedWeight.from_float(torch.randn(5, 64).bfloat16()), torch.randn(1, 64)
    expected = inputs @ weight.dequantize().float().T
    torch.testing.assert_close(
        weight_kernels.product(weight.packing, inputs, weight.parts, 1), expected
    )


@pytest.mark.slow
def test_the_product_reaches_past_two_to_the_31():
    packing = packing_for("int4", (2**17 + 3, 2**14), torch.bfloat16)
    parts = {
        name: untouched_zeros(part.nbytes // part.dtype.itemsize, part.dtype).view(part.shape)
        for name, part in packing.parts.items()
    }
    parts["scales"].fill_(1)
    parts["codes"][-1, -1] = 0x35
    outputs = weight_kernels.product(packing, torch.ones(1, 2**14, dtype=torch.bfloat16), parts, 1)
    assert (outputs[0, -1], outputs.count_nonzero()) == (8, 1)
