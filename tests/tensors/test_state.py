import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dsquant import DSQuantError, QuantizedState
from tests.support import same_bytes

pytestmark = pytest.mark.torch_versions

each_bits = pytest.mark.parametrize("bits", [8, 4])


def make(*shape, bits=8, signed=True):
    values = torch.randn(shape) if signed else torch.rand(shape) + 0.1
    return QuantizedState.from_float(values, bits=bits, signed=signed)


@pytest.mark.parametrize(("bits", "error"), [(8, 0.02), (4, 0.2)])
def test_copy_encodes_and_decodes(bits, error):
    values, state = torch.randn(5, 301), QuantizedState.zeros((5, 301), bits=bits)
    assert state.count_nonzero() == 0
    assert state.copy_(values) is state
    assert (state.codes.dtype, state.codes.shape) == (torch.uint8, (5, 301 if bits == 8 else 151))
    decoded = torch.empty(5, 301, dtype=torch.float64).copy_(state)
    assert torch.equal(decoded.float(), state.dequantize())
    assert 0 < (decoded - values).abs().max() < error * values.abs().max()


def test_copy_between_states_keeps_bytes_or_converts():
    source = make(3, 300)
    assert same_bytes(QuantizedState.zeros((3, 300)).copy_(source), source)
    narrower = QuantizedState.zeros((3, 300), bits=4).copy_(source)
    assert same_bytes(narrower, QuantizedState.from_float(source.dequantize(), bits=4))
    with pytest.raises(DSQuantError, match=r"shape \(900,\) into a state of \(3, 300\)"):
        source.copy_(torch.zeros(900))


@each_bits
@pytest.mark.parametrize("signed", [True, False])
@given(ends=st.lists(st.integers(0, 1001), min_size=2, max_size=2), nested=st.integers(0, 9))
def test_a_flat_slice_at_any_offset_writes_through(bits, signed, ends, nested):
    start, stop = sorted(ends)
    state = make(1001, bits=bits, signed=signed)
    outer = max(start - nested, 0)
    view = state[outer:].narrow(0, start - outer, stop - start)
    expected = state.dequantize()
    assert torch.equal(view.dequantize(), expected[start:stop])

    before = expected.clone()
    expected[start:stop] = torch.rand(stop - start) * 2
    view.data.copy_(expected[start:stop])
    assert same_bytes(state, QuantizedState.from_float(expected, bits=bits, signed=signed))
    untouched = torch.ones(1001, dtype=torch.bool)
    untouched[start // 256 * 256 : stop // 256 * 256 + 256] = False
    assert torch.equal(state.dequantize()[untouched], before[untouched])

    state.zero_()
    assert view.count_nonzero() == 0


VIEWS = {
    "rows": lambda t: t[1:3],
    "row": lambda t: t[-1],
    "element": lambda t: t[2][1][7],
    "middle": lambda t: t[:, 1:],
    "whole blocks": lambda t: t[..., 256:],
    "flat": lambda t: t.view(-1),
    "reshaped slice": lambda t: t.reshape(6, -1)[1:4].flatten()[5:],
    "chunk": lambda t: t.chunk(3)[1],
    "detached": lambda t: t.detach(),
    "empty": lambda t: t[4:],
}


@each_bits
@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("inference", [False, True])
def test_views_read_and_write_what_a_plain_view_would(bits, name, inference):
    with torch.inference_mode(inference):
        state = make(4, 3, 301, bits=bits)
        plain, view = state.dequantize(), VIEWS[name](state)
        assert isinstance(view, QuantizedState)
        assert torch.equal(view.dequantize(), VIEWS[name](plain))
        view.fill_(0.5)
        VIEWS[name](plain).fill_(0.5)
        assert same_bytes(state, QuantizedState.from_float(plain, bits=bits))


@pytest.mark.parametrize(
    "action",
    [
        lambda t: t.t(),
        lambda t: t[:, 3:9],
        lambda t: t[:, 3],
        lambda t: t[::2],
        lambda t: t.t_(),
        lambda t: t.resize_(5),
        lambda t: t.view(torch.int32),
        lambda t: t.as_strided((2,), (1,)),
        lambda t: setattr(t, "data", torch.zeros(4, 300)),
        lambda t: setattr(t, "data", QuantizedState.zeros((4, 300), signed=False)),
    ],
)
def test_what_cannot_alias_raises(action):
    state = make(4, 300)
    before = state.clone()
    with pytest.raises(DSQuantError, match="QuantizedState"):
        action(state)
    assert state.shape == (4, 300)
    assert same_bytes(state, before)


def test_assigning_data_takes_the_other_states_memory():
    state, other = QuantizedState.zeros((4, 300)), QuantizedState.from_float(torch.randn(4, 300))
    state.data = other.data
    other.mul_(2)
    assert same_bytes(state, other)


@pytest.mark.parametrize(
    "write",
    [
        lambda t: t.mul_(0.5),
        lambda t: t.lerp_(torch.ones(4, 300), 0.25),
        lambda t: t.add_(t),
        lambda t: torch.neg(torch.ones(4, 300), out=t),
        lambda t: torch._foreach_mul_([t], 3.0),
        lambda t: t.__setitem__(torch.tensor([0, 3]), 2.0),
    ],
)
def test_other_writes_are_encoded_back(write):
    state = make(4, 300)
    plain = state.dequantize()
    write(plain)
    write(state)
    assert same_bytes(state, QuantizedState.from_float(plain))


def test_reads_give_plain_floats():
    state, other = make(4, 300, bits=4), torch.randn(4, 300)
    plain = state.dequantize()
    for read in (lambda t: t.lerp(other, 0.1), lambda t: other.lerp(t, 0.1), torch.abs, torch.sum):
        assert type(read(state)) is torch.Tensor
        assert torch.equal(read(state), read(plain))
    assert torch.equal(torch.dequantize(state), plain)
    assert torch.equal(state.to(torch.int64), plain.long())
    assert repr(state) == "QuantizedState(shape=(4, 300), bits=4, signed=True, device='cpu')"


def saved_and_loaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "duplicate", [torch.clone, copy.deepcopy, lambda t: t.to("cpu", copy=True), saved_and_loaded]
)
@pytest.mark.parametrize("start", [0, 301])
def test_copies_are_exact_and_independent(duplicate, start):
    state = make(1000, bits=4)[start:]
    twin, values = duplicate(state), state.dequantize()
    state.zero_()
    assert isinstance(twin, QuantizedState)
    assert torch.equal(twin.dequantize(), values)


def test_to_relabels_and_moves_without_decoding():
    state = make(4, 300)
    half = state.to(torch.bfloat16)
    assert same_bytes(half, state)
    assert {t.dtype for t in (half, half[1:], half.view(-1), half.detach(), half + 1)} == {
        torch.bfloat16
    }
    assert half.dequantize().dtype == torch.float32
    moved = state.to("meta")
    assert moved.device.type == moved.codes.device.type == moved.scales.device.type == "meta"


def test_like_cat_and_pad_stay_quantized():
    state = make(3, 512, bits=4)
    plain = state.dequantize()
    for build in (
        torch.zeros_like,
        lambda t: torch.cat([t, t[:1]]),
        lambda t: torch.cat([t, t], -1),
        lambda t: torch.nn.functional.pad(t, (0, 0, 1, 2)),
    ):
        assert isinstance(build(state), QuantizedState)
        assert torch.equal(build(state).dequantize(), build(plain))
    ragged = make(300)
    assert torch.equal(torch.cat([ragged, ragged]), ragged.dequantize().repeat(2))


def test_a_new_state_is_not_pinned():
    assert not make(300).is_pinned()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="pinning needs a GPU driver")
def test_pinning_pins_codes_and_scales():
    state = make(300)
    pinned = state.pin_memory()
    assert (pinned.is_pinned(), pinned.codes.is_pinned(), pinned.scales.is_pinned()) == (True,) * 3
    assert same_bytes(pinned, state)


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_torch_compile_traces_through(compiler):
    def average(state, grad):
        mean = state.lerp(grad, 0.5)
        state.copy_(mean)
        return mean

    # Inductor's vector headers take minutes to compile.
    scalar = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    options = scalar if compiler == "inductor" else None
    compiled = torch.compile(average, fullgraph=True, backend=compiler, options=options)
    for shape in [(4, 300), (7, 515)]:
        state, grad = make(*shape, bits=4), torch.randn(shape)
        twin = state.clone()
        torch.testing.assert_close(compiled(state, grad), average(twin, grad))
        torch.testing.assert_close(state.dequantize(), twin.dequantize())


def test_only_4_and_8_bits_exist():
    with pytest.raises(DSQuantError, match="4 or 8 bits, not 32"):
        QuantizedState.zeros((5,), bits=32)
