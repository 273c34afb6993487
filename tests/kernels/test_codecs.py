"""The codecs against docs/developers/state-format.md, written out as tables, a block at a time."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dsquant import DSQuantError, QuantizedState, kernels
from dsquant.formats.state import Codec, Layout
from dsquant.kernels import reference
from tests.support import backend, same_bytes

CODECS = [Codec(bits, signed) for bits in (8, 4) for signed in (True, False)]
each_codec = pytest.mark.parametrize("codec", CODECS, ids=str)
shapes = st.sampled_from(
    [
        (),
        (1,),
        (31,),
        (257,),
        (2500,),
        (3, 1),
        (5, 129),
        (2, 512),
        (3, 7, 3, 3),
        (2, 3, 300),
        (0, 9),
    ]
)
blocks = st.sampled_from([16, 128, 256])


def levels(codec, scales):
    """The value of every code of one block."""
    if codec.signed:
        per_octave, half = {8: 16, 4: 2}[codec.bits], 2 ** (codec.bits - 1)
        curve = [
            2 ** (k // per_octave) * (1 + k % per_octave / per_octave) - 1 for k in range(half)
        ]
        return np.float32([*curve, np.nan, *(-level for level in curve[:0:-1])]) * scales[0]
    low, high = (int(bits) for bits in scales.view(np.int32))
    if codec.bits == 4 and high - low > 21 << 23:
        return np.float32([0, *scales[0] * 2.0 ** np.arange(12), *scales[1] / [4, 2, 1]])
    step = (high - low) // (2**codec.bits - 2) + 1
    points = [min(low + k * step, high) for k in range(2**codec.bits - 1)]
    return np.int32([0, *points]).view(np.float32)


def each_block(encoded):
    codec, layout, codes, scales = encoded
    codes = codes.cpu().numpy().reshape(layout.rows, layout.codes_shape(codec)[-1])
    scales = scales.cpu().numpy().reshape(layout.rows, *layout.scales_shape(codec)[-2:])
    if codec.bits == 4:
        codes = np.stack([codes % 16, codes // 16], -1).reshape(layout.rows, 2 * codes.shape[1])
    for row in range(layout.rows):
        for block, col in enumerate(range(0, layout.cols, layout.block_size)):
            cols = slice(col, min(col + layout.block_size, layout.cols))
            yield (row, cols), codes[row, cols], levels(codec, scales[row, block])


def sample(shape, signed, seed, decades):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=generator)
    values *= 10 ** (decades * (torch.rand(shape, generator=generator) - 0.5))
    values *= torch.rand(shape, generator=generator) > 0.1  # zeros of both signs
    return values if signed else values * values.sign()


@pytest.mark.sampled
@each_codec
@settings(max_examples=15)
@given(shape=shapes, block=blocks, seed=st.integers(0, 999), decades=st.sampled_from([0, 4, 30]))
def test_codes_are_the_nearest_documented_levels(device, codec, shape, block, seed, decades):
    values, layout = sample(shape, codec.signed, seed, decades), Layout.of(shape, block)
    encoded = kernels.quantize(values.to(device), codec, layout)
    decoded = kernels.dequantize(encoded).cpu()
    assert decoded.shape == shape
    decoded, matrix = (t.view(layout.rows, layout.cols).numpy() for t in (decoded, values))
    for where, codes, table in each_block(encoded):
        assert np.array_equal(decoded[where], table[codes])
        exact, choices = matrix[where].astype(np.float64), table[0 if codec.signed else 1 :]
        best = np.where(exact == 0, 0, np.nanmin(np.abs(exact[:, None] - choices), 1))
        if not codec.signed and table[-3] > 4 * table[-4]:  # what lies between two ranges rises
            best = np.where(exact > table[-1] / 2**10, np.maximum(best, table[-3] - exact), best)
        margin = 1e-5 * (np.abs(exact).max() if codec.signed else exact)
        assert (np.abs(decoded[where] - exact) <= best + margin).all()
        assert np.abs(decoded[where]).max() == pytest.approx(np.abs(exact).max(), rel=2e-7)

    with backend("reference"):
        assert same_bytes(encoded, kernels.quantize(values, codec, layout))
    assert same_bytes(encoded, kernels.quantize(kernels.dequantize(encoded), codec, layout))


@each_codec
@pytest.mark.parametrize("value", [0.0, 1e-45, 1e-38, 1e-33, 1e-29, 1.0, 3e38, 3.4028234e38])
def test_extreme_blocks_stay_finite_and_settle(device, codec, value):
    values = torch.tensor([value, value / 3, 0.0] * 50, device=device)
    state = QuantizedState.from_float(values, bits=codec.bits, signed=codec.signed)
    decoded = state.dequantize()
    assert decoded.isfinite().all()
    assert (decoded[2::3] == 0).all()
    assert decoded[0].item() == pytest.approx(value, rel=1e-6, abs=2.0**-100)
    assert codec.signed or (decoded[0] > 0) == (value > 0)
    assert same_bytes(state, state.clone().copy_(decoded))


@pytest.mark.parametrize("bits", [8, 4])
def test_a_positive_second_moment_never_decodes_to_zero(device, bits):
    values = torch.logspace(-44, 30, 256, device=device)
    decoded = QuantizedState.from_float(values, bits=bits, signed=False).dequantize()
    assert (decoded >= values / 4).all()
    assert (decoded > 0).all()


def spiked(cols, seed, spikes):
    """Rows of second moments within six octaves, but for some that are 2^24 to 2^60 times those."""
    generator = torch.Generator().manual_seed(seed)
    values = 2 ** (6 * torch.rand(24, cols, generator=generator) - 50)
    height = 2 ** (36 * torch.rand(24, 1, generator=generator) + 30)
    is_spike = torch.rand(24, cols, generator=generator).argsort() < spikes
    return torch.where(is_spike, values * height, values), is_spike


@settings(max_examples=6)
@given(cols=st.sampled_from([16, 37, 104, 128]), seed=st.integers(0, 999), spikes=st.integers(1, 4))
def test_spikes_leave_the_other_second_moments_within_an_octave(device, cols, seed, spikes):
    """As many spikes as a block is sure to split for."""
    values, is_spike = spiked(cols, seed, min(spikes, 1 + (cols - spikes) // 33))
    state = QuantizedState.from_float(values.to(device), bits=4, signed=False)
    ratio = state.dequantize().cpu() / values
    assert ratio.min() > 0.66
    assert ratio[~is_spike].max() < 1.34
    assert ratio.max() < 16.1
    for where, codes, table in each_block(state.encoded):
        assert np.array_equal(state.dequantize().cpu().numpy()[where], table[codes])
    assert same_bytes(state, state.clone().copy_(state.dequantize()))
    with backend("reference"):
        assert same_bytes(state, QuantizedState.from_float(values, bits=4, signed=False))


def test_one_tiny_second_moment_does_not_raise_the_others(device):
    values = torch.logspace(0, 9, 128, base=2)
    values[0] = 2.0**-20
    decoded = QuantizedState.from_float(values.to(device), bits=4, signed=False).dequantize()
    assert (decoded.cpu() / values)[1:].max() < 1.6


def test_stochastic_rounding_is_unbiased_beside_a_spike():
    values, is_spike = (t[:1, None] for t in spiked(128, 0, 2))
    evenly = (torch.arange(4096) * 2 + 1).mul(2**19).view(-1, 1, 1).expand(4096, 1, 128)
    codec = Codec(4, signed=False)
    codes, scales = reference.encode_unsigned(codec, values.expand(evenly.shape), evenly)
    mean = reference.decode_unsigned(codec, codes, scales).mean(0, keepdim=True)
    torch.testing.assert_close(mean[~is_spike], values[~is_spike], rtol=1e-3, atol=0)


@each_codec
def test_stochastic_rounding_is_unbiased_in_value(codec):
    values = sample((1, 1, 128), codec.signed, 1, 3).expand(4096, 1, 128)
    evenly = (torch.arange(4096) * 2 + 1).mul(2**19).view(-1, 1, 1).expand(values.shape)
    if codec.signed:
        codes, scales = reference.encode_signed(codec, values, evenly, values * 0 + 1, math.inf)
        decoded = reference.decode_signed(codec, codes, scales)
    else:
        decoded = reference.decode_unsigned(
            codec, *reference.encode_unsigned(codec, values, evenly)
        )
    gap = decoded.amax(0) - decoded.amin(0)
    assert (gap > 0).float().mean() > 0.5
    smallest_gap = scales[0] if codec.signed else 0
    error = (decoded.double().mean(0) - values[0]).abs()
    assert (error <= (gap + smallest_gap) / 4096 + 1e-6 * values[0].abs()).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_any_stride_and_dtype_quantizes_as_its_contiguous_copy(dtype):
    values = torch.randn(700, 3, 260).to(dtype).permute(1, 2, 0)[:, ::2]
    expected = QuantizedState.from_float(values.float().contiguous(), bits=4)
    assert same_bytes(QuantizedState.from_float(values, bits=4), expected)


@pytest.mark.parametrize(
    ("value", "signed", "message"),
    [(math.nan, True, "not finite"), (-math.inf, True, "not finite"), (-2.0, False, "negative")],
)
def test_values_that_a_codec_cannot_hold_are_refused(value, signed, message):
    state = QuantizedState.from_float(torch.rand(300), signed=signed)
    before, values = state.clone(), torch.rand(300)
    values[299] = value
    with pytest.raises(DSQuantError, match=message):
        state.copy_(values)
    assert same_bytes(state, before)


@pytest.mark.parametrize(
    ("shape", "rows", "cols"),
    [
        ((9000,), 1, 9000),
        ((900, 8), 900, 8),
        ((64, 32, 3, 3), 64, 288),
        ((64, 3, 3, 3), 64, 27),
        ((8, 100, 512), 800, 512),
    ],
)
def test_rows_fold_trailing_dimensions_but_never_the_first(shape, rows, cols):
    layout = Layout.of(shape, 256)
    assert (layout.rows, layout.cols) == (rows, cols)
