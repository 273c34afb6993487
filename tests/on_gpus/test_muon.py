"""Muon with the weights on GPUs, where offloaded shards must visit the GPU for each collective."""

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

import dsquant
from tests.muon import jobs
from tests.simulated_gpu.ranks import own_device
from tests.support import assert_identical, parameters, snapshot, train

STEPS = 2
TOLERANCE = 0.1  # for 8 bits and products in bfloat16, beside the oracle's float32


def assert_as_unsharded(results, clip=jobs.CLIP):
    assert_identical(results, [results[0]] * len(results))
    expected = jobs.unsharded(len(results), STEPS, clip=clip)
    assert jobs.error(results[0], expected, jobs.HIDDEN) < TOLERANCE


def under_pytorch(kind, clip):
    if kind == "hsdp" and dist.get_world_size() % 2:
        kind = "fsdp2"
    model, optimizer = jobs.wrapped(kind, own_device().type)
    jobs.train(model, optimizer, range(STEPS), own_device(), clip)
    return jobs.weights(model)


# Clipping offloaded gradients needs a backend for the host, which Muon itself must do without.
@pytest.mark.sampled
@pytest.mark.parametrize(
    ("kind", "clip"), [("ddp", jobs.CLIP), ("hsdp", jobs.CLIP), ("offload", None)]
)
def test_pytorchs_wrappers(gpu_ranks, kind, clip):
    assert_as_unsharded(gpu_ranks().run(under_pytorch, kind, clip), clip or 1e9)


def under_deepspeed(stage, offload):
    config = jobs.make_config(stage, offload=offload)
    if offload:
        config["zero_optimization"]["offload_optimizer"]["pin_memory"] = True
    return jobs.train_engine(jobs.start(config), range(STEPS))


@pytest.mark.sampled
@pytest.mark.deepspeed_versions
@pytest.mark.parametrize(
    ("stage", "offload"), [(0, False), (1, False), (2, True), (3, False), (3, True)]
)
def test_zero(gpu_ranks, stage, offload):
    assert_as_unsharded(gpu_ranks().run_script(under_deepspeed, stage, offload))


def pages_its_momentum():
    optimizers = [
        dsquant.Muon(parameters((65, 70), (4100,), device=own_device()), paged=paged)
        for paged in (False, True)
    ]
    for optimizer in optimizers:
        train(optimizer, range(3))
    states = list(optimizers[1].state.values())
    assert states[0]["momentum_buffer"].is_pinned()
    assert_identical(
        *tree_map_only(torch.Tensor, torch.Tensor.cpu, list(map(snapshot, optimizers)))
    )


def test_paged_state_gives_the_same_steps(gpu_ranks):
    gpu_ranks().run(pages_its_momentum)
