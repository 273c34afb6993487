"""Small models with packed weights under DeepSpeed. This runs inside the ranks."""

import contextlib
import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dsquant
from dsquant.tensors import QuantizedWeight
from tests.nvme import needs_nvme
from tests.support import deepspeed_has

NVME = pytest.param("nvme", marks=needs_nvme)
BLOCK = {"weights": {"include": "*"}}
INT4 = {"num_bits": 4, "group_size": 64, "group_dim": 1, "symmetric": False}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
TOKENS = torch.arange(12).view(2, 6) * 7


class Network(nn.Module):
    """With a tied head, and packed sizes that two ranks do not divide."""

    def __init__(self, width=128):
        super().__init__()
        torch.manual_seed(1)
        self.embed = nn.Embedding(131, width)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(4))
        self.norm = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, 131, bias=False)
        self.lm_head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = hidden + block(hidden).tanh()
        return self.lm_head(self.norm(hidden)) / 16


def quantized(dtype="bf16", format="int4", width=128, **options):
    model = Network(width).to(DTYPES[dtype])
    return dsquant.quantize_weights(model, format, **{"include": "*", **options})


def scramble(model):
    """Codes that, read as floats of any width, are NaNs of both kinds, subnormals, -0 and inf."""
    words = [0xFFFF, 0x7F81, 0x7C01, 0xFFC1, 0x0001, 0x8001, 0x0000, 0x8000, 0x7F80, 0x7C00]
    words = torch.tensor(words).to(torch.int16)
    for weight in model.parameters():
        if isinstance(weight, QuantizedWeight):
            codes = weight.parts["codes"].view(torch.int16)
            codes.copy_(words[torch.randint(len(words), codes.shape)])
    return model


def with_lora(model):
    import peft

    torch.manual_seed(2)
    settings = peft.LoraConfig(r=4, target_modules=r"blocks\.\d", init_lora_weights=False)
    return peft.get_peft_model(model, settings)


def make_config(stage=3, dtype="bf16", offload=None, trains=False, zero=None, **blocks):
    """`offload` is "cpu", a folder, or settings for NVMe."""
    zero = {"stage": stage, "reduce_bucket_size": 20_000, **(zero or {})}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero, **blocks}
    if stage == 3:
        zero.setdefault("param_persistence_threshold", 200)
    if offload == "cpu":
        zero["offload_param"] = {"device": "cpu"}
    elif offload:
        settings = offload if isinstance(offload, dict) else {"nvme_path": offload}
        settings = {"device": "nvme", "buffer_count": 2, **settings}
        zero["offload_param"] = settings | {"nvme_path": str(settings["nvme_path"])}
        config["aio"] = {"block_size": 4096}
    if dtype != "fp32":
        config[dtype] = {"enabled": True, **({"loss_scale": 8} if dtype == "fp16" else {})}
    if trains:
        config["gradient_clipping"] = 0
        config["optimizer"] = {"type": "DSQuantAdamW", "params": {"lr": 0.01, "bits": 32}}
    return config


def set_up():
    """Layers of a few kilobytes are swapped, where DeepSpeed would wait for a megabyte."""
    import deepspeed
    from deepspeed.runtime.swap_tensor import partitioned_param_swapper

    from dsquant.deepspeed import compat

    compat.skip_shared_memory_op()
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # slow, but it computes
    deepspeed.init_distributed(verbose=False)
    partitioned_param_swapper.MIN_AIO_BYTES = 4096
    return deepspeed


def start(model, config, **arguments):
    return set_up().initialize(model=model, config=copy.deepcopy(config), **arguments)[0]


def lora_engine(config, format="int4", seed=0, **options):
    torch.manual_seed(seed)
    model = quantized("bf16", format, **options)
    for weight in model.parameters():  # a base of its own for each seed
        if hasattr(weight, "parts"):
            weight.parts["codes"].add_(seed)
    return start(with_lora(model), config)


@contextlib.contextmanager
def zero_init(config):
    with set_up().zero.Init(config_dict_or_path=config):
        yield


def logits(model):
    with torch.no_grad():
        return model(TOKENS)


def as_the_engine_casts(model):
    """DeepSpeed 0.18 also casts buffers, such as RoPE's frequencies."""
    return model if deepspeed_has("0.19.6") else model.to(model.dtype)


def assert_runs_like(engine, expected):
    """DeepSpeed traces the second pass, and prefetches from the third."""
    assert expected.isfinite().all()
    for _ in range(3):
        torch.testing.assert_close(logits(engine), expected, rtol=0, atol=0)


def loss_of(model, step):
    tokens = (TOKENS + step) % 131
    outputs = model(tokens).float().flatten(0, 1)
    return nn.functional.cross_entropy(outputs, tokens.flatten().roll(1))


def train(engine, steps):
    losses = []
    for step in steps:
        losses.append(loss := loss_of(engine, step))
        engine.backward(loss)
        engine.step()
    return [loss.item() for loss in losses]


def packed_bytes(model):
    """Each packed weight's bytes, from a model in memory or under an engine."""
    with set_up().zero.GatheredParameters(list(model.parameters())):
        weights = {name: getattr(layer, "weight", None) for name, layer in model.named_modules()}
        return {
            name: weight.to_flat(torch.uint8).clone()
            for name, weight in weights.items()
            if isinstance(weight, QuantizedWeight)
        }


def swap_files(engine):
    """This rank's, smallest first."""
    swapper = next(engine.module.parameters()).nvme_swapper
    return sorted(Path(swapper.swap_folder).iterdir(), key=lambda file: file.stat().st_size)


def swapped_bytes(folder):
    dist.barrier()
    size = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
    dist.barrier()
    return size
