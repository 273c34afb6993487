"""State dicts that the peers' own optimizers wrote."""

import copy

import bitsandbytes
import pytest
import torch
import torchao.optim

import dsquant
from dsquant import DSQuantError
from tests.support import assert_identical, parameters, snapshot, train

SHAPES = [(32, 256), (33, 129), (7,)]
PEERS = {
    "torch": (torch.optim.AdamW, dsquant.AdamW, 1e-5),
    "torchao 8": (torchao.optim.AdamW8bit, dsquant.AdamW, 1e-4),
    "torchao 4": (torchao.optim.AdamW4bit, dsquant.AdamW, 1e-4),
    "bitsandbytes 32": (bitsandbytes.optim.AdamW, dsquant.AdamW, 1e-4),
    "bitsandbytes 8": (bitsandbytes.optim.AdamW8bit, dsquant.AdamW, 1e-3),
    "bitsandbytes AdEMAMix 32": (bitsandbytes.optim.AdEMAMix, dsquant.AdEMAMix, 1e-4),
    "bitsandbytes AdEMAMix 8": (bitsandbytes.optim.AdEMAMix8bit, dsquant.AdEMAMix, 1e-3),
}


@pytest.fixture(autouse=True)
def _torchao_without_compiling():
    with torch.compiler.set_stance("force_eager"):
        yield


def trained(cls, **settings):
    optimizer = cls(parameters(*SHAPES), lr=0.02, weight_decay=0.3, **settings)
    train(optimizer, range(20))
    return optimizer


@pytest.mark.filterwarnings("ignore:.*is converting")
@pytest.mark.parametrize("name", PEERS)
@pytest.mark.parametrize("bits", [32, 8])
def test_the_next_step_is_the_one_that_the_peer_takes(name, bits):
    theirs, ours, error = PEERS[name]
    peer = trained(theirs, **({"t_alpha": 30} if "AdEMAMix" in name else {}))
    expected = peer.param_groups[0]["params"]
    start, params = copy.deepcopy(expected), copy.deepcopy(expected)
    optimizer = ours(params, bits=bits)
    optimizer.load_state_dict(peer.state_dict())
    train(optimizer, [20])
    train(peer, [20])
    for param, twin, before in zip(params, expected, start, strict=True):
        assert (param - twin).norm() < (error if bits == 32 else 0.02) * (twin - before).norm()
        assert optimizer.state[param]["step"] == 21
    assert (dsquant.memory_report(optimizer).unquantized < 100) == (bits == 8)


def nested(saved, index=1):
    return saved["state"][index]["__bnb_optimizer_quant_state__"]


def test_bitsandbytes_state_loads_unnested_too_and_keeps_a_second_moment():
    saved = copy.deepcopy(trained(bitsandbytes.optim.AdamW8bit).state_dict())
    nested(saved)["state2"].zero_()
    saved["state"][1] = {"step": 20, **nested(saved)}
    optimizer = dsquant.AdamW(parameters(*SHAPES), bits=32)
    optimizer.load_state_dict(saved)
    state = list(optimizer.state.values())[1]
    assert state["exp_avg"].any()
    assert torch.equal(state["exp_avg_sq"], state["exp_avg"].square())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("qmap1"), "needs uint8 state1, qmap1"),
        (lambda state: state.pop("state2"), "lacks state1 or state2"),
        (lambda state: state.update(absmax2=state["absmax2"][:3]), "absmax2 has 3 scales"),
        (lambda state: state["absmax1"][1, -1].zero_(), "CUDA AdEMAMix overwrote"),
    ],
)
def test_bitsandbytes_state_that_cannot_be_read_is_named(damage, message):
    saved = copy.deepcopy(trained(bitsandbytes.optim.AdEMAMix8bit).state_dict())
    damage(nested(saved))
    optimizer = dsquant.AdEMAMix(parameters(*SHAPES), bits=32)
    before = snapshot(optimizer)
    with pytest.raises(DSQuantError, match=f"parameter 1.*{message}"):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)
