import copy
import io

import pytest
import torch

import dsquant
from dsquant import DSQuantError
from tests.support import ROOT, assert_identical, floats, parameters, snapshot, train

pytestmark = pytest.mark.torch_versions

SHAPES = [(33, 129), (4099,), (9, 51, 3, 3), (7,)]


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    assert b"dsquant" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("cls", [dsquant.AdamW, dsquant.AdEMAMix, dsquant.Lion, dsquant.SGD])
@pytest.mark.parametrize(
    ("bits", "dtype"), [(8, torch.float32), (4, torch.bfloat16), (32, torch.bfloat16)]
)
def test_a_resumed_run_is_bit_identical(cls, bits, dtype):
    optimizer = cls(parameters(*SHAPES, dtype=dtype), lr=0.02, bits=bits, seed=7)
    train(optimizer, range(3))
    params, saved = through_a_file((optimizer.param_groups[0]["params"], optimizer.state_dict()))
    untouched = copy.deepcopy(saved)
    resumed = cls(params, bits=bits)
    resumed.load_state_dict(saved)
    train(optimizer, range(3, 6))
    train(resumed, range(3, 6))
    assert_identical(snapshot(resumed), snapshot(optimizer))
    assert_identical(saved, untouched)


@pytest.mark.parametrize("bits", [8, 4])
def test_decoded_state_loads_back_to_the_same_bytes(bits):
    optimizer = dsquant.AdEMAMix(parameters(*SHAPES), bits=bits)
    train(optimizer, range(5))
    before, decoded = snapshot(optimizer), optimizer.state_dict()
    for index, state in enumerate(optimizer.state.values()):
        decoded["state"][index] = {key: floats(value) for key, value in state.items()}
    with pytest.warns(UserWarning, match="converting 32-bit"):
        optimizer.load_state_dict(decoded)
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize(
    ("saved_bits", "bits", "error"), [(8, 4, 0.2), (4, 32, 1e-9), (None, 8, 0.02)]
)
def test_state_of_other_bits_is_converted_aloud(saved_bits, bits, error):
    params = parameters(*SHAPES)
    source = (
        dsquant.AdamW(params, 0.5, bits=saved_bits)
        if saved_bits
        else torch.optim.AdamW(params, 0.5)
    )
    train(source, range(3))
    optimizer = dsquant.AdamW(params, bits=bits)
    with pytest.warns(UserWarning, match=f"{saved_bits or 32}-bit optimizer state to {bits} bits"):
        optimizer.load_state_dict(source.state_dict())
    assert (optimizer.param_groups[0]["bits"], optimizer.param_groups[0]["lr"]) == (bits, 0.5)
    for name in ("exp_avg", "exp_avg_sq"):
        moment, expected = optimizer.state[params[0]][name], floats(source.state[params[0]][name])
        assert getattr(moment, "bits", 32) == bits
        assert (floats(moment) - expected).norm() < error * expected.norm()
    train(optimizer, range(1))
    assert optimizer.state[params[0]]["step"] == 4


def moment(saved):
    return saved["state"][1]["exp_avg_sq"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: moment(s).update(version=3), "exp_avg_sq of .* 1 has format version 3.*Upgrade"),
        (lambda s: moment(s).pop("scales"), "not a dsquant state"),
        (lambda s: moment(s).update(codes=moment(s)["codes"][:-1]), r"needs codes of \(\(4099,\)"),
        (lambda s: moment(s).update(scales=moment(s)["scales"].half()), "needs scales.*float16"),
        (lambda s: moment(s)["scales"][3].fill_(torch.nan), "damaged"),
        (lambda s: moment(s).update(layout="{"), "layout that cannot be read"),
        (lambda s: moment(s)["layout"].update(bits=5), "layout that cannot be read"),
        (lambda s: moment(s)["layout"].update(block_size=512), "layout that cannot be read"),
        (lambda s: s["state"].update({1: s["state"][0]}), r"shape \(33, 129\), and the parameter"),
        (lambda s: s["state"][3].update(exp_avg=torch.zeros(1, 7)), r"shape \(1, 7\)"),
        (lambda s: s["state"][3]["exp_avg_sq"].fill_(-1), "exp_avg_sq .* negative"),
        (lambda s: s["state"][3].update(exp_avg=None), "not NoneType"),
        (lambda s: s["state"][3].update(step=-1), "step of .* whole number"),
        (lambda s: s["state"][3].pop("exp_avg"), "lacks.*exp_avg"),
        (lambda s: s["state"][3].update(exp_avg_slow=torch.zeros(7)), "exp_avg_slow.*would drop"),
        (lambda s: s["state"].update({9: s["state"][3]}), "in no group"),
        (lambda s: s["param_groups"][0]["params"].pop(), r"groups of \[3\] parameters"),
        (lambda s: s["param_groups"][0].update(betas=(0.9, 0.9, 0.9)), "betas"),
        (lambda s: s["param_groups"][0].update(amsgrad=True), "lacks.*max_exp_avg_sq"),
        (lambda s: s.pop("state"), "lacks.*state"),
    ],
)
def test_a_state_dict_that_does_not_fit_is_named_and_changes_nothing(damage, message):
    source, optimizer = (
        dsquant.AdamW(parameters(*SHAPES), lr=0.5),
        dsquant.AdamW(parameters(*SHAPES)),
    )
    train(source, range(2))
    train(optimizer, range(1))
    saved, before = source.state_dict(), snapshot(optimizer)
    damage(saved)
    with pytest.raises(DSQuantError, match=message):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)


def test_format_version_1_still_loads_and_continues():
    """The fixture was written once, by version 1. It is never regenerated."""
    fixture = torch.load(ROOT / "tests/fixtures/state_v1.pt", weights_only=True)
    params = [torch.nn.Parameter(weight) for weight in fixture["weights"]]
    optimizer = dsquant.AdEMAMix([{"params": params[:1]}, {"params": params[1:], "bits": 4}])
    optimizer.load_state_dict(fixture["optimizer"])
    for param, expected in zip(params, fixture["decoded"], strict=True):
        assert_identical(
            {key: floats(value) for key, value in optimizer.state[param].items()}, expected
        )
        param.grad = param.detach().flip(0)
    optimizer.step()
    optimizer.step()
    assert_identical(params[0].detach(), fixture["weights_two_steps_later"][0])
    assert_identical(fixture["pickled_slice"].dequantize(), fixture["decoded"][1]["exp_avg"][5:300])


def test_format_version_2_still_loads_and_continues():
    """Written once, by version 2: blocks with two ranges, and moments of 8 and 4 bits together."""
    fixture = torch.load(ROOT / "tests/fixtures/state_v2.pt", weights_only=True)
    params = [torch.nn.Parameter(weight) for weight in fixture["weights"]]
    groups = [{"params": params[:1]}, {"params": params[1:], "betas": (0.99, 0.999)}]
    optimizer = dsquant.AdamW(groups, bits=4)
    optimizer.load_state_dict(fixture["optimizer"])
    for param, expected in zip(params, fixture["decoded"], strict=True):
        state = optimizer.state[param]
        assert_identical({key: floats(value) for key, value in state.items()}, expected)
        low, high = state["exp_avg_sq"].scales.unbind(-1)
        assert (high > 2**21 * low).any()
        param.grad = param.detach().flip(0)
    optimizer.step()
    assert_identical([param.detach() for param in params], fixture["weights_a_step_later"])
