"""A ZeRO-3 job whose sub-groups are just large enough to swap. This runs inside the ranks."""

import copy
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from tests.engines import deepspeed_jobs

PIPELINES = {
    "plain": {},
    "read": {"pipeline_read": True},
    "write": {"pipeline_write": True},
    "both": {"pipeline_read": True, "pipeline_write": True},
}


class Network(nn.Module):
    """Four sub-groups that swap, of three sizes, with two between them that do not.

    It is made of lookups, since matrix products in 16 bits are slow on a CPU.
    """

    def __init__(self, seed, ranks):
        super().__init__()
        torch.manual_seed(seed)
        rows = ranks * 2640
        self.gain = nn.Parameter(torch.ones(1))  # only padding on the second rank
        self.tables = nn.ModuleList(nn.Embedding(rows + n, 101) for n in (1, 75, 1, 30))
        self.layer = nn.Linear(101, 67)
        self.head = nn.Linear(67, 53)

    def forward(self, inputs):
        tokens = (inputs.float()[:, :16].abs() * 1e4).long()
        hidden = sum(table(tokens % table.num_embeddings).mean(1) for table in self.tables)
        return self.head(self.layer(hidden * self.gain).tanh())

    def groups(self, bits):
        first, second, third, fourth = (table.weight for table in self.tables)
        members = [
            [self.gain, self.layer.bias, first, second, self.layer.weight],
            [self.head.weight, third, self.head.bias],
            [fourth],
        ]
        return [{"params": params, "bits": b} for params, b in zip(members, bits, strict=True)]


def _times_as_many(config):
    """bf16 masters need twice the elements to be swapped."""
    return 1 + config.get("bf16", {}).get("bf16_master_weights_and_grads", False)


def make_config(
    folder=None, pipeline="both", dtype="bf16", name="AdamW", weights=False, params=None, **offload
):
    """Offloaded to NVMe under `folder`, or without one to the CPU."""
    config = deepspeed_jobs.make_config(3, dtype, offload=True, name=name, **params or {})
    zero = config["zero_optimization"]
    times = _times_as_many(config)
    zero.update(sub_group_size=2**18 * times, reduce_bucket_size=600_000 * times)
    if dtype == "fp16":
        config["fp16"].update(initial_scale_power=22, loss_scale_window=2)
    if folder:
        nvme = {"device": "nvme", "nvme_path": str(Path(folder, "nvme")), "pin_memory": False}
        zero["offload_optimizer"] = {**nvme, **PIPELINES[pipeline], **offload}
        if weights:
            zero["offload_param"] = {**nvme, "max_in_cpu": 0, "buffer_size": 600_000 * times}
            zero["offload_param"]["buffer_count"] = 10
    return config


def start(config, bits=(8, 8, 8), seed=1, ranks=None):
    from deepspeed.runtime.swap_tensor import partitioned_param_swapper, utils

    partitioned_param_swapper.MIN_AIO_BYTES = utils.MIN_AIO_BYTES  # other jobs lower it
    model = Network(seed, (ranks or dist.get_world_size()) * _times_as_many(config))
    return deepspeed_jobs.start(config, model=model, groups=model.groups(bits))


def everything(engine):
    """A copy of this rank's masters, state, settings and loss scale."""
    saved = engine.optimizer.state_dict()
    masters = [master.detach() for master in saved["fp32_flat_groups"]]
    return copy.deepcopy((masters, saved["optimizer_state_dict"], saved["loss_scaler"].cur_scale))


def swap_files(engine, pattern="*"):
    return sorted(Path(engine.optimizer.optimizer_swapper.swap_folder).glob(pattern))
