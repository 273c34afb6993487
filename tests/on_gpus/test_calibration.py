"""Calibration across ranks, in a group that takes no host tensor."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dsquant
from dsquant.weights.calibration import input_importance
from dsquant.weights.selection import select_weights
from tests.simulated_gpu.ranks import own_device


class Experts(nn.Module):
    """The second expert gets no token on rank 0, or on a single rank."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.experts = nn.ModuleList(nn.Linear(64, 32) for _ in range(2))

    def forward(self, inputs, expert):
        return self.experts[expert](inputs)


def batch_of(rank, device):
    inputs = torch.randn(9, 64, generator=torch.Generator().manual_seed(rank)) * (rank + 1)
    return inputs.to(device), min(rank, 1)


def measure(ranks, device):
    model, batches = Experts().to(device), [batch_of(rank, device) for rank in ranks]
    importance = input_importance(model, select_weights(model.experts), batches)
    dsquant.to_fp_quant(model, dsquant.FPQuantConfig(forward_dtype="nvfp4"), calibration=batches)
    return importance, [expert.act_global_scale.cpu() for expert in model.experts]


def measure_in_a_default_group(on_gpu):
    """The script has either moved its model, or chosen its GPU, and not both."""
    dist.init_process_group()
    if not on_gpu:
        torch.accelerator.set_device_index(own_device().index)
    return measure([dist.get_rank()], own_device() if on_gpu else "cpu")


@pytest.mark.filterwarnings("ignore:.*calibration")
@pytest.mark.parametrize("on_gpu", [True, False])
def test_every_rank_gets_the_statistics_of_all(gpu_ranks, on_gpu):
    results = gpu_ranks().run_script(measure_in_a_default_group, on_gpu)
    expected = measure(range(len(results)), "cpu")
    torch.testing.assert_close(results, [expected] * len(results), rtol=1e-5, atol=0)
