"""Ranks that have a GPU each: a simulated one, or a card where DSQUANT_TEST_CARDS is 1."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from tests import simulated_gpu
from tests.ranks import RankPool, free_port, pools


def on_cards():
    return os.environ.get("DSQUANT_TEST_CARDS") == "1"


def ddp_resume_tolerance():
    """DDP lays its buckets out anew after a process's first step. With more than two ranks that
    changes the order of the sums, so the first step after a resume rounds differently.
    """
    return 2e-3 if on_cards() and torch.cuda.device_count() > 2 else 0


def own_device():
    """Inside a rank: its GPU."""
    return torch.device(torch.accelerator.current_accelerator().type, int(os.environ["LOCAL_RANK"]))


class GpuRankPool(RankPool):
    """Each call has a process group of its own, as a job has."""

    def __init__(self, count):
        # The fork server hides the cards, and CUDA would remember that.
        super().__init__(count, _set_up, "spawn" if on_cards() else "forkserver")

    def run(self, function, *args, **kwargs):
        """Call the function once the rank's GPU is current and the group is started."""
        return self.run_script(_joined, function, args, kwargs)

    def run_script(self, function, *args, **kwargs):
        """Call it as a launcher starts a script: on GPU 0, and with no process group."""
        return super().run(_as_script, free_port(), function, args, kwargs)


def gpu_pools():
    """The body of the fixture."""
    available, usual = [torch.cuda.device_count()] * 2 if on_cards() else (8, 2)
    assert available, "DSQUANT_TEST_CARDS is set, and PyTorch finds no GPU"
    for pool_of in pools(GpuRankPool):

        def pool(count=usual, pool_of=pool_of):
            if count > available:
                pytest.skip(f"needs {count} GPUs")
            return pool_of(count)

        yield pool


def _set_up():
    os.environ.pop("DS_ACCELERATOR", None)
    os.environ["LOCAL_WORLD_SIZE"] = os.environ["WORLD_SIZE"]
    os.environ["USE_HUB_KERNELS"] = "NO"  # on a GPU, transformers would fetch them
    if on_cards():  # the tests compare runs bit for bit
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True, warn_only=True)
        # Under `warn_only`, the fused attentions keep a backward pass that varies between runs.
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.enable_mem_efficient_sdp(False)
        torch.backends.cuda.enable_cudnn_sdp(False)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        simulated_gpu.install()


def _joined(function, args, kwargs):
    torch.accelerator.set_device_index(own_device().index)
    dist.init_process_group(dist.get_default_backend_for_device(own_device()))
    return function(*args, **kwargs)


def _as_script(port, function, args, kwargs):
    os.environ["MASTER_PORT"] = str(port)
    torch.accelerator.set_device_index(0)
    result = function(*args, **kwargs)
    torch.accelerator.synchronize(own_device())  # which also reports the simulated GPU's races
    _leave_group()
    return result


def _leave_group():
    if dist.is_initialized():
        torch.accelerator.set_device_index(own_device().index)
        dist.barrier()
        dist.destroy_process_group()
    _clear_sharding_prop_cache()  # it holds meshes, and so groups
    if deepspeed := sys.modules.get("deepspeed"):
        deepspeed.comm.comm.cdb = deepspeed.utils.groups._WORLD_GROUP = None
