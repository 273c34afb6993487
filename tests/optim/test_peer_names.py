"""Each name that bitsandbytes or torchao has, stepped beside the class that has it there."""

import inspect
import pickle
import warnings

import bitsandbytes
import pytest
import torch
import torchao.optim

import dsquant
from dsquant import optim
from tests.support import parameters, train

RULES = ("Adam", "AdEMAMix", "Lion", "SGD")
PEERS = [
    pytest.param(getattr(library, name), id=f"{library.__name__}.{name}")
    for library in (bitsandbytes.optim, torchao.optim)
    for name in dir(library)
    if name.removeprefix("Paged").startswith(RULES) and "Fp8" not in name
]
OTHER_SETTINGS = {
    "Adam": dict(betas=(0.8, 0.9), eps=0.1),
    "AdEMAMix": dict(betas=(0.8, 0.9, 0.95), eps=0.1, alpha=2.0, t_alpha=5, t_beta3=8),
    "Lion": dict(betas=(0.8, 0.9)),
    "SGD": dict(momentum=0.7),
}


def moved(cls, **settings):
    """A weight too small for any of them to quantize, and one that all do."""
    params = parameters((300,), (32, 256))
    optimizer = cls(params, **settings)
    if isinstance(optimizer, optim.base.QuantizedOptimizer):
        optimizer = pickle.loads(pickle.dumps(optimizer))
    with torch.compiler.set_stance("force_eager"):  # torchao's
        train(optimizer, range(6))
    after = optimizer.param_groups[0]["params"]
    return [a - b for a, b in zip(after, parameters((300,), (32, 256)), strict=True)], optimizer


@pytest.mark.filterwarnings("ignore:Paged optimizers are not supported on CPU")
@pytest.mark.parametrize("defaults", [True, False])
@pytest.mark.parametrize("peer", PEERS)
def test_a_name_steps_as_its_peer_does(peer, defaults):
    name = peer.__name__
    rule = next(rule for rule in RULES if rule in name)
    settings = dict(lr=0.01, momentum=0.9) if rule == "SGD" else {}  # which they require
    if not defaults:
        settings = dict(lr=0.01, weight_decay=0.5, **OTHER_SETTINGS[rule])
    stated = {}
    if name in ("Adam", "Adam8bit") and not defaults:
        stated["decoupled_weight_decay"] = peer.__module__.startswith("bitsandbytes")
    # bitsandbytes' own AdEMAMix32bit keeps no third moment, and cannot step.
    theirs, _ = moved(bitsandbytes.optim.AdEMAMix if "AdEMAMix32" in name else peer, **settings)
    with warnings.catch_warnings(action="error"):
        ours, optimizer = moved(getattr(optim, name), **settings, **stated)

    bits = 4 if "4bit" in name else 8 if "8bit" in name or hasattr(dsquant, name) else 32
    rounding = {4: 0.4, 8: 0.25 if rule == "Lion" else 0.05, 32: 1e-3}[bits]
    for mine, expected, error in zip(ours, theirs, (1e-3, rounding), strict=True):
        assert (mine - expected).norm() < error * expected.norm()
    assert optimizer.defaults["bits"] == bits
    assert optimizer.options.paged == name.startswith("Paged")


@pytest.mark.parametrize("peer", PEERS)
def test_a_name_has_its_peers_positions_and_defaults(peer):
    cls = getattr(optim, peer.__name__)
    positional = inspect.getfullargspec(cls).args[1:]
    ours, theirs = (inspect.signature(each).parameters for each in (cls, peer))
    assert list(theirs)[: len(positional)] == positional
    required = {"lr", "momentum"} if "SGD" in cls.__name__ else set()
    for key in set(positional) - required:
        assert ours[key].default == theirs[key].default, key


def decayed(**settings):
    return [{"params": parameters((5,)), "weight_decay": 0.1, **settings}]


def loaded_from_bitsandbytes():
    saved = bitsandbytes.optim.Adam8bit(decayed()).state_dict()
    optim.Adam8bit(parameters((5,))).load_state_dict(saved)


@pytest.mark.parametrize(
    "make",
    [
        lambda: optim.Adam8bit(parameters((5,)), weight_decay=0.1),
        lambda: optim.Adam8bit(decayed()),
        lambda: optim.Adam8bit(parameters((5,))).add_param_group(decayed()[0]),
        lambda: optim.Adam(decayed(), optim_bits=8),
        loaded_from_bitsandbytes,
    ],
)
def test_a_decay_on_which_the_peers_disagree_is_warned_of(make):
    with pytest.warns(UserWarning, match="decoupled_weight_decay=True for bitsandbytes' rule"):
        make()


@pytest.mark.filterwarnings("error")
def test_the_unstated_decay_is_torchaos_and_a_stated_one_is_quiet():
    optim.Adam8bit(decayed(decoupled_weight_decay=False))
    optim.Adam(decayed())
    with pytest.warns(UserWarning, match="adds weight_decay to the gradient"):
        unstated, _ = moved(optim.Adam8bit, weight_decay=0.5)
    stated, _ = moved(optim.Adam8bit, weight_decay=0.5, decoupled_weight_decay=False)
    assert all(map(torch.equal, unstated, stated))
