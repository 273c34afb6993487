"""`dsquant convert` on Muon's checkpoints, whose groups keep different moments."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as sharded

import dsquant
from tests.convert.support import assert_moments_close, convert
from tests.muon import jobs
from tests.support import assert_identical, exhaustive, floats, parameters, train

pytestmark = pytest.mark.slow


def observed(engine):
    """Through DeepSpeed's own accessors, which share nothing with the converter."""
    from deepspeed.utils import safe_get_full_optimizer_state

    moments = {
        f"{name}/{key}": floats(safe_get_full_optimizer_state(param, key)).clone()
        for name, param in engine.module.named_parameters()
        for key in (["momentum_buffer"] if name in jobs.HIDDEN else ["exp_avg", "exp_avg_sq"])
    }
    return jobs.train_engine(engine, ()), moments


def saves(config, folder):
    jobs.train_engine(engine := jobs.start(config), range(2))
    engine.save_checkpoint(folder)
    return observed(engine)


def resumes(config, folder):
    (engine := jobs.start(config)).load_checkpoint(folder)
    found = observed(engine)
    return *found, jobs.train_engine(engine, range(2, 3))


@pytest.mark.parametrize(
    ("old", "new", "bits"), [((2, 2), (3, 1), 8), exhaustive((3, 2), (1, 3), 32)]
)
def test_zero_is_resharded(ranks, tmp_path, old, new, bits):
    source, target = jobs.make_config(old[0]), jobs.make_config(new[0], bits=bits)
    for config in (source, target):
        config["zero_optimization"]["sub_group_size"] = 6000
    weights, moments = ranks(old[1]).run(saves, source, tmp_path / "old")[0]
    options = "--stage", new[0], "--world-size", new[1], "--bits", bits
    output = convert(tmp_path / "old", tmp_path / "new", *options)
    with pytest.raises(dsquant.DSQuantError, match="no Muon loads the universal format"):
        convert(tmp_path / "old", tmp_path / "universal", "--universal")
    found = ranks(new[1]).run(resumes, target, output)[0]
    assert_identical(found[0], weights)
    assert_moments_close(found[1], moments, bits)
    assert 0.1 < jobs.error(found[2], weights, jobs.HIDDEN) < 1


def moments_of(model, optimizer):
    return {
        f"{name}/{key}": floats(value)
        for name, param in model.named_parameters()
        for key, value in optimizer.state[param].items()
        if key not in ("step", "noise_key")
    }


def save(model, optimizer, folder):
    train(optimizer, range(2))
    model.zero_grad()  # or the next optimizer's state dict would have no state to load into
    dcp.save(
        {"optimizer": sharded.get_optimizer_state_dict(model, optimizer)}, checkpoint_id=folder
    )
    return moments_of(model, optimizer)


def load(model, optimizer, folder):
    state = {"optimizer": sharded.get_optimizer_state_dict(model, optimizer)}
    dcp.load(state, checkpoint_id=folder)
    sharded.set_optimizer_state_dict(model, optimizer, state["optimizer"])
    return moments_of(model, optimizer)


@pytest.mark.filterwarnings("error:dsquant is converting")
def test_dcp_changes_its_bits_and_cannot_become_pytorchs_with_adamws_groups(tmp_path):
    model = jobs.Model()
    saved = save(model, dsquant.Muon(model.parameters()), tmp_path / "old")
    convert(tmp_path / "old", tmp_path / "new", "--bits", 32)
    assert_identical(
        load(model, dsquant.Muon(model.parameters(), bits=32), tmp_path / "new"), saved
    )
    with pytest.raises(dsquant.DSQuantError, match="PyTorch's Muon has no groups"):
        convert(tmp_path / "old", tmp_path / "plain", "--optimizer", "torch")
    with pytest.raises(dsquant.DSQuantError, match="group 0: Muon's momentum cannot have bits=4"):
        convert(tmp_path / "old", tmp_path / "small", "--bits", 4)


def test_dcp_goes_from_pytorchs_muon_and_back(tmp_path):
    model = torch.nn.ParameterList(parameters((65, 64), (3, 5)))
    saved = save(model, torch.optim.Muon(model.parameters()), tmp_path / "old")
    convert(tmp_path / "old", tmp_path / "ours", "--bits", 8)
    quantized = load(model, dsquant.Muon(model.parameters()), tmp_path / "ours")
    assert_moments_close(quantized, saved, 8)
    with pytest.warns(UserWarning, match="converting 32-bit"):
        assert_identical(load(model, dsquant.Muon(model.parameters()), tmp_path / "old"), quantized)
    convert(tmp_path / "ours", tmp_path / "back", "--optimizer", "torch")
    assert_identical(
        load(model, torch.optim.Muon(model.parameters()), tmp_path / "back"), quantized
    )
