"""Pickles and programs of earlier releases name modules and classes that have moved since."""

import inspect
import pkgutil

import pytest
import torch

from dsquant.moved import MOVED
from tests.support import ROOT


@pytest.fixture(scope="module")
def pickled():
    """Whole objects, saved by commit 988e8f9 with what each of them then computed."""
    return torch.load(ROOT / "tests/fixtures/pickles_v1.pt", weights_only=False)


@pytest.mark.parametrize("name", ["AdamW", "AdamW8bit", "AdEMAMix", "Lion", "SGD"])
def test_a_pickled_optimizer_takes_the_step_that_it_took_then(pickled, name):
    model, optimizer = pickled["optimizers"][name]
    optimizer.zero_grad()
    model(pickled["inputs"]).square().mean().backward()
    if optimizer.defaults["bits"] == 4:  # whose step then had no settling, as at 32 bits
        optimizer.param_groups[0]["bits"] = 32
    optimizer.step()
    torch.testing.assert_close(model.weight.detach(), pickled["stepped"][name], rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["int4", "int8", "mxfp4", "nvfp4", "flat", "fp_quant"])
def test_a_pickled_layer_computes_what_it_did_then(pickled, name):
    expected = pickled["outputs"][name]
    torch.testing.assert_close(pickled["layers"][name](pickled["inputs"].to(expected)), expected)


def test_a_pickled_observer_keeps_its_range(pickled):
    assert pickled["observer"].max_val == pickled["inputs"].max()


@pytest.mark.parametrize("old", MOVED)
def test_every_old_name_leads_to_its_new_place(old):
    found, expected = (pkgutil.resolve_name(f"dsquant.{name}") for name in (old, MOVED[old]))
    for name in [name for name in dir(expected) if inspect.ismodule(expected) and name[:2] != "__"]:
        assert getattr(found, name) is getattr(expected, name)
    assert inspect.ismodule(expected) or found is expected
