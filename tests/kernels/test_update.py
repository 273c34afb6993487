"""The fused update: the compiled backends against the reference, and what all three promise."""

import functools
import os

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dsquant
from dsquant.formats.state import Encoded, Layout
from dsquant.kernels import noise, reference
from dsquant.kernels.jobs import Job, views_of_span
from tests.kernels.rounding import assert_within_rounding
from tests.support import TRITON, assert_identical, backend, parameters, snapshot, train

AMSGRAD = [functools.partial(cls, amsgrad=True) for cls in (dsquant.AdamW, dsquant.Adam)]
VARIANTS = [
    (dsquant.AdamW, 8, torch.float32, 16),
    (dsquant.AdamW, 4, torch.float32, 16),
    (dsquant.AdamW, 8, torch.bfloat16, 24),
    (dsquant.Adam, 4, torch.float16, 16),
    (dsquant.Adam, 32, torch.float16, 32),
    (AMSGRAD[0], 8, torch.bfloat16, 16),
    (AMSGRAD[1], 4, torch.float32, 16),
    (dsquant.AdEMAMix, 8, torch.float16, 24),
    (dsquant.AdEMAMix, 4, torch.bfloat16, 16),
    (dsquant.Lion, 8, torch.bfloat16, 32),
    (dsquant.SGD, 4, torch.float32, 16),
]
SHAPES = [
    (),
    (0, 5),
    (77,),
    (4097,),
    (4352,),
    (33, 129),
    (9, 512),
    (700, 7),
    (9, 51, 3, 3),
    (300, 16),
    (30, 140),
]
compiled = pytest.mark.parametrize("device", ["cpu", TRITON], indirect=True)


def hostile_optimizer(cls, bits, dtype, master_bits, shapes, seed, device):
    params = parameters(*shapes, dtype=dtype, device=device, seed=seed)
    options = dict(bits=bits, master_bits=master_bits, seed=seed, maximize=seed % 2 == 1)
    generator = torch.Generator().manual_seed(seed)
    for param in params:  # down to float16's subnormals
        param.data *= (10 ** -(7 * torch.rand(param.shape, generator=generator))).to(param)
    return cls(params, lr=0.01 / 10 ** (seed % 3 * 3), weight_decay=0.1, **options)


def hostile_step(optimizer, seed, step):
    generator = torch.Generator().manual_seed(seed + step + 1)
    for param in optimizer.param_groups[0]["params"]:
        grad = torch.randn(param.shape, generator=generator)
        grad *= 10 ** (seed % 5 * 6 * (torch.rand(param.shape, generator=generator) - 0.9))
        chance = torch.rand(param.shape, generator=generator)
        grad = torch.where(chance < 0.2, 0, grad)
        for rarity, value in ((3e-3, torch.nan), (2e-3, -torch.inf), (1e-3, 2e19)):
            grad = torch.where(chance < rarity, value, grad)
        # As under FSDP2, the gradient may start anywhere in a larger buffer.
        offset = seed // 2 % 2
        param.grad = param.new_empty(param.numel() + offset)[offset:].view(param.shape).copy_(grad)
    optimizer.step()


def hostile_run(*case):
    optimizer = hostile_optimizer(*case)
    for step in range(2):
        hostile_step(optimizer, case[5], step)
    return optimizer


def compare_with_the_reference(*case, device):
    """Step by step from the same state, so that no difference has a step to grow in."""
    actual, expected = hostile_optimizer(*case, device), hostile_optimizer(*case, "cpu")
    for step in range(2):
        hostile_step(actual, case[5], step)
        with backend("reference"):
            hostile_step(expected, case[5], step)
        assert_same_step(actual, expected, device)


def assert_same_step(actual, expected, device):
    """Afterwards both are in the same state."""
    with backend(""):
        assert_within_rounding(actual, expected)
    if device.type == "cpu":
        assert_identical(snapshot(actual), snapshot(expected))
    actual.load_state_dict(expected.state_dict())
    for ours, theirs in zip(actual.state, expected.state, strict=True):
        ours.data.copy_(theirs)


@pytest.mark.sampled
@compiled
@pytest.mark.parametrize(("cls", "bits", "dtype", "master_bits"), VARIANTS)
@settings(max_examples=3)
@given(extra=st.lists(st.sampled_from(SHAPES), max_size=2), seed=st.integers(1, 10**6))
def test_backends_agree_with_the_reference(device, cls, bits, dtype, master_bits, extra, seed):
    shapes = [SHAPES[3 + seed % 8], *extra][: 2 if os.environ["DSQUANT_BACKEND"] == "triton" else 3]
    compare_with_the_reference(cls, bits, dtype, master_bits, shapes, seed, device=device)


@pytest.mark.sampled
@pytest.mark.parametrize("device", [TRITON], indirect=True)
@pytest.mark.parametrize(
    ("bits", "dtype", "shapes", "seed"),
    [
        (8, torch.bfloat16, [(8707,), (257, 16)], 5),
        (4, torch.bfloat16, [(31, 136), (103, 40)], 2),
        (4, torch.float32, [(9, 457), (4100,)], 1),
    ],
)
def test_triton_agrees_at_the_tile_size_of_a_gpu(device, monkeypatch, bits, dtype, shapes, seed):
    """The interpreter's tiles are otherwise enlarged, and a test's tensor is then one program's."""
    monkeypatch.undo()
    monkeypatch.setenv("DSQUANT_BACKEND", "triton")
    compare_with_the_reference(dsquant.AdamW, bits, dtype, 16, shapes, seed, device=device)


@compiled
@pytest.mark.parametrize("shape", [(40, 128), (41, 104), (260, 16), (113, 37)])
def test_backends_agree_on_blocks_with_two_ranges(device, shape):
    actual, expected = (
        dsquant.AdamW(parameters(shape, device=where), bits=4) for where in (device, "cpu")
    )
    for step in range(3):
        grad = torch.randn(shape) * torch.where(torch.rand(shape) < 0.03 * (step == 1), 1e5, 1)
        for optimizer, name in ((actual, os.environ["DSQUANT_BACKEND"]), (expected, "reference")):
            (param,) = optimizer.param_groups[0]["params"]
            param.grad = grad.to(param)
            with backend(name):
                optimizer.step()
        assert_same_step(actual, expected, device)
    low, high = expected.state[param]["exp_avg_sq"].scales.unbind(-1)
    assert 0.1 < (high > 2**21 * low).float().mean() < 1


@pytest.mark.parametrize("bits", [8, 4, 32])
@pytest.mark.parametrize("name", ["weight", "exp_avg", "exp_avg_sq"])
def test_the_bound_for_a_gpu_notices_one_wrong_element(bits, name):
    actual, expected = (dsquant.AdamW(parameters((4096,)), bits=bits) for _ in range(2))
    for optimizer in (actual, expected):
        train(optimizer, range(2))
    assert_within_rounding(actual, expected)
    ((param, state),) = actual.state.items()
    if name == "weight":
        param.data[7] += 1e-5
    elif bits == 32:
        state[name][7] *= 1.01
    else:
        state[name].codes[7] ^= 4
    with pytest.raises(AssertionError):
        assert_within_rounding(actual, expected)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("odd", [0.0, 1e-25, 1e-17, 1.8e19, 2e19, -torch.inf, -torch.nan])
@pytest.mark.parametrize("cls", [dsquant.AdamW, AMSGRAD[0]])
def test_one_odd_gradient_among_ordinary_ones_is_noticed(cls, bits, odd):
    """The CPU kernel first tries each block without the instructions for odd values."""
    runs = []
    for name in ("", "reference"):
        (param,) = parameters((20, 264))
        optimizer = cls([param], betas=(0.9, 0), bits=bits)
        with backend(name):
            train(optimizer, range(1))
            param.grad[::3, 7] = odd
            optimizer.step()
            train(optimizer, range(1))
        runs.append(snapshot(optimizer))
    assert_identical(*runs)


@pytest.mark.parametrize(("bits", "bad"), [(8, torch.nan), (4, -torch.inf), (32, torch.inf)])
def test_a_bad_gradient_shows_in_its_weight_and_spares_its_neighbours(device, bits, bad):
    runs = []
    for value in (bad, 0.0):
        (param,) = parameters((4100,), device=device)
        optimizer = dsquant.AdamW([param], bits=bits)
        param.grad = torch.linspace(-1, 1, 4100, device=device)
        param.grad[5] = value
        optimizer.step()
        runs.append(snapshot(optimizer))
    assert runs[0]["weights"][0][5].isnan()
    runs[0]["weights"][0][5] = runs[1]["weights"][0][5]
    assert_identical(*runs)


@pytest.mark.parametrize("cls", [dsquant.AdamW, dsquant.AdEMAMix, dsquant.Lion, dsquant.SGD])
def test_a_huge_finite_gradient_leaves_a_finite_weight_and_spares_its_neighbours(device, cls):
    runs = []
    for value in (1e20, 0.0):
        (param,) = parameters((4100,), device=device)
        optimizer = cls([param], lr=0.01)
        param.grad = torch.linspace(-1, 1, 4100, device=device)
        param.grad[5] = value
        optimizer.step()
        runs.append(snapshot(optimizer))
    assert runs[0]["weights"][0][5].isfinite()
    runs[0]["weights"][0][5] = runs[1]["weights"][0][5]
    assert_identical(*runs)


@pytest.mark.parametrize(
    ("shape", "arrange"),
    [
        ((900, 701), lambda t: t.t().contiguous().t()),
        ((40, 30, 3, 3), lambda t: t.contiguous(memory_format=torch.channels_last)),
        ((600_001,), lambda t: t.repeat_interleave(2)[::2]),
        ((2, 3, 300_001), lambda t: t.permute(2, 0, 1).contiguous().permute(1, 2, 0)),
        ((5000,), lambda t: torch.cat([t[:1], t])[1:]),
    ],
)
@pytest.mark.parametrize("bits", [4, 32])
def test_strides_change_nothing(shape, arrange, bits):
    runs = []
    for layout in (arrange, torch.clone):
        values, grad = parameters(shape, shape, dtype=torch.bfloat16)
        param = torch.nn.Parameter(layout(values.detach()))
        param.grad = layout(grad.detach())
        optimizer = dsquant.AdamW([param], lr=0.01, bits=bits, master_bits=max(bits, 16))
        optimizer.step()
        optimizer.step()
        assert not torch.equal(param, values)
        runs.append(snapshot(optimizer))
    assert_identical(*runs)


@given(
    shape=st.lists(st.integers(1, 5), min_size=1, max_size=4),
    ends=st.tuples(st.floats(0, 1), st.floats(0, 1)),
)
def test_views_of_a_span_cover_it_in_order(shape, ends):
    tensor = torch.randn(shape).permute(*reversed(range(len(shape))))
    start, stop = sorted(int(end * tensor.numel()) for end in ends)
    pieces = [value for view in views_of_span(tensor, start, stop) for value in view.flatten()]
    assert pieces == list(tensor.flatten()[start:stop])


def test_threads_and_batching_change_nothing():
    runs, threads = [], torch.get_num_threads()
    for count in (1, 5):
        params = parameters((70_001,), (300, 577), (5000,), (130, 1000))
        optimizer = dsquant.AdamW([{"params": [p], "eps": 1e-8} for p in params], bits=4)
        if count > 1:
            optimizer = dsquant.AdamW(params, bits=4)
        torch.set_num_threads(count)
        try:
            train(optimizer, range(3))
        finally:
            torch.set_num_threads(threads)
        runs.append((params, optimizer.state_dict()["state"]))
    assert_identical(*runs)


class LargestAllocation(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not any(returned.alias_info for returned in func._schema.returns):
            self.bytes = max(
                [self.bytes, *(t.nbytes for t in tree_leaves(result) if torch.is_tensor(t))]
            )
        return result


@pytest.mark.parametrize("device", ["reference", "cpu"], indirect=True)
@pytest.mark.parametrize("strided", [False, True])
def test_temporaries_do_not_grow_with_the_parameter(device, strided):
    largest = []
    for rows in (1024, 4096):
        param = torch.nn.Parameter(torch.ones(512, rows).t() if strided else torch.ones(rows, 512))
        param.grad, optimizer = torch.ones_like(param), dsquant.AdamW([param])
        optimizer.step()
        with LargestAllocation() as allocation:
            optimizer.step()
        largest.append(allocation.bytes)
    assert largest[0] == largest[1] <= 2**21
    assert largest[0] > 0 or not strided


def test_noise_is_uniform_and_unrelated_across_streams_steps_and_keys():
    shape = (512, 576)
    weight = torch.zeros(shape)
    moments = (Encoded.plain(weight, True, Layout.of(shape, 256)),)
    draws = [
        stream.double().flatten() / 2**32 - 0.5
        for key, step in [(0, 1), (0, 2), (1, 1)]
        for stream in reference.noise_streams(
            Job(weight, weight, moments, noise.digest(key), 0, 576), noise.digest(0, step)
        )
    ]
    correlation = np.corrcoef(torch.stack(draws).numpy()) - np.eye(len(draws))
    assert np.abs(correlation).max() < 0.02
    for draw in draws:
        assert (torch.histc(draw, 16, -0.5, 0.5) * 16 / len(draw) - 1).abs().max() < 0.05
        # Noise of low rank would push a weight matrix in a few directions only.
        independent = (512**0.5 + 576**0.5) / 12**0.5
        assert torch.linalg.matrix_norm(draw.view(shape), 2) < 1.05 * independent


def test_torchs_random_state_is_untouched_and_the_seed_matters():
    before, results = torch.get_rng_state(), []
    for seed in (0, 0, 1):
        params = parameters((5000,))
        train(dsquant.AdamW(params, bits=4, seed=seed), range(3))
        results.append(params[0])
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])
