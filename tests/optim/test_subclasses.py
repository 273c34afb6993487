"""Optimizers that users write, by today's architecture page and by the released one."""

import inspect
import pickle

import pytest
import torch
from dsquant.optim.options import DEFAULT_BITS  # where the release had it

import dsquant
from dsquant.config import LionSettings, SGDSettings
from dsquant.kernels import rules
from dsquant.optim.base import QuantizedOptimizer
from tests.support import assert_identical, parameters, snapshot, train

SHAPES = (40, 128), (9,)


def trained(optimizer):
    train(optimizer, range(2))
    optimizer = pickle.loads(pickle.dumps(optimizer))
    optimizer.load_state_dict(optimizer.state_dict())
    train(optimizer, range(2, 4))
    return optimizer


class ReleasedLion(QuantizedOptimizer[LionSettings]):
    """The release's optim/lion.py."""

    _schema = LionSettings
    _moments = rules.LION.moments

    def __init__(self, params, lr=1e-4, betas=(0.9, 0.99), *, bits=DEFAULT_BITS, **options):
        defaults = dict(lr=lr, betas=betas, weight_decay=0.0, bits=bits)
        super().__init__(params, defaults, options)

    def _update_rule(self, settings, step):
        return rules.LION, rules.Scalars(
            grad_sign=settings.grad_sign,
            rate1=1 - settings.betas[0],
            rate2=1 - settings.betas[1],
            step1=settings.lr,
            slack1=1.0,
        )


class ReleasedHalfStep(dsquant.Lion, seed=3):
    def _update_rule(self, settings, step):
        rule, scalars = super()._update_rule(settings, step)
        return rule, scalars._replace(step1=scalars.step1 / 2)


@pytest.mark.parametrize(
    ("cls", "arguments"), [(ReleasedLion, {"lr": 0.25, "seed": 3}), (ReleasedHalfStep, {"lr": 0.5})]
)
def test_a_subclass_of_the_released_layout_steps_as_before(cls, arguments):
    theirs = trained(cls(parameters(*SHAPES), **arguments))
    ours = trained(dsquant.Lion(parameters(*SHAPES), lr=0.25, seed=3))
    assert_identical(list(theirs.state), list(ours.state))
    assert_identical(theirs.state_dict()["state"], ours.state_dict()["state"])


class MixedSettings(SGDSettings):
    use_adamw: bool


class Mixed(QuantizedOptimizer[MixedSettings]):
    """SGD, with AdamW for the groups that ask for it."""

    _schema = MixedSettings

    def __init__(self, params, lr, use_adamw=False, **compatibility):
        momentum, dampening, weight_decay, nesterov = 0.9, 0.0, 0.0, False
        super().__init__(params, locals(), compatibility)

    @classmethod
    def moments_of(cls, group):
        return (rules.ADAMW if group["use_adamw"] else rules.SGD).moments

    def _update_rule(self, settings, step):
        other = (dsquant.AdamW if settings.use_adamw else dsquant.SGD)(
            parameters((1,)), settings.lr
        )
        return other._update_rule(other.settings_of(0), step)


def test_the_groups_of_one_optimizer_may_keep_different_moments():
    def two_groups():
        return [{"params": [param]} for param in parameters(SHAPES[0], SHAPES[0])]

    groups = two_groups()
    groups[1]["use_adamw"] = True
    mixed = trained(Mixed(groups, 0.1))
    assert mixed.moments == rules.ADAMW.moments
    for number, cls in enumerate((dsquant.SGD, dsquant.AdamW)):
        pure = trained(cls(two_groups(), 0.1))
        (ours,), (theirs,) = (each.param_groups[number]["params"] for each in (mixed, pure))
        assert torch.equal(ours, theirs)
        assert_identical(mixed.state_dict()["state"][number], pure.state_dict()["state"][number])


def test_moments_that_the_rule_does_not_use_are_refused():
    class Mistaken(dsquant.Lion):
        _moments = rules.ADAMW.moments

    optimizer = Mistaken(parameters(*SHAPES))
    with pytest.raises(dsquant.DSQuantError, match="Mistaken.moments_of does not give .* 'lion'"):
        train(optimizer, [0])
    assert_identical(snapshot(optimizer), snapshot(Mistaken(parameters(*SHAPES))))


@pytest.mark.parametrize("name", ["Adam", "AdamW", "AdEMAMix", "Lion", "SGD"])
def test_a_signature_shows_the_shared_keywords_with_the_defaults_that_apply(name):
    cls = getattr(dsquant, name)
    shown = {key: each.default for key, each in inspect.signature(cls).parameters.items()}
    optimizer = cls(parameters((1,)))
    applied = vars(optimizer.settings_of(0)) | vars(optimizer.options)
    for key in ("bits", "master_bits", "seed", "maximize", "gradient_release", "min_8bit_size"):
        assert shown[key] == applied[key]
        assert f"{key}: " in QuantizedOptimizer.__doc__
    assert not shown["paged"]
    assert not applied["paged"]
