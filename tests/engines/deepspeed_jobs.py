"""A small DeepSpeed job whose sizes divide by nothing. This runs inside the ranks."""

import contextlib
import logging

import pytest
import torch
import torch.distributed as dist
from torch import nn

from dsquant.optim.state.state_dict import pack
from tests.support import deepspeed_has


class Network(nn.Sequential):
    def __init__(self):
        torch.manual_seed(1)
        layers = nn.Linear(101, 131), nn.Tanh(), nn.Linear(131, 97), nn.LayerNorm(97)
        super().__init__(*layers, nn.Linear(97, 53))

    def groups(self):
        vectors = [param for param in self.parameters() if param.dim() == 1]
        matrices = [param for param in self.parameters() if param.dim() == 2]
        return [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]


def make_config(stage, dtype="fp32", offload=False, name="AdamW", zero=None, **settings):
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.05,
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 5}},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 20_000, **(zero or {})},
    }
    if name:
        config["optimizer"] = {"type": f"DSQuant{name}", "params": {"lr": 0.003, **settings}}
    if stage == 3:
        config["zero_optimization"].update(sub_group_size=6000, param_persistence_threshold=100)
    if offload:
        config["zero_optimization"]["offload_optimizer"] = {"device": "cpu", "pin_memory": False}
    if dtype == "fp16":  # the first steps overflow and are skipped
        config["fp16"] = {"enabled": True, "initial_scale_power": 24, "hysteresis": 1}
    elif dtype != "fp32":
        config["bf16"] = {"enabled": True}
    if dtype == "bf16 master":
        config["bf16"].update(bf16_master_weights_and_grads=True, bf16_optimizer_states=True)
    if dtype == "bf16, fp32 sums":
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    return config


def skip_if_refused(stage, dtype, offload):
    is_refused = not offload and (stage, dtype) in ((0, "bf16"), (1, "bf16, fp32 sums"))
    if is_refused and not deepspeed_has("0.19.6"):
        pytest.skip("dsquant refuses this on DeepSpeed 0.18")


def start(config, client=None, model=None, groups=None, **arguments):
    import deepspeed

    from dsquant.deepspeed import compat

    compat.skip_shared_memory_op()
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # slow, but it computes
    model = model or Network()
    groups = model.groups() if isinstance(model, Network) else groups
    optimizer = client(groups) if client else arguments.pop("optimizer", None)
    return deepspeed.initialize(
        model=model, model_parameters=groups, optimizer=optimizer, config=config, **arguments
    )[0]


def train(engine, steps):
    losses, dtype = [], next(engine.parameters()).dtype
    for step in steps:
        for micro_step in range(2):
            seed = (step * 2 + micro_step) * 8 + dist.get_rank()
            inputs = torch.randn(4, 101, generator=torch.Generator().manual_seed(seed)).to(dtype)
            inputs = inputs.to(engine.device)
            loss = (engine(inputs).float() - inputs[:, :53].float() / 8).square().mean()
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
    return losses


def weights(engine):
    """The most precise copy of every weight, gathered."""
    from deepspeed.utils import safe_get_full_fp32_param

    gather = safe_get_full_fp32_param if engine.zero_optimization() else torch.detach
    return {name: gather(param).clone() for name, param in engine.module.named_parameters()}


def state(engine):
    states = engine.basic_optimizer.state.values()
    return [pack(state) for state in states]


@contextlib.contextmanager
def announcements():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("dsquant").addHandler(handler)
    yield lines
    logging.getLogger("dsquant").removeHandler(handler)
