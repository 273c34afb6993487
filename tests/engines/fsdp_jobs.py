"""A model of awkward shapes under each of PyTorch's wrappers. This runs inside the ranks."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dsquant
from tests.support import floats


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.up, self.down = nn.Linear(101, 192), nn.Linear(192, 51)
        self.convolution = nn.Conv2d(51, 9, 3, padding=1)
        self.experts = nn.Parameter(torch.randn(5, 9, 301) / 3)
        self.few_rows = nn.Parameter(torch.randn(3, 1505) / 40)  # a fourth rank gets none
        self.vector = nn.Parameter(torch.randn(4099))

    def forward(self, inputs):
        hidden = self.convolution(self.down(self.up(inputs).tanh())[:, :, None, None]).flatten(1)
        hidden = torch.einsum("bi,eio->beo", hidden, self.experts).flatten(1)
        return (hidden @ self.few_rows.T).float().square().mean() + self.vector.square().mean()


@functools.cache
def mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])


def wrap(kind, dtype=torch.float32):
    """`kind` is words: a wrapper, then any of "mixed", "offload" and, for FSDP1, "orig", "mesh"."""
    model, words, ranks = Awkward().to(dtype), kind.split(), dist.get_world_size()
    if words[0] == "plain":
        return model
    if words[0] == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if words[0] == "fsdp1":
        # Its offload pins memory and waits on a stream, neither of which a CPU build has.
        torch.Tensor.pin_memory = lambda tensor: tensor
        torch.cpu.Stream.synchronize = lambda stream: None
        return fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([nn.Linear]),
            device_id=torch.device("cpu"),
            device_mesh=mesh(ranks) if "mesh" in words else None,
            use_orig_params="orig" in words,
            mixed_precision=fsdp.MixedPrecision(torch.bfloat16) if "mixed" in words else None,
            cpu_offload=fsdp.CPUOffload("offload" in words),
        )
    options = {"mesh": mesh(ranks) if words[0] == "fsdp2" else mesh(2, ranks // 2)}
    if words[0] == "tp":
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(model, options["mesh"]["inner"], plan)
        options["mesh"] = options["mesh"]["outer"]
    if "mixed" in words:
        options["mp_policy"] = fsdp.MixedPrecisionPolicy(torch.bfloat16)
    if "offload" in words:
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=False)
    for module in (model.up, model.down, model):
        fsdp.fully_shard(module, **options)
    return model


def start(kind, name="AdamW", bits=8, dtype=torch.float32, options=None):
    model = wrap(kind, dtype)
    cls = (
        torch.optim.AdamW
        if name == "torch"
        else functools.partial(getattr(dsquant, name), bits=bits)
    )
    return model, cls(model.parameters(), lr=0.003, **options or {})


def train(model, optimizer, steps, kind=""):
    """Real forward and backward passes, on different data for each data-parallel rank."""
    rank = dist.get_rank() // 2 if kind.startswith("tp") else dist.get_rank()
    for step in steps:
        inputs = torch.randn(4, 101, generator=torch.Generator().manual_seed(step * 8 + rank))
        model(inputs.to(next(model.parameters()).dtype)).backward()
        optimizer.step()
        optimizer.zero_grad()


def feed(model, optimizer, steps):
    """Steps on gradients that are the same at every world size."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in model.parameters():
            grad = torch.randn(param.shape, generator=generator).to(param.dtype)
            if isinstance(param, DTensor):
                grad = distribute_tensor(
                    grad, param.device_mesh, param.placements, src_data_rank=None
                )
            param.grad = grad
        optimizer.step()
        optimizer.zero_grad()


def whole(tensor):
    tensor = tensor.int() if tensor.dtype == torch.int16 else tensor  # which gloo lacks
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gathered(model, optimizer):
    """Every weight and every decoded moment, by name; under FSDP1, this rank's shards."""
    return {
        name.removeprefix("module."): {
            "weight": whole(param.detach()).clone(),
            **{
                key: floats(whole(value)).clone()
                for key, value in optimizer.state.get(param, {}).items()
                if key != "noise_key" and param.numel()
            },
        }
        for name, param in model.named_parameters()
    }
