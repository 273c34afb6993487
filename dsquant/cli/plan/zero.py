"""The config of each ZeRO set-up, and the bytes that DeepSpeed holds under it."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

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
from dsquant.cli.plan.setups import Offload, SetUp
from dsquant.hf.shapes import Weight
from dsquant.kernels.rules import mean_bits
from dsquant.utils.swap_limits import locked_bytes

BUCKET_SIZE = 5 * 10**7
SUB_GROUP_SIZE = 10**8

# DeepSpeed's defaults, which the configs leave as they are.
_LARGEST_PERSISTENT = 10**5  # elements; such a parameter stays gathered
_SMALLEST_SWAPPED = 2**20  # bytes
_SWAP_ALIGNMENT = 1024  # bytes
_WEIGHT_BUFFERS = 5
_PREFETCHED, _REUSE_DISTANCE = 5 * 10**7, 10**9  # elements

_FP64 = 8  # the norm is taken of a float64 copy of each gradient in turn
_PIPELINED_SUB_GROUPS = 3
_PLACES: dict[Offload, Place] = {None: "gpu", "cpu": "host", "nvme": "disk"}


def config(job: Job, setup: SetUp) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": int(setup.engine[-1]), "reduce_bucket_size": BUCKET_SIZE}
    if setup.engine == "zero3":
        zero["sub_group_size"] = SUB_GROUP_SIZE
    if setup.weights_on:  # or gigabytes of them would stay gathered for the backward pass
        zero["stage3_max_reuse_distance"] = 0
    for block, device, on_nvme in (
        ("offload_optimizer", setup.optimizer_on, {"pipeline_read": True, "pipeline_write": True}),
        ("offload_param", setup.weights_on, {} if setup.frozen else {"max_in_cpu": 0}),
    ):
        if device:
            zero[block] = {"device": device}
        if device == "nvme":
            zero[block] |= {"nvme_path": job.nvme_path, **on_nvme}
    values: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": job.batch.sequences,
        "gradient_accumulation_steps": ACCUMULATION_STEPS,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "optimizer": job.optimizer_block(setup),
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": WARMUP_STEPS}},
        "zero_optimization": zero,
    }
    if setup.bf16_master:
        values["bf16"] |= {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
    if _sums_in_float32(setup):
        values["data_types"] = {"grad_accum_dtype": "fp32"}
    if setup.frozen:
        values |= {"dsquant": {"weights": job.weights_block(setup)}, "lora": job.lora_block()}
    return values


def _sums_in_float32(setup: SetUp) -> bool:
    """The step then takes the sums as they are, and the gradients' peak is half as high."""
    return setup.engine == "zero2" and not (setup.bf16_master or setup.optimizer_on)


def training(job: Job, setup: SetUp) -> Bytes:
    if setup.engine != "zero3":
        return _replicated(job, setup)
    held = _partitioned_weights(job, setup)
    sub_groups = list(_sub_groups(job, setup))
    for members in sub_groups:
        held += _partitioned_optimizer(job, setup, members)
    pieces = [[job.share(weight.numel) for weight in members] for members in sub_groups]
    largest = max(map(sum, pieces))
    if not setup.optimizer_on:  # the step joins a sub-group's gradients, and casts them
        joined = (BF16 if setup.bf16_master else FP32) * largest
        casting = joined + (0 if setup.bf16_master else BF16 * largest)
        held["gpu", "gradients"] += joined
        held["gpu", "temporaries"] = max(casting, _FP64 * max(map(max, pieces))) - joined
    orthogonalizing = max(muon.orthogonalizing(job, members) for members in sub_groups)
    held["gpu", "temporaries"] = max(held["gpu", "temporaries"], orthogonalizing)
    if setup.optimizer_on == "nvme":
        most = max((job.moments(members[0]) for members in sub_groups), key=len)
        moments = len(most), mean_bits(most, setup.bits)
        master = BF16 if setup.bf16_master else FP32
        held["host", "buffers"] += locked_bytes(largest, _PIPELINED_SUB_GROUPS, *moments, master)
        held["host", "buffers"] += master * largest  # the gradient that is being stepped
        if setup.weights_on == "nvme":  # for writing a sub-group back, sized as if it were whole
            held["host", "buffers"] += BF16 * largest * job.ranks
    return held


def in_a_pass(job: Job, setup: SetUp, held: Bytes) -> int:
    """What a GPU holds beside weights, state and activations, as a backward pass begins."""
    sizes = [weight.numel for weight in job.trained(setup)]
    share, bucket = job.share(sum(sizes)), BF16 * BUCKET_SIZE
    if setup.engine != "zero3":
        return held["gpu", "gradients"] + bucket
    flat = [frozen_bytes(*pair) // BF16 for pair in job.frozen(setup)]
    whole = sum(size for size in (*sizes, *flat) if size > _LARGEST_PERSISTENT)
    # The forward pass keeps a layer that is soon needed again, which counts the way there and back.
    kept = _PREFETCHED + (0 if setup.weights_on else _REUSE_DISTANCE // 2)
    gathered = max(BF16 * min(whole, kept), held["gpu", "buffers"] // 2)
    return (0 if setup.optimizer_on else BF16 * share) + bucket + gathered


def _state(job: Job, setup: SetUp, like: Weight, elements: int) -> int:
    placement = job.placement(like, [elements], setup.bits, job.ranks)
    return sum(map(placement.layout.nbytes, placement.codecs))


def _replicated(job: Job, setup: SetUp) -> Bytes:
    """Stages 1 and 2: whole weights, and one slice of all else."""
    groups = job.groups(setup)  # each is sliced, and stepped, on its own
    sizes = [[weight.numel for weight in group] for group in groups]
    shares = [job.share(sum(each)) for each in sizes]
    whole, share, largest = sum(map(sum, sizes)), sum(shares), max(map(max, sizes))
    where, master = _PLACES[setup.optimizer_on], BF16 if setup.bf16_master else FP32
    held: Bytes = Counter()
    held["gpu", "weights"] = BF16 * whole + sum(frozen_bytes(*pair) for pair in job.frozen(setup))
    held[where, "weights"] += master * share
    for group, own in zip(groups, shares, strict=True):
        held[where, "state"] += _state(job, setup, group[0], own)
    touched, pieces = zip(*map(_slices, sizes, shares), strict=True)
    norm = _FP64 * max(pieces)
    if setup.optimizer_on:
        held["host", "weights"] += BF16 * share  # on their way back to the GPU
        held["host", "gradients"] = (BF16 + FP32) * share + BF16 * largest
        held["gpu", "gradients"] = BF16 * largest
        held["gpu", "buffers"] = norm  # in the backward pass
    elif _sums_in_float32(setup):
        held["gpu", "gradients"], held["gpu", "temporaries"] = FP32 * share, norm
    else:
        # A rank keeps whole each gradient that reaches into its slice, and stage 1 sums them all.
        kept = BF16 * sum(touched)
        summed = BF16 * whole if setup.engine == "zero1" else kept
        joining = (BF16 if setup.bf16_master else BF16 + FP32) * max(shares)
        # While a later group waits, the gradients that were reduced together with it stay too.
        stepped = master * max(shares) + kept * (len(groups) > 1)
        held["gpu", "gradients"] = gradients = max(summed, stepped)
        held["gpu", "temporaries"] = kept + max(summed, norm, joining) - gradients
    orthogonalizing = muon.orthogonalizing(job, groups[0])
    held["gpu", "temporaries"] = max(held["gpu", "temporaries"], orthogonalizing)
    return held


def _slices(sizes: list[int], share: int) -> tuple[int, int]:
    """The most elements of parameters that reach into one slice, and the largest piece of one."""
    touched: Counter[int] = Counter()
    largest = 0
    for size, end in zip(sizes, itertools.accumulate(sizes), strict=True):
        for rank in range((end - size) // share, -(-end // share)):
            touched[rank] += size
            largest = max(largest, min(end, (rank + 1) * share) - max(end - size, rank * share))
    return max(touched.values()), largest


def _sub_groups(job: Job, setup: SetUp) -> Iterator[list[Weight]]:
    for group in job.groups(setup):
        members: list[Weight] = []
        size = 0
        for weight in group:
            members.append(weight)
            size += job.share(weight.numel)
            if size >= SUB_GROUP_SIZE:
                yield members
                members, size = [], 0
        if members:
            yield members


def _partitioned_weights(job: Job, setup: SetUp) -> Bytes:
    held: Bytes = Counter()
    swapped = [0]
    weights = [(weight, None, True) for weight in job.trained(setup)]
    for weight, packing, trained in [*weights, *((*pair, False) for pair in job.frozen(setup))]:
        whole = packing.flat_numel(torch.bfloat16) if packing else weight.numel
        where, piece = _PLACES[setup.weights_on], BF16 * job.share(whole)
        is_small = BF16 * job.share(weight.numel) < _SMALLEST_SWAPPED  # as floats
        if where == "disk" and (is_small or (trained and setup.frozen)):
            where = "host"
        if where == "disk":
            swapped.append(piece)
        held[where, "weights"] += piece
        if whole <= _LARGEST_PERSISTENT:
            held["gpu", "weights"] += BF16 * whole
        gathered = BF16 * whole * (2 if trained else 1)  # with its gradient
        held["gpu", "buffers"] = max(held["gpu", "buffers"], gathered)
    held["host", "buffers"] = _WEIGHT_BUFFERS * (max(swapped) + -max(swapped) % _SWAP_ALIGNMENT)
    return held


def _partitioned_optimizer(job: Job, setup: SetUp, members: list[Weight]) -> Bytes:
    held: Bytes = Counter()
    size, where = sum(job.share(weight.numel) for weight in members), _PLACES[setup.optimizer_on]
    master = (BF16 if setup.bf16_master else FP32) * size
    if where == "disk" and master < _SMALLEST_SWAPPED:
        where = "host"
    held[where, "state"] = _state(job, setup, members[0], size)
    is_the_weights = setup.bf16_master and not setup.optimizer_on
    held[where, "weights"] = 0 if is_the_weights else master
    held["host" if setup.optimizer_on else "gpu", "gradients"] = BF16 * size
    if where == "host" and not setup.bf16_master:  # a float32 copy of the sums
        held["host", "gradients"] += master
    return held
