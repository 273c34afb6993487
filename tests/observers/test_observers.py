import io
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchao.quantization import granularity as peer_granularity
from torchao.quantization import observer as peer
from torchao.quantization.quant_primitives import MappingType as PeerMapping

from dsquant import DSQuantError
from dsquant.observers import (
    FixedObserver,
    MappingType,
    MinMaxObserver,
    MSEObserver,
    PerAxis,
    PerBlock,
    PerGroup,
    PerRow,
    PerTensor,
    PerToken,
    ZeroPointDomain,
)
from tests.support import assert_identical

GRANULARITIES = [
    PerTensor(),
    PerAxis(0),
    PerAxis(-1),
    PerRow(),
    PerRow(1),
    PerToken(),
    PerGroup(8),
    PerBlock((2, 4)),
]
LEARNERS = [MinMaxObserver, MSEObserver]


def theirs(kind, mapping, dtype, granularity, **settings):
    granularity = getattr(peer_granularity, type(granularity).__name__)(**vars(granularity))
    return kind(PeerMapping[mapping.name], dtype, granularity, **settings)


def seen(observer, *batches):
    for batch in batches:
        assert observer(batch) is batch
    return observer


def round_trip(observer, rows):
    """Quantize and decode by the documented formulas, with a scale for each row or one for all."""
    grid = observer.settings
    scale, zero = (x if x is None else x.view(-1, 1).double() for x in observer.calculate_qparams())
    if grid.zero_point_domain is ZeroPointDomain.FLOAT:
        codes = ((rows - zero) / scale + grid.middle).round().clamp(*grid.codes)
        return (codes - grid.middle) * scale + zero
    zero = 0 if zero is None else zero
    return (((rows / scale).round() + zero).clamp(*grid.codes) - zero) * scale


def error(observer, rows):
    return (round_trip(observer, rows) - rows).square().sum(1)


@pytest.mark.parametrize("granularity", GRANULARITIES, ids=str)
@pytest.mark.parametrize("mapping", MappingType)
def test_min_max_equals_torchao(granularity, mapping):
    batches = [torch.randn(3, 6, 32) + 0.5, torch.empty(0, 6, 32), 2 * torch.randn(3, 6, 32)]
    for dtype, settings in [
        (torch.int8, {}),
        (torch.int4, {"keepdim": True, "zero_point_dtype": torch.int64}),
        (torch.int8, {"quant_min": -100, "quant_max": 90, "eps": 0.03}),
    ]:
        ours = seen(MinMaxObserver(mapping, dtype, granularity, **settings), *batches)
        oracle = theirs(peer.AffineQuantizedMinMaxObserver, mapping, dtype, granularity, **settings)
        expected = seen(oracle, *batches).calculate_qparams()
        if "quant_min" in settings and mapping is MappingType.SYMMETRIC_NO_CLIPPING_ERR:
            continue  # torchao forgets there that the zero point is not 0; see the next test
        assert_identical(ours.calculate_qparams(), expected)


@given(
    mapping=st.sampled_from(MappingType),
    dtype=st.sampled_from([torch.uint4, torch.int4, torch.uint8, torch.int8]),
    domain=st.sampled_from([ZeroPointDomain.INT, ZeroPointDomain.FLOAT]),
    preserve_zero=st.booleans(),
    shift=st.sampled_from([-9.0, 0.0, 9.0]),
    size=st.sampled_from([1e-20, 1.0, 1e20]),
)
def test_min_max_is_within_half_a_step_and_mse_no_worse(
    mapping, dtype, domain, preserve_zero, shift, size
):
    mapping = MappingType.ASYMMETRIC if domain is ZeroPointDomain.FLOAT else mapping
    rows = (torch.randn(4, 64, generator=torch.Generator().manual_seed(1)) + shift) * size
    plain, searched = (
        seen(
            kind(mapping, dtype, PerRow(), zero_point_domain=domain, preserve_zero=preserve_zero),
            rows,
        )
        for kind in LEARNERS
    )
    step = plain.calculate_qparams()[0][:, None]
    assert ((round_trip(plain, rows) - rows).abs() <= 0.501 * step).all()
    if mapping is MappingType.ASYMMETRIC and not preserve_zero:
        torch.testing.assert_close(
            step[:, 0], (rows.amax(1) - rows.amin(1)) / (2 ** int(str(dtype)[-1]) - 1)
        )
    if mapping is not MappingType.SYMMETRIC_NO_CLIPPING_ERR:
        assert (error(searched, rows) <= error(plain, rows) * 1.001).all()


def test_domain_none_has_no_zero_point_and_serves_float8():
    rows = torch.randn(4, 64)
    for kind in LEARNERS:
        observer = kind("symmetric", torch.float8_e4m3fn, PerRow(), zero_point_domain="none")
        scale, zero = seen(observer, rows).calculate_qparams()
        assert zero is None
        ratio = scale * 448 / rows.abs().amax(1)
        assert ((ratio > (0.999 if kind is MinMaxObserver else 0.7)) & (ratio < 1.001)).all()


@pytest.mark.parametrize("granularity", GRANULARITIES, ids=str)
@pytest.mark.parametrize("mapping", list(MappingType)[:2])
def test_symmetric_mse_equals_torchao(granularity, mapping):
    values = torch.randn(3, 6, 32) ** 3
    ours = seen(MSEObserver(mapping, torch.int4, granularity, steps=20), values)
    oracle = theirs(peer.AffineQuantizedMSEObserver, mapping, torch.int4, granularity, steps=20)
    assert_identical(ours.calculate_qparams(), seen(oracle, values).calculate_qparams())


def test_asymmetric_mse_searches_each_end():
    rows = torch.randn(64, 256).exp()
    ours = seen(MSEObserver("asymmetric", torch.uint4, PerRow()), rows)
    oracle = theirs(peer.AffineQuantizedMSEObserver, MappingType.ASYMMETRIC, torch.uint4, PerRow())
    scale, zero = seen(oracle, rows).calculate_qparams()
    one_bit_wasted = FixedObserver(target_dtype=torch.uint4, scale=scale, zero_point=zero)
    assert error(ours, rows).sum() < 0.4 * error(one_bit_wasted, rows).sum()

    rows = torch.randn(16, 256)
    options = {"target_dtype": torch.uint4, "granularity": PerRow()}
    ends = itertools.product(torch.linspace(0.6, 1, 21), repeat=2)
    low, high = rows.aminmax(dim=1)
    tries = (seen(MinMaxObserver(**options), torch.stack([a * low, b * high], 1)) for a, b in ends)
    exhaustive = torch.stack([error(observer, rows) for observer in tries]).amin(0)
    assert error(seen(MSEObserver(**options), rows), rows).sum() < 1.02 * exhaustive.sum()


def test_mse_counts_every_batch_unless_it_runs_once():
    first, second = torch.randn(40, 8) * 3, torch.randn(9, 8)
    make = MSEObserver.with_args("symmetric", torch.int4).with_args(granularity=PerAxis(1))
    both = seen(make(), first, torch.empty(0), second).calculate_qparams()
    assert_identical(both, seen(make(), torch.cat([first, second])).calculate_qparams())
    once = seen(make(run_once=True), torch.empty(0), second, first).calculate_qparams()
    assert_identical(once, seen(make(), second).calculate_qparams())


def test_mse_stays_small_and_near_the_best_on_a_long_stream():
    batches = [torch.randn(256, 1500) * growth for growth in (1, 1.2, 1.5)]
    make = MSEObserver.with_args("symmetric", torch.int4, PerRow(), steps=20)
    observer, rows = seen(make(), *batches), torch.cat(batches, 1)
    assert observer.values.shape == (256, 1024)
    exact = seen(make(), rows[:8])
    assert exact.values.shape == (8, 4500)
    assert (error(observer, rows)[:8] < 1.01 * error(exact, rows[:8])).all()


def test_importance_counts_as_repeating_a_value():
    rows, counts = torch.randn(32, 16), torch.randint(1, 9, (16,))
    make = MSEObserver.with_args("symmetric", torch.int3, PerRow())
    weighted = make()
    weighted(rows, counts)
    repeated = seen(make(), rows.repeat_interleave(counts, 1))
    assert_identical(weighted.calculate_qparams(), repeated.calculate_qparams())


def test_fixed_gives_what_it_was_told():
    observer = seen(FixedObserver(), torch.randn(3))
    assert_identical(observer.calculate_qparams(), (torch.ones(1), torch.zeros(1)))
    scale, zero = torch.tensor([0.5, 2.0]), torch.tensor([3, 0])
    observer.set_qparams(scale, zero)
    assert_identical(observer.calculate_qparams(), (scale, zero))
    assert_identical(observer.calculate_range(), (-zero * scale, (255 - zero) * scale))
    typed = FixedObserver(scale=scale, scale_dtype=torch.half, zero_point_dtype=torch.int8)
    assert_identical(typed.calculate_qparams(), (scale.half(), torch.zeros(2, dtype=torch.int8)))


def test_factories_make_fresh_observers():
    make = MinMaxObserver.with_args(granularity=PerRow(), eps=1.0).with_args(eps=2.0)
    first, second = seen(make(), torch.randn(2, 4)), make()
    assert first.calculate_qparams()[0].tolist() == [2.0, 2.0]
    assert second.min_val.numel() == 0


@pytest.mark.parametrize("kind", [*LEARNERS, FixedObserver])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_statistics_load_into_a_fresh_observer_and_survive_a_cast(kind, dtype):
    saved, fresh = (torch.nn.Sequential(kind(granularity=PerAxis(1))) for _ in range(2))
    if kind is FixedObserver:
        saved[0].set_qparams(torch.rand(5) + 1, torch.arange(5))
    saved(torch.randn(7, 5, dtype=dtype, requires_grad=True))
    torch.save(saved.state_dict(), file := io.BytesIO())
    file.seek(0)
    fresh.load_state_dict(torch.load(file, weights_only=True))
    later = torch.randn(3, 5, dtype=dtype)
    saved(later), fresh.half()(later)
    assert_identical(fresh[0].calculate_qparams(), saved[0].calculate_qparams())


def test_an_observer_keeps_no_view_of_its_input():
    for kind in LEARNERS:
        values = torch.randn(4, 8)
        observer = seen(kind(granularity=PerRow()), values)
        before = observer.calculate_qparams()
        values.zero_()
        assert_identical(observer.calculate_qparams(), before)


def test_constant_and_extreme_half_precision_blocks_get_usable_scales():
    rows = torch.tensor([[0.0, 0.0], [3.0, 3.0], [-6e4, 6e4]], dtype=torch.half)
    for kind, preserve_zero in itertools.product(LEARNERS, (True, False)):
        observer = seen(kind(granularity=PerRow(), preserve_zero=preserve_zero), rows)
        torch.testing.assert_close(round_trip(observer, rows), rows.double(), rtol=0.01, atol=0)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: MinMaxObserver(granularty=PerRow()), "Did you mean 'granularity'"),
        (lambda: MinMaxObserver(granularity="row"), "granularity"),
        (lambda: MinMaxObserver(target_dtype=torch.float32), "integer or float8"),
        (lambda: MinMaxObserver(quant_min=-1), "within torch.uint8"),
        (lambda: MinMaxObserver(zero_point_domain=None), "zero_point_domain"),
        (lambda: MinMaxObserver("symmetric", zero_point_domain="float"), "needs mapping_type"),
        (lambda: MSEObserver(steps=0), "steps=0"),
        (lambda: PerGroup(0), "above 0"),
        (lambda: FixedObserver(scale=0.0), "above 0"),
        (lambda: FixedObserver(zero_point=0.5, zero_point_dtype=torch.int8), "cannot hold"),
        (lambda: FixedObserver(scale=torch.ones(2), zero_point=torch.ones(3)), "one shape"),
        (lambda: MSEObserver().calculate_qparams(), "no data"),
        (lambda: seen(MSEObserver(), torch.tensor([1, torch.nan])).calculate_qparams(), "NaN"),
        (lambda: MSEObserver()(torch.ones(4), torch.ones(3)), "does not broadcast"),
        (lambda: MinMaxObserver(granularity=PerGroup(3))(torch.ones(4)), "does not divide"),
        (lambda: MinMaxObserver(granularity=PerAxis(2))(torch.ones(4)), "1 dimension"),
        (
            lambda: seen(MSEObserver(granularity=PerRow()), torch.ones(2, 4), torch.ones(1, 4)),
            r"\(2,\) and another \(1,\)",
        ),
    ],
)
def test_bad_input_is_named(use, message):
    with pytest.raises(DSQuantError, match=message):
        use()
