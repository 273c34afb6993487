import copy
import functools
import gc
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn

import dsquant
from dsquant import DSQuantError
from dsquant.optim.build import replace
from tests.support import assert_identical, parameters, train


def quantize(optimizer, model=None, **settings):
    replace.quantize(optimizer, replace.read_block(settings, "the block"), model)
    return optimizer


def two_groups():
    first, second = parameters((64, 96), (4100,))
    return [{"params": [first]}, {"params": [second], "lr": 0.02, "weight_decay": 0.5}]


def weights(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.AdamW, dict(fused=True, betas=(0.8, 0.9), eps=1e-3, maximize=True)),
        (torch.optim.Adam, dict(weight_decay=0.3, foreach=True)),
        (torch.optim.AdamW, dict(amsgrad=True, betas=(0.9, 0.5))),
        (torch.optim.Adam, dict(weight_decay=0.3, decoupled_weight_decay=True)),
        (torch.optim.SGD, dict(momentum=0.8, nesterov=True, weight_decay=0.1)),
        (torch.optim.SGD, dict(momentum=0.5, dampening=0.3)),
    ],
)
def test_32_bits_follow_the_original_under_its_scheduler_and_a_loss_scaler(cls, settings):
    def run(change):
        optimizer = cls(two_groups(), lr=0.01, **settings)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        change(optimizer)
        scaler = torch.amp.GradScaler("cpu")
        for _ in range(5):
            optimizer.zero_grad()
            scaler.scale(sum(p.square().sum() for p in weights(optimizer))).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
        return optimizer

    with warnings.catch_warnings():
        warnings.simplefilter("error")  # a scheduler warns of a step that it did not see
        ours = run(functools.partial(quantize, bits=32))
    assert isinstance(ours, dsquant.Adam | dsquant.SGD)
    torch.testing.assert_close(weights(ours), weights(run(id)), rtol=1e-5, atol=2e-6)


def test_it_equals_one_that_was_ours_from_the_start_and_pickles():
    groups = two_groups()
    groups[1]["bits"] = 8
    ours = dsquant.AdamW(copy.deepcopy(groups), bits=4, seed=3, min_8bit_size=10)
    changed = quantize(torch.optim.AdamW(groups), bits=4, seed=3, min_8bit_size=10)
    changed = pickle.loads(pickle.dumps(changed))
    for optimizer in (ours, changed):
        train(optimizer, range(3))
    assert [group["bits"] for group in changed.param_groups] == [4, 8]
    assert_identical(changed.state_dict(), ours.state_dict())


def test_what_the_script_holds_stays_live():
    optimizer, steps = torch.optim.AdamW(two_groups()), []
    groups, group, zero_grad = (
        optimizer.param_groups,
        optimizer.param_groups[0],
        optimizer.zero_grad,
    )
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    quantize(optimizer)
    group["lr"] = 0.0
    train(optimizer, [0])
    zero_grad()
    assert groups is optimizer.param_groups
    assert torch.equal(group["params"][0], two_groups()[0]["params"][0])
    assert group["params"][0].grad is None
    assert steps == [1]
    assert dsquant.memory_report(optimizer).codes > 0


def test_one_of_ours_changes_only_in_what_is_asked():
    groups = two_groups()
    groups[1]["bits"] = 32
    optimizer = quantize(dsquant.Lion(groups, bits=4, seed=5), paged=True)
    assert [(g["bits"], g["seed"]) for g in optimizer.param_groups] == [(4, 5), (32, 5)]
    assert optimizer.options.paged
    quantize(optimizer, bits=8, master_bits=24)
    assert [(g["bits"], g["master_bits"]) for g in optimizer.param_groups] == [(8, 24), (32, 24)]


def small_model():
    return nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 100))


def test_float32_modules_get_a_last_group_with_the_same_settings():
    model = small_model()
    optimizer = torch.optim.AdamW(model.named_parameters(), lr=0.5, weight_decay=0.2)
    train(quantize(optimizer, model, float32="Embedding"), [0])
    assert [(g["param_names"], g["lr"], g["weight_decay"]) for g in optimizer.param_groups] == [
        (["1.weight", "1.bias"], 0.5, 0.2),
        (["0.weight"], 0.5, 0.2),
    ]
    assert type(optimizer.state[model[0].weight]["exp_avg"]) is torch.Tensor
    assert type(optimizer.state[model[1].weight]["exp_avg"]) is dsquant.QuantizedState


class Clipped(torch.optim.AdamW):
    pass


def stepped(params):
    optimizer = torch.optim.AdamW(params)
    train(optimizer, [0])
    return optimizer


def scheduled(params):
    return torch.optim.lr_scheduler.StepLR(torch.optim.AdamW(params), 1).optimizer


def patched(params):
    optimizer = scheduled(params)
    optimizer.step = functools.wraps(optimizer.step)(lambda: None)
    return optimizer


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (torch.optim.RMSprop, {}, "torch.optim.rmsprop.RMSprop"),
        (Clipped, {}, "Clipped, a subclass of AdamW"),
        (functools.partial(torch.optim.Adam, differentiable=True), {}, "differentiable=True"),
        (functools.partial(torch.optim.Adam, differentiable=True), {}, "differentiable"),
        (torch.optim.SGD, {}, "without momentum"),
        (stepped, {}, "already has state"),
        (patched, {}, "step of this AdamW was replaced"),
        (scheduled, {"float32": "Embedding"}, "scheduler would not drive"),
        (torch.optim.AdamW, {"float32": "wieght"}, "Did you mean 'weight'"),
        (torch.optim.AdamW, {"bitz": 4}, "Did you mean 'bits'"),
        (torch.optim.AdamW, {"bits": 5}, "bits=5"),
        (torch.optim.AdamW, {"min_8bit_size": -1}, "min_8bit_size=-1"),
        (torch.optim.AdamW, {"lr": 0.1}, "lr belongs to the optimizer"),
        (dsquant.optim.AdamW8bit, {"bits": 4}, "AdamW8bit has bits=8"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(make, settings, message):
    model = small_model()
    optimizer = make(list(model.parameters()))
    cls, before = type(optimizer), copy.deepcopy(optimizer.state_dict())
    with pytest.raises(DSQuantError, match=message):
        quantize(optimizer, model, **settings)
    assert type(optimizer) is cls
    assert_identical(optimizer.state_dict(), before)


def test_parameters_that_an_engine_swaps_out_are_freed():
    optimizer = dsquant.AdamW(parameters((64, 96)))
    original = weakref.ref(weights(optimizer)[0])
    optimizer.param_groups[0]["params"] = parameters((32, 96))
    gc.collect()
    assert original() is None
