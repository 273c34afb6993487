import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dsquant
from dsquant import DSQuantError
from dsquant.optim.state import master_weights
from tests.support import ROOT, assert_identical, parameters, snapshot, train

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def network(dtype=torch.float32):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(70, 99), torch.nn.Linear(99, 70))
    model[1].weight = model[0].weight
    return model.to(dtype)


@each_dtype
@pytest.mark.parametrize("bits", [24, 32])
@given(seed=st.integers(0, 10**6))
def test_any_float_splits_into_its_nearest_weight_and_joins_again(dtype, bits, seed):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randint(-(2**31), 2**31, (4000,), generator=generator).int().view(torch.float32)
    edges = [0.0, -0.0, torch.inf, -torch.inf, torch.nan, 65504, 2.0**-14, 2.0**-24]
    values = torch.cat([values, torch.tensor(edges)])
    weight, correction = master_weights.split(values, dtype, bits)
    joined, info = master_weights.join(weight, correction), torch.finfo(dtype)

    within = values.abs() <= info.max
    spacing = values.double().abs().clamp(min=info.tiny) * info.eps
    assert ((joined.double() - values).abs() <= spacing / 2 ** (bits - 16))[within].all()
    assert ((weight.double() - values).abs() <= spacing * 0.503)[within].all()
    exact = within & (values.abs() >= (0 if dtype == torch.bfloat16 else 2**-17))
    assert bits == 24 or torch.equal(joined[exact], values[exact])
    for result in (weight, joined):
        assert torch.equal(result.isnan(), values.isnan())
        assert result[values.abs() > 1.01 * info.max].isinf().all()


@each_dtype
def test_32_bits_follow_a_float32_run_and_24_bits_come_close(dtype):
    steps, device = range(30), "cuda" if torch.cuda.is_available() else "cpu"
    results = {}
    for its_dtype, master_bits in ((torch.float32, 16), (dtype, 32), (dtype, 24), (dtype, 16)):
        model = network(its_dtype).to(device)
        optimizer = dsquant.AdamW(model.parameters(), lr=1e-4, master_bits=master_bits)
        optimizer.load_fp32_state_dict(model, network().state_dict())
        for step in steps:
            torch.manual_seed(step)
            for param in model.parameters():
                param.grad = torch.randn(param.shape).to(dtype).to(param)
            optimizer.step()
        results[its_dtype, master_bits] = optimizer.fp32_state_dict(model)["1.weight"]
    expected = results.pop((torch.float32, 16))
    at_32, at_24, at_16 = ((result - expected).abs().mean() for result in results.values())
    assert at_32 < 1e-12
    assert 0 < at_24 < at_16 / 40


@each_dtype
def test_updates_below_the_24th_bit_are_not_lost(dtype):
    model = torch.nn.Linear(200, 200, bias=False).to(dtype)
    model.weight.data.fill_(1.5)
    model.weight.grad = torch.ones_like(model.weight)
    optimizer = dsquant.SGD(model.parameters(), lr=4e-7, momentum=0, master_bits=24)
    for _ in range(200):
        optimizer.step()
    moved = optimizer.fp32_state_dict(model)["weight"].double().mean().item() - 1.5
    assert moved == pytest.approx(-200 * 4e-7, rel=0.15)  # float32 itself rounds each step


def test_a_weight_that_was_zeroed_since_stays_near_zero():
    (param,) = parameters((5000,), dtype=torch.bfloat16)
    optimizer = dsquant.AdamW([param], master_bits=32)
    train(optimizer, range(2))
    param.data.zero_()
    train(optimizer, range(1))
    assert param.abs().max() < 0.01


def test_float32_weights_go_out_and_in_whole():
    model, original = network(torch.bfloat16), network().state_dict()
    optimizer = dsquant.Lion(model.parameters(), master_bits=32)
    optimizer.load_fp32_state_dict(model, original)
    exported = optimizer.fp32_state_dict(model)
    assert_identical(exported, original)
    assert exported["0.weight"] is exported["1.weight"]
    assert dsquant.memory_report(optimizer).corrections == 2 * (70 * 99 + 70)
    with pytest.raises(DSQuantError, match="none of the model's parameters"):
        optimizer.fp32_state_dict(network())


@pytest.mark.parametrize(
    ("saved", "loaded", "warning"),
    [
        (24, 24, None),
        (32, 32, None),
        (24, 32, None),
        (16, 24, None),
        (32, 24, "32-bit master weights to 24"),
        (24, 16, "without their corrections"),
    ],
)
def test_checkpoints_keep_the_master_weights_or_say_what_they_lose(saved, loaded, warning, recwarn):
    model = network(torch.bfloat16)
    source = dsquant.AdamW(model.parameters(), master_bits=saved)
    train(source, range(3))
    twin = copy.deepcopy(model)
    optimizer = dsquant.AdamW(twin.parameters(), master_bits=loaded)
    optimizer.load_state_dict(source.state_dict())
    assert [warning in str(caught.message) for caught in recwarn] == [True] * bool(warning)
    error = 2.0 ** (8 - loaded) if warning else 0
    before, after = source.fp32_state_dict(model), optimizer.fp32_state_dict(twin)
    torch.testing.assert_close(after, before, rtol=2 * error, atol=0)
    train(source, range(3, 5))
    train(optimizer, range(3, 5))
    assert optimizer.param_groups[0].get("master_bits", 16) == loaded
    if saved == loaded:
        assert_identical(snapshot(optimizer), snapshot(source))


@pytest.mark.parametrize(
    "damaged",
    [
        torch.zeros(3),
        torch.zeros(70).long(),
        torch.ones(70) / 0,
        1,
        {"version": 2},
        {"version": 1, "bytes": torch.zeros(70, 3).byte()},
    ],
)
def test_a_damaged_correction_is_named(damaged):
    optimizer = dsquant.AdamW(network(torch.bfloat16).parameters(), master_bits=24)
    train(optimizer, range(1))
    saved = optimizer.state_dict()
    saved["state"][1]["master_correction"] = damaged
    with pytest.raises(DSQuantError, match="master_correction of the saved parameter 1"):
        optimizer.load_state_dict(saved)


def test_default_groups_have_the_keys_that_distributed_checkpoints_were_saved_with():
    optimizer = dsquant.AdamW(parameters((5,)), master_bits=16, paged=True, min_8bit_size=1)
    released = "params lr betas eps weight_decay bits seed maximize decoupled_weight_decay"
    assert optimizer.state_dict()["param_groups"][0].keys() == set(released.split())


def test_stored_corrections_still_mean_the_same():
    """The fixture was written once. It is never regenerated."""
    for case in torch.load(ROOT / "tests/fixtures/master_bits_v1.pt", weights_only=True):
        model = torch.nn.Linear(9, 7, bias=False).to(case["weight"].dtype)
        model.weight.data.copy_(case["weight"])
        optimizer = getattr(dsquant, case["name"])(model.parameters(), **case["options"])
        optimizer.load_state_dict(case["optimizer"])
        assert torch.equal(optimizer.fp32_state_dict(model)["weight"], case["float32"])
        ours, theirs = (saved["state"][0] for saved in (optimizer.state_dict(), case["optimizer"]))
        assert_identical(ours["master_correction"], theirs["master_correction"])
