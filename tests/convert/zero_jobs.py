"""Saving and resuming a small DeepSpeed job. This runs inside the ranks."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dsquant
from tests.engines import deepspeed_jobs
from tests.support import floats

CLIENT_STATE = {"epoch": 3, "sampler": {"order": torch.arange(5)}}


class Model(deepspeed_jobs.Network):
    """With all that a module's state can hold: frozen and tied parameters, and a buffer."""

    def __init__(self, seed):
        super().__init__()
        self.extend([nn.Linear(53, 53), nn.Linear(53, 53), nn.Linear(53, 53)])
        self[6].weight = self[5].weight
        self[7].requires_grad_(False)
        self.register_buffer("seen", torch.full((3,), float(seed)))
        torch.manual_seed(seed)
        for param in self.parameters():
            nn.init.normal_(param, std=0.1)


def with_packed_weights(seed):
    """In an integer format, in NVFP4, and in a layer of FP-Quant."""
    model = Model(seed)
    model.extend([nn.Linear(53, 64), *(nn.Linear(64, size) for size in (64, 64, 53))])
    dsquant.quantize_weights(model[9], "int4")
    dsquant.quantize_weights(model[10], "nvfp4")
    model[11] = dsquant.FPQuantLinear.from_linear(model[11], weight_global_scale=100.0 * seed)
    return model


def config(stage, *args, bits=8, **settings):
    """`bits=None` is PyTorch's AdamW or SGD. A batch is the same at every world size."""
    made = deepspeed_jobs.make_config(stage, *args, bits=bits, **settings)
    if bits is None and settings.get("name") == "SGD":
        made["optimizer"] = {"type": "SGD", "params": {"lr": 0.003, "momentum": 0.9}}
        made["zero_allow_untested_optimizer"] = True
    elif bits is None:
        made["optimizer"] = {"type": "AdamW", "params": {"lr": 0.003, "torch_adam": True}}
    made["gradient_accumulation_steps"] = 1
    return made


def _start(config, seed, make=Model):
    import dsquant.deepspeed  # noqa: F401

    return deepspeed_jobs.start(copy.deepcopy(config), model=make(seed))


def _train(engine, steps):
    for step in steps:
        inputs = torch.randn(4, 101, generator=torch.Generator().manual_seed(step))
        outputs = engine(inputs.to(engine.get_data_types()[0])).float()
        engine.backward((outputs - inputs[:, :53] / 8).square().mean())
        engine.step()


def _observe(engine):
    """Through DeepSpeed's own accessors, which share nothing with the converter."""
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    optimizer, scaler = engine.basic_optimizer, getattr(engine.optimizer, "loss_scaler", None)
    if hasattr(engine.optimizer, "_hp_optimizer_states_linked") and optimizer.state:
        # DeepSpeed slices a plain optimizer's state before the second group has any.
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    states = list(optimizer.state.values())
    # Each read is a collective, and the universal loader fills a state in the order of a set.
    keys = sorted(key for state in states[:1] for key in state)
    kinds = [key for key in keys if key.startswith(("exp_avg", "momentum"))]
    trained = {name: p for name, p in engine.module.named_parameters() if p.requires_grad}
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        module = {name: value.clone() for name, value in engine.module.state_dict().items()}
    if "master_correction" in keys:
        masters = dsquant.deepspeed.fp32_state_dict(engine)
    else:
        masters = {name: safe_get_full_fp32_param(p).float() for name, p in trained.items()}
    return {
        "module": module,
        "masters": {name: masters[name] for name in trained},
        "moments": {
            f"{name}/{kind}": floats(safe_get_full_optimizer_state(param, kind)).clone()
            for name, param in trained.items()
            for kind in kinds
        },
        "progress": {
            "steps": sorted({int(state["step"]) for state in states if "exp_avg" in state}),
            "engine": (engine.global_steps, engine.skipped_steps),
            "groups": [
                (group["lr"], tuple(group.get("betas", ())), group["weight_decay"])
                for group in optimizer.param_groups
            ],
            "scheduler": engine.lr_scheduler.state_dict(),
            "loss scale": scaler.cur_scale if scaler else 1.0,
        },
        "noise keys": [state.get("noise_key") for state in states],
    }


def save(config, folder, steps=6):
    """What the job held when it saved, and two steps later."""
    engine = _start(config, seed=1)
    _train(engine, range(steps))
    engine.save_checkpoint(folder, "tag", client_state=CLIENT_STATE)
    dist.barrier()
    return _observe_twice(engine)


def save_unobserved(config, folder):
    engine = _start(config, seed=1)
    _train(engine, [0])
    engine.save_checkpoint(folder, "tag")
    engine.destroy()


def resume(config, folder, can_step=True):
    engine = _start(config, seed=2)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* is converting")  # the file must be in the job's bits
        _, client_state = engine.load_checkpoint(str(folder))
    assert client_state["epoch"] == CLIENT_STATE["epoch"]
    assert torch.equal(client_state["sampler"]["order"], CLIENT_STATE["sampler"]["order"])
    if can_step:
        return _observe_twice(engine)
    now = _observe(engine)
    with pytest.raises(RuntimeError, match="state_steps"):
        _train(engine, [0])
    engine.destroy()
    return (now,)


def pass_on_packed_weights(config, source, folder):
    """The model's output after loading `source`, or else after a step. It is saved to `folder`."""
    engine = _start(config, 2 if source else 1, with_packed_weights)
    if source:
        engine.load_checkpoint(str(source))
    else:
        _train(engine, [0])
    engine.save_checkpoint(folder, "tag")
    with torch.no_grad():
        outputs = engine(torch.linspace(-1, 1, 202).view(2, 101).bfloat16())
    engine.destroy()
    return outputs


def _observe_twice(engine):
    now = _observe(engine)
    _train(engine, range(100, 102))
    later = _observe(engine)
    engine.destroy()
    return now, later
