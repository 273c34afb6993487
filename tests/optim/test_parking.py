"""The ways in which trainers move optimizer state to the host and back, on a GPU."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as checkpoint
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_map_only

import dsquant
from dsquant.fsdp.dtensors import local
from tests.simulated_gpu.ranks import own_device
from tests.support import assert_identical


def entries(optimizer):
    for state in optimizer.state.values():
        yield from ((state, key) for key in state if torch.is_tensor(state[key]))


def replacing(to_host):
    def move(optimizer, device):
        for state, key in entries(optimizer):
            parks = device == "cpu" and not local(state[key]).is_cpu
            state[key] = to_host(state[key]) if parks else state[key].to(device, non_blocking=True)

    return move


def by_data(optimizer, device):
    for state, key in entries(optimizer):
        state[key].data = state[key].data.to(device, non_blocking=True)


def pinned_like(value):
    return torch.empty_like(value, device="cpu", pin_memory=True).copy_(value, non_blocking=True)


def by_shard(optimizer, device):
    for state, key in entries(optimizer):
        if key != "step":
            state[key] = copy.copy(state[key])
            state[key]._local_tensor = state[key]._local_tensor.to(device, non_blocking=True)


ANYWHERE = {
    "to": replacing(lambda value: value.to("cpu", non_blocking=True)),
    "cpu": replacing(lambda value: value.detach().cpu()),
    "empty_like": replacing(pinned_like),
}
UNSHARDED = {"data": by_data, "pin_memory": replacing(lambda value: value.cpu().pin_memory())}
SHARDED = {"shard": by_shard}


def start(sharded, **options):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(101, 131), nn.Linear(131, 53)).to(own_device(), torch.bfloat16)
    if sharded:
        fully_shard(model)
    return model, dsquant.AdEMAMix(model.parameters(), bits=4, master_bits=24, **options)


def train(model, optimizer, step, moves=()):
    inputs = torch.randn(4, 101, generator=torch.Generator().manual_seed(step))
    model(inputs.to(own_device(), torch.bfloat16)).square().mean().backward()
    for move, device in moves:  # the last is still under way when the step starts
        move(optimizer, device)
    optimizer.step()
    optimizer.zero_grad()


def everything(model, optimizer):
    torch.accelerator.synchronize()
    nest = model.state_dict(), optimizer.state_dict()
    return tree_map_only(torch.Tensor, lambda tensor: local(tensor).to("cpu", copy=True), nest)


def places(optimizer):
    """The types of device that hold the moments' and corrections' bytes."""
    shards = [local(state[key]) for state, key in entries(optimizer) if key != "step"]
    parts = ([s, s.codes, s.scales] if type(s) is dsquant.QuantizedState else [s] for s in shards)
    return {part.device.type for part in itertools.chain(*parts)}


def parked_each_way(sharded):
    (model, optimizer), control = start(sharded), start(sharded)
    device, steps = own_device(), itertools.count()

    def step_both(*moves):
        step = next(steps)
        train(model, optimizer, step, moves)
        train(*control, step)
        assert_identical(everything(model, optimizer), everything(*control))
        assert places(optimizer) == {device.type}

    step_both()
    for name, move in (ANYWHERE | (SHARDED if sharded else UNSHARDED)).items():
        move(optimizer, "cpu")
        assert places(optimizer) == {"cpu"}, name
        assert_identical(everything(model, optimizer), everything(*control))
        move(optimizer, device)
        moments = [state["exp_avg"] for state in optimizer.state.values()]
        step_both()
        assert all(map(lambda a, b: a is b["exp_avg"], moments, optimizer.state.values())), name
        step_both()  # which repeats the last launches
        step_both((move, device), (move, "cpu"))  # the first puts the counters on the GPU

    # As accelerate does, here into an optimizer that is parked
    saved = tree_map_only(torch.Tensor, lambda part: part.to(device), control[1].state_dict())
    train(model, optimizer, 99)
    model.load_state_dict(control[0].state_dict())
    ANYWHERE["to"](optimizer, "cpu")
    optimizer.load_state_dict(saved)
    step_both()

    # Keeping a state dict on the host, and no state
    options = checkpoint.StateDictOptions(cpu_offload=True)
    saved = checkpoint.get_optimizer_state_dict(model, optimizer, options=options)
    optimizer.state.clear()
    checkpoint.set_optimizer_state_dict(model, optimizer, saved)
    step_both()


@pytest.mark.parametrize("sharded", [False, True])
def test_parked_state_stays_quantized_and_exact(gpu_ranks, sharded):
    gpu_ranks().run(parked_each_way, sharded)


def parked_in_other_ways():
    runs = [start(False), start(False), start(False, paged=True)]
    for run in runs:
        train(*run, 0)
    for state in runs[1][1].state.values():
        for key, value in state.items():
            if isinstance(value, dsquant.QuantizedState):
                state[key] = value.new_empty(value.shape, device="cpu").copy_(value)
    train(*runs[0], 1)
    with pytest.warns(UserWarning, match="converting 32-bit optimizer state"):
        train(*runs[1], 1)
    train(*runs[2], 1, [(ANYWHERE["to"], device) for device in (own_device(), "cpu")])
    for run in runs[1:]:
        assert_identical(everything(*run), everything(*runs[0]))


def test_state_that_was_parked_as_floats_or_is_paged_goes_on_exactly(gpu_ranks):
    gpu_ranks().run(parked_in_other_ways)
