import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dsquant
from dsquant import DSQuantError
from tests.support import assert_identical, snapshot


class Network(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head, self.unused = (
            nn.Embedding(70, 99),
            nn.Linear(99, 70),
            nn.Linear(2, 2),
        )
        self.head.weight = self.embedding.weight
        self.layers = nn.Sequential(nn.Linear(99, 99), nn.LayerNorm(99), nn.Linear(99, 99))
        self.reentrant = reentrant

    def forward(self, step=0):
        hidden = self.embedding(torch.arange(step, step + 20))
        if self.reentrant is None:
            return self.head(self.layers(hidden)).square().mean()
        hidden = checkpoint(self.layers, hidden, use_reentrant=self.reentrant)
        return self.head(hidden).square().mean()


def fit(model, optimizer, steps):
    for step in steps:
        optimizer.param_groups[0]["lr"] = 0.01 / (step + 1)
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=step % 2)


def released(model=None):
    model = model or Network()
    return model, dsquant.AdamW(model.parameters(), gradient_release=True)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_the_result_is_that_of_the_usual_step(reentrant):
    runs = []
    for release in (True, False):
        model = Network(reentrant).bfloat16()
        model.head.bias.requires_grad_(False)
        groups = dsquant.parameter_groups(model)
        groups[1]["params"].append(model.head.bias)
        optimizer = dsquant.AdamW(groups, master_bits=24, gradient_release=release)
        fit(model, optimizer, range(2))
        model.head.bias.requires_grad_(True)
        model, optimizer = copy.deepcopy((model, optimizer)) if reentrant else (model, optimizer)
        optimizer.load_state_dict(optimizer.state_dict())
        fit(model, optimizer, range(2, 5))
        runs.append(snapshot(optimizer))
    assert_identical(*runs)


def test_a_bucket_of_gradients_is_alive_at_a_time(monkeypatch):
    model, grads, alive, launches = nn.Sequential(*(nn.Linear(8, 8) for _ in range(80))), [], [], []

    def note(param):
        grads.append(weakref.ref(param.grad))
        alive.append(sum(grad().numel() for grad in grads if grad() is not None))

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(note)
    _, optimizer = released(model)
    update = dsquant.kernels.update
    monkeypatch.setattr(dsquant.kernels, "update", lambda *a: launches.append(1) or update(*a))
    before = [param.clone() for param in model.parameters()]
    model(torch.ones(8)).sum().backward()
    assert max(alive) < 80 * 72 / 16 + 64
    assert len(launches) == 16
    assert not any(map(torch.equal, model.parameters(), before))
    assert dsquant.memory_report(optimizer).gradients == 0
    optimizer.step()
    assert all(param.grad is None for param in model.parameters())


def test_the_last_bucket_is_emptied_when_the_backward_pass_ends():
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 512))
    _, optimizer = released(model)
    model(torch.randn(8)).square().sum().backward()
    assert model[0].bias.count_nonzero() == 8
    assert dsquant.memory_report(optimizer).gradients == 0


@pytest.mark.parametrize(
    "misuse",
    [
        lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
        lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 1.0),
        lambda model, _: model().backward(),
        lambda model, _: (model.zero_grad(), model().backward()),
    ],
)
def test_what_needs_the_gradient_later_is_refused(misuse):
    model, optimizer = released()
    model().backward()
    before = snapshot(optimizer)
    with pytest.raises(DSQuantError, match="cannot honour.*clipping.*accumulation"):
        misuse(model, optimizer)
    assert_identical(snapshot(optimizer), before)


def test_a_grad_scaler_is_refused():
    (model, optimizer), scaler = released(), torch.amp.GradScaler("cpu")
    scaler.scale(model()).backward()
    with pytest.raises(DSQuantError, match="GradScaler"):
        scaler.step(optimizer)


def test_a_rate_that_is_set_too_late_is_refused():
    model, optimizer = released()
    model().backward()
    optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(DSQuantError, match="group 0 changed between backward"):
        optimizer.step()


def test_the_hooks_go_with_the_optimizer():
    model, optimizer = released()
    del optimizer
    gc.collect()
    model().backward()
    assert model.head.bias.grad.abs().sum() > 0


@pytest.mark.parametrize("release", [True, False])
def test_a_later_optimizer_takes_the_parameters_over(release):
    runs = []
    for model, _earlier in (released(), (Network(), None)):
        optimizer = dsquant.SGD(model.parameters(), gradient_release=release)
        fit(model, optimizer, range(2))
        runs.append(snapshot(optimizer))
    assert_identical(*runs)
