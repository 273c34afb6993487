"""Who gets a packed buffer from a `QuantizedWeight`, and PyTorch's functions that are wrapped."""

import importlib
import operator
import types

import pytest
import torch
import torch.distributed.checkpoint as dcp
import wrapt
from torch.distributed._state_dict_utils import _copy_state_dict, _create_cpu_state_dict
from torch.distributed.checkpoint._state_dict_stager import StateDictStager

from dsquant import QuantizedWeight
from dsquant.fsdp import weight_buffers
from dsquant.tensors import patching
from tests.support import assert_identical

WRAPPED = [
    *(holder[:2] for holder in weight_buffers.HOLDERS),
    ("torch.distributed.checkpoint.state_dict_loader", "_load_state_dict"),
    ("torch.distributed.checkpoint.state_dict", "_load_optim_state_dict"),
]


@pytest.fixture
def weight():
    return QuantizedWeight.from_float(torch.randn(16, 64))


@pytest.mark.parametrize(("module", "name"), WRAPPED)
def test_pytorch_still_has_the_function(module, name):
    function = operator.attrgetter(name)(importlib.import_module(module))
    assert isinstance(function, wrapt.FunctionWrapper | wrapt.BoundFunctionWrapper)


def test_a_function_that_has_gone_is_warned_of():
    with pytest.warns(RuntimeWarning, match="has no later.Class.method, so this happens"):
        patching.wrap(types.ModuleType("later"), "Class.method", print, "this happens")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_script_that_a_checkpoint_calls_gets_plain_buffers(weight, tmp_path):
    values = torch.randn(weight.shape)

    class Average:
        def state_dict(self):
            return {"sum": weight.new_zeros(weight.shape).copy_(values)}

        def load_state_dict(self, state):
            self.sum = state["sum"]

    dcp.save({"average": Average()}, checkpoint_id=tmp_path)
    dcp.load({"average": (loaded := Average())}, checkpoint_id=tmp_path)
    assert_identical(loaded.sum, values)


def test_both_ways_of_staging_a_checkpoint_keep_the_bytes(weight):
    state = {"weight": weight}
    for staged in (
        StateDictStager().stage(state),
        _copy_state_dict(state, _create_cpu_state_dict(state)),
    ):
        assert_identical(staged["weight"].parts, weight.parts)


def test_a_failure_does_not_leave_buffers_packed(weight):
    with pytest.raises(RuntimeError, match="device"):
        torch.nn.Linear(2, 2).to_empty(device="no such")
    assert type(torch.empty_like(weight)) is torch.Tensor
