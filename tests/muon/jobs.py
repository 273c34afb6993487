"""A language model of awkward shapes, and PyTorch's optimizers as the oracle for training it."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor, init_device_mesh

import dsquant
from dsquant.kernels import newton_schulz
from tests.engines import deepspeed_jobs

HIDDEN = ("experts", "few_rows", "up.weight", "down.weight")
SETTINGS = {"lr": 0.02, "weight_decay": 0.1, "adamw_lr": 0.003}
CLIP = 0.05
MICRO_STEPS = 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.tokens, self.up = nn.Embedding(97, 43), nn.Linear(43, 101)
        self.experts = nn.Parameter(torch.randn(3, 101, 23) / 10)
        self.few_rows = nn.Parameter(torch.randn(3, 69) / 8)  # a fourth rank gets none
        self.down, self.norm = nn.Linear(72, 59), nn.LayerNorm(59)
        self.output = nn.Linear(59, 97, bias=False)

    def forward(self, tokens):
        hidden = torch.einsum("bi,eio->beo", self.up(self.tokens(tokens)).tanh(), self.experts)
        hidden = torch.cat([hidden.flatten(1), hidden.flatten(1) @ self.few_rows.T], 1)
        logits = self.output(self.norm(self.down(hidden))).float()
        return nn.functional.cross_entropy(logits, (tokens * 7 + 3) % 97)


def loss_of(model, step, micro_step, rank, device="cpu"):
    """Its scale jumps from step to step. Muon ignores a constant one, and so constant clipping."""
    generator = torch.Generator().manual_seed((step * MICRO_STEPS + micro_step) * 8 + rank)
    return model(torch.randint(97, (96,), generator=generator).to(device)) * 8 ** (step % 2)


class Oracle:
    """torch.optim.Muon on each hidden matrix and expert, and torch.optim.AdamW on the rest."""

    def __init__(self, params):
        self.params = dict(params)
        self.matrices = [each for name in HIDDEN for each in self._cut(self.params[name].data)]
        others = [param for name, param in self.params.items() if name not in HIDDEN]
        self.muon = torch.optim.Muon(self.matrices, lr=0.02, weight_decay=0.1)
        self.adamw = torch.optim.AdamW(others, lr=0.003, betas=(0.9, 0.95), weight_decay=0.1)

    @staticmethod
    def _cut(tensor):
        return tensor.unbind() if tensor.dim() == 3 else [tensor]

    def step(self):
        grads = [each for name in HIDDEN for each in self._cut(self.params[name].grad)]
        for matrix, grad in zip(self.matrices, grads, strict=True):
            matrix.grad = grad
        self.muon.step()
        self.adamw.step()


def unsharded(ranks, steps, bits=32, clip=CLIP, empty_step=False):
    """The weights after one process has trained on all ranks' data. No bits mean the oracle."""
    model = Model()
    params = model.named_parameters()
    optimizer = dsquant.Muon(params, bits=bits, **SETTINGS) if bits else Oracle(params)
    if empty_step:  # as DeepSpeed takes in 16 bits without ZeRO, to make any optimizer's state
        (0 * loss_of(model, 0, 0, 0)).backward()
        optimizer.step()
    for step in range(steps):
        model.zero_grad()
        for micro_step in range(MICRO_STEPS):
            for rank in range(ranks):
                (loss_of(model, step, micro_step, rank) / (MICRO_STEPS * ranks)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return weights(model)


def weights(model):
    whole = {
        name.removeprefix("module."): (
            param.to(param.device_mesh.device_type).full_tensor()
            if isinstance(param, DTensor)
            else param
        )
        for name, param in model.named_parameters()
    }
    return {name: param.detach().cpu().clone() for name, param in whole.items()}


def error(actual, expected, names=None):
    """The largest error of any parameter, over how far it has moved."""
    start = weights(Model())
    assert actual.keys() == start.keys()
    errors = [
        (actual[name] - expected[name]).norm() / (expected[name] - start[name]).norm()
        for name in names or start
    ]
    return torch.stack(errors).max().item()


@contextlib.contextmanager
def orthogonalized():
    """Yields the shapes of the matrices that this rank orthogonalizes."""
    shapes, original = [], newton_schulz.orthogonalize

    def watched(matrix, **settings):
        shapes.append(tuple(matrix.shape))
        return original(matrix, **settings)

    with mock.patch.object(newton_schulz, "orthogonalize", watched):
        yield shapes


MATRICES = sorted([(101, 23)] * 3 + [(3, 69), (101, 43), (59, 72)])


def wrapped(kind, device="cpu", **settings):
    """The model and its optimizer under "ddp", "fsdp2", "hsdp" or "offload"."""
    model, ranks, device = Model(), dist.get_world_size(), torch.device(device)
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model.to(device))
        return model, dsquant.Muon(model, **SETTINGS | settings)
    shape = (2, ranks // 2) if kind == "hsdp" else (ranks,)
    options = {
        "mesh": init_device_mesh(device.type, shape, mesh_dim_names=("a", "b")[: len(shape)])
    }
    if kind == "offload":
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=device.type != "cpu")
    for module in (model.up, model.down, model):
        fsdp.fully_shard(module, **options)
    return model, dsquant.Muon(model.parameters(), **SETTINGS | settings)


def train(model, optimizer, steps, device="cpu", clip=CLIP):
    for step in steps:
        for micro_step in range(MICRO_STEPS):
            (loss_of(model, step, micro_step, dist.get_rank(), device) / MICRO_STEPS).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()


def make_config(stage, dtype="fp32", offload=False, zero=None, **settings):
    config = deepspeed_jobs.make_config(stage, dtype, offload, "Muon", zero, **SETTINGS | settings)
    del config["scheduler"]
    if dtype == "fp16":
        config["fp16"]["initial_scale_power"] = 10
    return config | {"gradient_clipping": CLIP}


def start(config, model=None, **arguments):
    model = model or Model()
    return deepspeed_jobs.start(config, model=model, groups=list(model.parameters()), **arguments)


def train_engine(engine, steps):
    for step in steps:
        for micro_step in range(MICRO_STEPS):
            engine.backward(loss_of(engine, step, micro_step, dist.get_rank(), engine.device))
            engine.step()
    return {name: each.float().cpu() for name, each in deepspeed_jobs.weights(engine).items()}
