"""What stage 3 of the old versions leaves in its buffers must not reach a step."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.engines import deepspeed_jobs as jobs
from tests.engines import swap_jobs
from tests.engines import zero_weight_jobs as weight_jobs
from tests.nvme import needs_nvme
from tests.support import exhaustive

pytestmark = [pytest.mark.slow, pytest.mark.deepspeed_versions]
# For each step, whether its two micro-batches use the second table.
USES = [(True, True), (False, False), (False, True), (True, False), (False, False)]


class Branching(nn.Module):
    def __init__(self, rows):
        super().__init__()
        torch.manual_seed(0)
        self.always, self.sometimes = nn.Embedding(rows, 101), nn.Embedding(rows, 101)

    def forward(self, tokens, both):
        return (self.always(tokens) + (self.sometimes(tokens) if both else 0)).square().mean()


def with_an_unused_table(offload):
    swaps = offload not in (None, "cpu")
    config = jobs.make_config(3, offload=bool(offload), name="SGD", lr=10.0, momentum=0.5, bits=32)
    if swaps:
        config = swap_jobs.make_config(offload, "plain", "fp32") | {
            "optimizer": config["optimizer"]
        }
    del config["scheduler"]
    config["gradient_clipping"], rows = 0, 5300 if swaps else 9
    engine, model = jobs.start(config, model=Branching(rows)), Branching(rows)
    optimizer = torch.optim.SGD(model.parameters(), lr=10.0, momentum=0.5)
    tokens = torch.tensor([0, 3, rows - 1])
    for uses in USES:
        for param in model.parameters():
            param.grad = torch.zeros_like(param)
        for both in uses:
            engine.backward(engine(tokens, both))
            engine.step()
            (model(tokens, both) / 2).backward()
        optimizer.step()
    assert not swaps or swap_jobs.swap_files(engine)
    torch.testing.assert_close(jobs.weights(engine), model.state_dict())


@pytest.mark.parametrize(
    "offload",
    [None, exhaustive("cpu"), pytest.param("nvme", marks=[needs_nvme, pytest.mark.exhaustive])],
)
def test_a_parameter_that_a_step_does_not_use_has_no_gradient(ranks, tmp_path, offload):
    ranks(2).run(with_an_unused_table, tmp_path if offload == "nvme" else offload)


def with_deepspeeds_swapper(folder):
    deepspeed = weight_jobs.set_up()
    offload = {"nvme_path": folder, "buffer_size": 20_000, "buffer_count": 5, "max_in_cpu": 0}
    config = weight_jobs.make_config(3, "fp32", offload)
    with deepspeed.zero.Init(config_dict_or_path=config):
        first = nn.Linear(100, 100)
        first.weight.nvme_swapper.buffers.fill_(torch.nan)  # as if never written
        model = nn.Sequential(first, nn.Linear(101, 101))
    assert "dsquant" not in type(first.weight.nvme_swapper).__module__
    with deepspeed.zero.GatheredParameters(weight := model[1].weight):
        expected = weight.detach().clone()
    engine = weight_jobs.start(model, config | {"optimizer": {"type": "DSQuantAdam"}})
    assert all(flat.isfinite().all() for flat in engine.optimizer.fp32_partitioned_groups_flat)
    assert torch.equal(jobs.weights(engine)["1.weight"], expected)
    dist.barrier()


@needs_nvme
@pytest.mark.exhaustive
def test_the_padding_in_an_adopted_swappers_files_is_cleared(ranks, tmp_path):
    ranks(2).run(with_deepspeeds_swapper, tmp_path)
