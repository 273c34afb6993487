"""A step repeats the last one's launches only while nothing that they assume has changed."""

import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dsquant
from dsquant.kernels import staging
from tests.support import assert_identical, backend, parameters, snapshot, train

SHAPES = [(40, 128), (4100,), (9, 3), (0,)]


def move_weight(optimizer, param):
    param.data = param.data.clone()


def transpose_weight(optimizer, param):
    param.data = param.data.t().contiguous().t()


def cast_weight(optimizer, param):
    param.data = param.data.to(torch.float32 if param.dtype == torch.bfloat16 else torch.bfloat16)
    param.grad = param.grad.to(param.dtype) if param.grad is not None else None


def drop_gradient(optimizer, param):
    param.grad = None


def stride_gradient(optimizer, param):
    param.grad = torch.ones(*param.shape, 2, dtype=param.dtype)[..., 0]


def negate_gradient(optimizer, param):
    param.grad = torch.ones_like(param)._neg_view()


def drop_state(optimizer, param):
    optimizer.state.pop(param, None)


def replace_moments(optimizer, param):
    state = optimizer.state[param]
    for key in list(state.keys() & {"exp_avg", "exp_avg_sq"}):
        state[key] = state[key].clone()


def move_inner_tensors(optimizer, param):
    for value in optimizer.state[param].values():
        if torch.is_tensor(value):
            inner = getattr(value, "codes", value)
            inner.data = inner.data.clone()


def set_step(optimizer, param):
    if state := optimizer.state[param]:
        state["step"] += 5


def replace_step(optimizer, param):
    if state := optimizer.state[param]:
        state["step"] = torch.tensor(3.0)


def change_key(optimizer, param):
    if state := optimizer.state[param]:
        state["noise_key"] += 1


def change_settings(optimizer, param):
    group = optimizer.param_groups[0]
    group.update(
        lr=group["lr"] / 2, weight_decay=0.1 - group["weight_decay"], seed=group["seed"] + 1
    )


def change_bits(optimizer, param):
    optimizer.param_groups[0]["bits"] = 12 - optimizer.param_groups[0]["bits"]


def reload(optimizer, param):
    optimizer.load_state_dict(optimizer.state_dict())


CHANGES = [
    *(move_weight, transpose_weight, cast_weight, drop_gradient, stride_gradient, negate_gradient),
    *(drop_state, replace_moments, move_inner_tensors, set_step, replace_step, change_key),
    *(change_settings, change_bits, reload),
]


def run(changes):
    params = parameters(*SHAPES)
    optimizer = dsquant.Adam(params, lr=0.1)
    torch.manual_seed(0)
    for change, index in [(None, 0), *changes, (None, 0)]:
        for happens in (change, None):
            for param in params:
                param.grad = torch.randn(param.shape).to(param.dtype)
            if happens:
                happens(optimizer, params[index])
            optimizer.step()
    return snapshot(optimizer)


@pytest.mark.filterwarnings("ignore:Adam is converting")
@pytest.mark.parametrize("first", CHANGES)
def test_each_change_between_steps_is_seen(first):
    changes = [(first, 0), (first, 2)]
    with backend("reference"):  # which has no launches to repeat
        expected = run(changes)
    assert_identical(run(changes), expected)


@pytest.mark.filterwarnings("ignore:Adam is converting")
@settings(max_examples=10)
@given(st.lists(st.tuples(st.sampled_from(CHANGES), st.integers(0, 3)), max_size=4))
def test_any_sequence_of_changes_is_seen(changes):
    with backend("reference"):
        expected = run(changes)
    assert_identical(run(changes), expected)


def test_later_steps_build_no_jobs_and_keep_nothing_alive(monkeypatch):
    params = parameters(*SHAPES)
    optimizer = dsquant.AdamW(params)
    for step in range(3):
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
        if step == 0:
            monkeypatch.delattr(dsquant.kernels, "update")
    assert [state["step"] for state in optimizer.state.values()] == [3] * 4
    state = optimizer.state[params[0]]
    held = [weakref.ref(t) for t in (params[0].grad, state["exp_avg"].codes, state["exp_avg_sq"])]
    optimizer.zero_grad()
    state.clear()
    gc.collect()
    assert [ref() for ref in held] == [None] * 3


def stepped_twice(*dtypes):
    params = [param for dtype in dtypes for param in parameters((5000,), dtype=dtype)]
    optimizer = dsquant.AdamW(params)
    train(optimizer, range(2))
    return optimizer, params


@pytest.mark.parametrize("part", ["data", "grad"])
def test_freed_memory_is_refused(part):
    optimizer, (param,) = stepped_twice(torch.float32)
    storage = getattr(param, part).untyped_storage()
    storage.resize_(0)
    try:
        with pytest.raises(dsquant.DSQuantError, match="parameter 0 of group 0.* has been freed"):
            optimizer.step()
    finally:
        storage.resize_(4 * 5000)  # a failure's report would read it


def test_a_step_is_not_captured_in_a_cuda_graph(monkeypatch):
    optimizer, _ = stepped_twice(torch.float32)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(dsquant.DSQuantError, match="CUDA graph"):
        optimizer.step()


def test_a_step_that_fails_part_way_does_not_invite_a_retry(monkeypatch):
    optimizer, params = stepped_twice(torch.float32, torch.bfloat16)
    params[1].grad = torch.ones(10000, dtype=torch.bfloat16)[::2]  # needs a buffer

    def out_of_memory(*_):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(staging, "gather", out_of_memory)
    with pytest.raises(dsquant.DSQuantError, match="part-way, with OutOfMemoryError: no room"):
        optimizer.step()
