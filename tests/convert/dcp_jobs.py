"""Saving and resuming through DCP. This runs inside the ranks."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dsquant
from dsquant.tensors import QuantizedState, stored


class Model(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.up, self.down = nn.Linear(101, 192), nn.Linear(192, 67)
        self.experts = nn.Parameter(torch.randn(2, 33, 67) / 8)  # the third rank's shard is empty
        self.long = nn.Parameter(torch.randn(4099))
        self.frozen = nn.Parameter(torch.randn(67), requires_grad=False)

    def forward(self, inputs):
        outputs = self.down(self.up(inputs).tanh()) + self.frozen
        return (self.experts @ outputs.T).square().mean() + self.long.square().mean()


def _start(wrapper, kind, bits, seed):
    model, mesh = Model(seed), init_device_mesh("cpu", (dist.get_world_size(),))
    if wrapper == "tp":
        parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    elif wrapper == "fsdp2":
        fully_shard(model, mesh=mesh)
    elif wrapper == "fsdp1":
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    named = list(model.named_parameters())
    groups = [
        {"params": [param for name, param in named if "bias" not in name]},
        {"params": [param for name, param in named if "bias" in name], "weight_decay": 0.0},
    ]
    lr = 0.003 * seed  # so that only loading gives the saved one
    if kind == "torch":
        optimizer = torch.optim.AdamW(groups, lr=lr, foreach=False)
    else:
        optimizer = getattr(dsquant, kind)(groups, lr=lr, bits=bits)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def _train(model, optimizer, scheduler, steps):
    for step in steps:
        model(torch.randn(8, 101, generator=torch.Generator().manual_seed(step))).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def _whole(value):
    if isinstance(value, dict):
        parts = {**value, "codes": _whole(value["codes"]), "scales": _whole(value["scales"])}
        return QuantizedState(stored.unpack(parts, "moment")).dequantize()
    if isinstance(value, DTensor):
        return value.full_tensor().clone()
    return value.clone() if torch.is_tensor(value) else value


def _observe(model, optimizer, scheduler):
    options = StateDictOptions(full_state_dict=isinstance(model, FullyShardedDataParallel))
    weights, saved = get_state_dict(model, optimizer, options=options)
    states = saved["state"]
    return {
        "weights": {name: _whole(value) for name, value in weights.items()},
        "moments": {
            f"{name}/{kind}": _whole(value)
            for name, state in states.items()
            for kind, value in state.items()
            if kind.startswith("exp_avg")
        },
        "progress": {
            "steps": {name: int(state["step"]) for name, state in states.items()},
            "groups": [
                (g["lr"], g["initial_lr"], g["weight_decay"]) for g in saved["param_groups"]
            ],
            "scheduler": scheduler.last_epoch,
        },
        "noise keys": {name: state.get("noise_key") for name, state in states.items()},
    }


def _state(model, optimizer, scheduler, options):
    weights, moments = get_state_dict(model, optimizer, options=options)
    return {"app": {"model": weights, "optim": moments}, "scheduler": scheduler.state_dict()}


def _observe_twice(job):
    now = _observe(*job)
    _train(*job, range(100, 102))
    return now, _observe(*job)


def save(wrapper, kind, bits, folder, flatten=False):
    job = _start(wrapper, kind, bits, seed=1)
    _train(*job, range(5))
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    dcp.save(_state(*job, options), checkpoint_id=folder)
    return _observe_twice(job)


def resume(wrapper, kind, bits, folder, flatten=False):
    model, optimizer, scheduler = job = _start(wrapper, kind, bits, seed=2)
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    state = _state(*job, options)

    planner, metadata = dcp.DefaultLoadPlanner(), dcp.FileSystemReader(folder).read_metadata()
    planner.set_up_planner(state, metadata)
    assert not (differing := metadata.planner_data.items() ^ planner.mappings.items()), differing
    assert metadata.state_dict_metadata.keys() == planner.mappings.keys()

    dcp.load(state, checkpoint_id=folder)
    loaded = {"model_state_dict": state["app"]["model"], "optim_state_dict": state["app"]["optim"]}
    set_state_dict(model, optimizer, **loaded, options=options)
    scheduler.load_state_dict(state["scheduler"])
    return _observe_twice(job)
