"""The config of each FSDP2 set-up, and the bytes that it leads to."""

import math
from collections import Counter
from typing import Any

from dsquant.cli.plan import muon
from dsquant.cli.plan.job import (
    ACCUMULATION_STEPS,
    BF16,
    FP32,
    WARMUP_STEPS,
    Bytes,
    Job,
    Place,
    frozen_bytes,
)
from dsquant.cli.plan.setups import SetUp


def config(job: Job, setup: SetUp) -> dict[str, Any]:
    values = {
        "strategy": "fsdp2",
        "precision": "pure_bf16" if setup.bf16_master else "bf16",
        "micro_batch_size": job.batch.sequences,
        "accumulation_steps": ACCUMULATION_STEPS,
        "gradient_clipping": 1.0,
        "warmup_steps": WARMUP_STEPS,
        "optimizer": job.optimizer_block(setup),
    }
    if setup.optimizer_on:
        values["cpu_offload"] = True
    if setup.frozen:
        values |= {"weights": job.weights_block(setup), "lora": job.lora_block()}
    return values


def training(job: Job, setup: SetUp) -> Bytes:
    """Each tensor is cut by rows. The trained shards are the master weights."""
    where: Place = "host" if setup.optimizer_on else "gpu"
    master = BF16 if setup.bf16_master else FP32
    held: Bytes = Counter()
    gathered: Counter[int | None] = Counter()
    for weight in job.trained(setup):
        shape = weight.shape or (1,)
        rows = job.share(shape[0])
        for kind in ("weights", "gradients"):
            held[where, kind] += master * rows * math.prod(shape[1:])
        placement = job.placement(weight, shape, setup.bits if len(shape) > 1 else 32)
        held[where, "state"] += sum(map(placement.layout.resized(0, rows).nbytes, placement.codecs))
        # With its gradient, and what goes into and comes out of the reduction in float32.
        gathered[weight.block] += (2 * BF16 + FP32) * weight.numel + FP32 * job.share(weight.numel)
    for weight, packing in job.frozen(setup):
        shape = weight.shape or (1,)
        rows = job.share(shape[0])
        shard = weight._replace(shape=(rows, *shape[1:]))
        held[where, "weights"] += frozen_bytes(shard, packing and packing.resized(0, rows))
        gathered[weight.block] += frozen_bytes(weight, packing)
    held[where, "temporaries"] += muon.directions(job, job.trained(setup))
    held["gpu", "temporaries"] += muon.orthogonalizing(job, job.trained(setup))
    # What lies outside the layers stays gathered while each of them takes its turn.
    held["gpu", "buffers"] = gathered.pop(None, 0) + max(gathered.values(), default=0)
    return held


def in_a_pass(job: Job, setup: SetUp, held: Bytes) -> int:
    """What a GPU holds beside weights, state and activations, as a backward pass begins."""
    gathered: Counter[int | None] = Counter()
    for weight, packing in (*job.frozen(setup), *((each, None) for each in job.trained(setup))):
        gathered[weight.block] += frozen_bytes(weight, packing)
    # The layer that runs, and the next one, which is gathered meanwhile.
    outside = gathered.pop(None, 0)
    return held["gpu", "gradients"] + outside + 2 * max(gathered.values(), default=0)
