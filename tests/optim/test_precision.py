"""Where a moment keeps more bits than were asked for."""

import logging
from contextlib import nullcontext

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import dsquant
from dsquant.optim.state.buffers import bits_of
from tests.support import assert_identical, parameters, train


def bits_kept(optimizer):
    state = next(iter(optimizer.state.values()))
    return [bits_of(state[moment.name]) for moment in optimizer.moments]


@pytest.mark.parametrize(
    ("cls", "settings", "expected", "said"),
    [
        (dsquant.AdamW, {}, [4, 4], None),
        (dsquant.AdamW, {"betas": (0.95, 0.999)}, [4, 4], None),
        (dsquant.AdamW, {"betas": (0.96, 0.999)}, [8, 4], "exp_avg in 8 bits"),
        (dsquant.Adam, {"betas": (torch.tensor(0.99),) * 2}, [8, 4], "exp_avg in 8 bits"),
        (dsquant.AdEMAMix, {}, [4, 4, 8], "exp_avg_slow in 8 bits"),
        (dsquant.AdEMAMix, {"betas": (0.99,) * 3}, [8, 4, 8], "exp_avg in 8 bits and"),
        (dsquant.Muon, {"adamw_betas": (0.99,) * 2, "use_muon": False}, [8, 4], "exp_avg in 8"),
        (dsquant.Lion, {}, [8], "exp_avg in 8 bits"),
        (dsquant.SGD, {}, [8], "momentum_buffer in 8 bits"),
    ],
)
def test_what_4_bits_cannot_hold_keeps_8_and_the_log_says_so(caplog, cls, settings, expected, said):
    with caplog.at_level(logging.INFO, "dsquant"):
        groups = [{"params": [param]} for param in parameters((64, 128), (64, 128))]
        optimizer = cls(groups, bits=4, **settings)
    train(optimizer, range(2))
    assert bits_kept(optimizer) == expected
    notes = [message for message in caplog.messages if " keeps " in message]
    assert [said in note for note in notes] == [True] * bool(said)


def test_the_first_moment_follows_a_beta1_that_changes():
    optimizer = dsquant.AdamW(parameters((64, 128)), bits=4)
    train(optimizer, range(3))
    for beta1, bits in [(0.99, 8), (0.9, 4)]:
        optimizer.param_groups[0]["betas"] = beta1, 0.999
        with pytest.warns(UserWarning, match=f"state to {bits} bits"):
            train(optimizer, range(3))
        assert bits_kept(optimizer) == [bits, 4]
        resumed = dsquant.AdamW(parameters((64, 128)), bits=4)
        resumed.load_state_dict(optimizer.state_dict())
        assert_identical(resumed.state_dict(), optimizer.state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("betas_first", [True, False])
def test_a_distributed_checkpoint_across_the_limit_is_exact_or_warns(tmp_path, betas_first):
    def start(beta1):
        model = torch.nn.ParameterList(parameters((64, 128)))
        optimizer = dsquant.AdamW(model.parameters(), bits=4)
        optimizer.param_groups[0]["betas"] = beta1, 0.999
        return model, optimizer

    saving, resumed = start(0.99), start(0.99 if betas_first else 0.9)
    train(saving[1], range(3))
    dcp.save(get_optimizer_state_dict(*saving), checkpoint_id=tmp_path)
    with nullcontext() if betas_first else pytest.warns(UserWarning, match="converting"):
        dcp.load(state := get_optimizer_state_dict(*resumed), checkpoint_id=tmp_path)
        set_optimizer_state_dict(*resumed, state)
    assert bits_kept(resumed[1]) == [8, 4]
    if betas_first:
        assert_identical(resumed[1].state_dict()["state"], saving[1].state_dict()["state"])


def test_the_log_tells_of_a_beta1_that_a_scheduler_raised_before_the_first_step(caplog):
    optimizer = dsquant.AdamW(parameters((64, 128)), bits=4)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=20, max_momentum=0.99)
    with caplog.at_level(logging.INFO, "dsquant"):
        train(optimizer, range(1))
    assert "keeps exp_avg in 8 bits" in caplog.text


@pytest.mark.filterwarnings("error")
def test_one_cycle_never_changes_the_bits():
    optimizer = dsquant.AdamW(parameters((64, 128)), bits=4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=20)
    for step in range(19):
        train(optimizer, [step])
        schedule.step()
        assert bits_kept(optimizer) == [4, 4]


@given(
    cls=st.sampled_from([dsquant.AdamW, dsquant.AdEMAMix, dsquant.Lion]),
    bits=st.sampled_from([4, 8]),
    shape=st.lists(st.sampled_from([1, 1, 2, 3, 5, 129]), max_size=3),
)
def test_no_shapes_state_is_larger_than_float32s(cls, bits, shape):
    optimizer = cls(parameters(shape), bits=bits, min_8bit_size=0)
    train(optimizer, range(1))
    report = dsquant.memory_report(optimizer)
    assert report.state <= report.float32_state
    assert report.state < report.float32_state or set(bits_kept(optimizer)) == {32}
    assert report.codes or not shape or shape[-1] <= 2
