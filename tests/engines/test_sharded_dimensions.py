"""Whichever dimensions are cut between blocks, the shards step as the whole tensor does."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard

import dsquant
from tests.engines.fsdp_jobs import mesh
from tests.simulated_gpu.ranks import own_device

pytestmark = pytest.mark.slow

CASES = [
    ((3, 9, 301), [Shard(1)]),
    ((3, 3, 1024), [Shard(1)]),  # a rank gets nothing
    ((3, 2, 1024), [Shard(2)]),
    ((5, 64, 16), [Shard(1)]),  # within a row of folded dimensions
    ((2, 3, 5, 256), [Shard(2)]),
    ((5, 7, 256), [Shard(0), Shard(1)]),
    ((3, 7, 512), [Shard(1), Shard(2)]),
    ((3, 7, 257), [Replicate(), Shard(1)]),
    ((3, 8, 256), [Shard(1), Shard(1)]),
    ((3, 8, 256), [_StridedShard(1, split_factor=2), Shard(1)]),
    ((24, 256), [_StridedShard(0, split_factor=3)]),  # as of a fused projection
    ((3, 16, 256), [_StridedShard(1, split_factor=2), Shard(0)]),
]
SETTINGS = [dict(bits=4), dict(amsgrad=True, master_bits=24)]


def stepped(shape, place, **settings):
    generator = torch.Generator().manual_seed(0)
    param = torch.nn.Parameter(place(torch.randn(shape, generator=generator).bfloat16()))
    optimizer, kept = dsquant.AdamW([param], lr=0.01, **settings), []
    for step in range(4):  # the second repeats the first's launches
        param.grad = place(torch.randn(shape, generator=generator).bfloat16())
        if step == 2 and hasattr(param, "placements"):
            shard = param.grad._local_tensor
            param.grad._local_tensor = shard.transpose(0, -1).contiguous().transpose(0, -1)
        kept.append(param.grad)  # so that each lies elsewhere
        optimizer.step()
    return param.detach()


def compare(shape, placements, ranks, device="cpu", **settings):
    def place(tensor):
        return distribute_tensor(tensor.to(device), ranks, placements, src_data_rank=None)

    expected = place(stepped(shape, lambda tensor: tensor.to(device), **settings))
    found = stepped(shape, place, **settings)
    assert torch.equal(found.to_local(), expected.to_local()), (shape, placements, settings)


def compare_all():
    for shape, placements in CASES:
        for settings in SETTINGS:
            compare(shape, placements, mesh(4) if len(placements) == 1 else mesh(2, 2), **settings)


def test_shards_of_any_dimension_are_bit_identical_to_the_whole(ranks):
    ranks(4).run(compare_all)


def compare_on_gpus():
    device = own_device()
    ranks = init_device_mesh(device.type, (dist.get_world_size(),))
    for paged in (False, True):
        compare(*CASES[0], ranks, device, paged=paged, amsgrad=True)


def test_so_they_are_on_gpus_also_when_paged(gpu_ranks):
    gpu_ranks().run(compare_on_gpus)
