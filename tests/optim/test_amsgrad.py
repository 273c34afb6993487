"""AMSGrad against PyTorch's, over runs long enough for rounding errors to pile up."""

import pytest
import torch

import dsquant
from dsquant import DSQuantError
from tests.support import assert_identical, floats, parameters, snapshot, train


@pytest.mark.parametrize("bits", [8, 4])
def test_the_maximum_neither_creeps_up_nor_decays(bits):
    """Rows of like gradients, of unlike ones, of fading ones, and beside one that grows."""
    spread = torch.tensor([0.3, 1.5, 0.7, 0.7])[:, None, None]
    sizes = (torch.randn(4, 4, 256) * spread).exp()
    ours, theirs = (
        cls(parameters(sizes.shape), amsgrad=True, **more)
        for cls, more in ((dsquant.AdamW, {"bits": bits}), (torch.optim.AdamW, {"fused": True}))
    )
    for step in range(4000):
        grad = torch.randn(sizes.shape) * sizes
        grad[2] /= 1 + step / 200
        grad[3, :, 0] *= 1 + step / 100
        for optimizer in (ours, theirs):
            optimizer.param_groups[0]["params"][0].grad = grad
            optimizer.step()
    found, exact = (
        floats(*(s["max_exp_avg_sq"] for s in o.state.values())) for o in (ours, theirs)
    )
    ratios = (found / exact).sqrt().flatten(1).mean(1)  # of the denominators
    assert (ratios > 0.995).all()
    assert (ratios < torch.tensor([1.01, 1.03, 1.02, 1.05])).all()
    assert dsquant.memory_report(ours).bytes_per_parameter < 5.1 + bits / 8


def mixed(cls, **settings):
    first, second = parameters((20, 256), (20, 256))
    groups = [{"params": [first]}, {"params": [second], "amsgrad": False}]
    return cls(groups, betas=(0.9, 0.5), weight_decay=0.1, amsgrad=True, **settings)


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_pytorchs_state_loads_and_goes_on_alike_in_each_group(name):
    theirs = mixed(getattr(torch.optim, name))
    train(theirs, range(5))
    weights = snapshot(theirs)["weights"]
    ours = getattr(dsquant, name)([{"params": [w.requires_grad_()]} for w in weights], bits=32)
    ours.load_state_dict(theirs.state_dict())
    for optimizer in (ours, theirs):
        train(optimizer, range(5, 10))
    torch.testing.assert_close(weights, snapshot(theirs)["weights"])
    assert ["max_exp_avg_sq" in state for state in ours.state.values()] == [True, False]


def test_a_resume_is_exact():
    first, second = (mixed(dsquant.AdamW, bits=4) for _ in range(2))
    train(first, range(3))
    train(second, range(3))
    second.state.clear()
    second.load_state_dict(first.state_dict())
    for optimizer in (first, second):
        train(optimizer, range(3, 6))
    assert_identical(snapshot(second), snapshot(first))


def test_state_without_it_keeps_its_keys_and_cannot_pass_for_state_with_it():
    plain = dsquant.AdamW([{"params": parameters((9,)), "amsgrad": False}], amsgrad=False)
    train(plain, range(1))
    saved = plain.state_dict()
    assert "amsgrad" not in saved["param_groups"][0]
    assert saved["state"][0].keys() == {"step", "noise_key", "exp_avg", "exp_avg_sq"}
    with pytest.raises(DSQuantError, match=r"lacks \['max_exp_avg_sq'\]"):
        dsquant.AdamW(parameters((9,)), amsgrad=True).load_state_dict(saved)
