"""Muon in an engine: which set-ups give it whole matrices, and where ZeRO has put them.

ZeRO steps an optimizer after it has unscaled and clipped the gradients. So Muon runs inside
`step()`, and not while the gradients are reduced, as DeepSpeed's own does.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from dsquant.deepspeed import internals, patching
from dsquant.deepspeed.patching import Method, Patches
from dsquant.errors import ConfigError, UnsupportedError
from dsquant.fsdp.whole_matrices import Ranks
from dsquant.optim import Muon
from dsquant.optim.matrices.schedule import Stack
from dsquant.optim.matrices.update import Contents

PATCHES = Patches(
    when=lambda engine: isinstance(getattr(engine, "basic_optimizer", None), Muon),
    needs={
        "Engine": "has_moe_layers mp_world_size seq_data_parallel_group",
        "Stages1And2": "bit16_groups bit16_groups_flat real_dp_process_group",
        "Stage3": "fp16_groups",
        "BF16_Optimizer": "bf16_groups bf16_groups_flat",
    },
)


def prepare(engine: Any, optimizer: torch.optim.Optimizer) -> None:
    """Before ZeRO takes the optimizer. Every rank refuses alike."""
    if not isinstance(optimizer, Muon):
        return
    patching.install("Muon")
    if reasons := list(_reasons(engine, optimizer)):
        raise UnsupportedError("Muon cannot train with this set-up: " + " ".join(reasons))
    # ZeRO would orthogonalize a tagged parameter's gradient for any class with "muon" in its name.
    for param in engine.module.parameters():
        vars(param).pop("use_muon", None)


def _reasons(engine: Any, optimizer: Muon) -> Iterator[str]:
    instead = "Use ZeRO alone, or another optimizer, such as DSQuantAdamW."
    if internals.is_pipeline(engine):
        yield f"It does not support pipeline parallelism (PipelineModule). {instead}"
    elif engine.autotp_size() > 1 or engine.mp_world_size > 1:
        yield (
            "Tensor parallelism (tensor_parallel.autotp_size, or mpu) leaves each rank a slice of "
            f"a matrix. {instead}"
        )
    if engine.has_moe_layers:
        yield f"It does not support expert parallelism (AutoEP, or MoE layers). {instead}"
    if not engine.zero_optimization():
        return
    if internals.autocasts_to_float16(engine):
        yield (
            "With torch_autocast in float16, a rank may skip a step while the others wait for its "
            'part of a matrix. Use bfloat16 there, or "fp16": {"enabled": true}.'
        )
    for number, group in enumerate(optimizer.param_groups):
        is_frozen = group["params"] and not any(param.requires_grad for param in group["params"])
        if is_frozen and not engine.zero_optimization_partition_weights():
            yield f"All of group {number} is frozen. Give Muon only the parameters that train."


def join(engine: Any) -> None:
    """After the engine has made its master tensors: tell Muon which ranks have what."""
    optimizer = engine.basic_optimizer
    if not isinstance(optimizer, Muon):
        return
    if not engine.zero_optimization():
        optimizer.process_group = engine.seq_data_parallel_group or dist.group.WORLD
        return
    describe = _sub_group if engine.zero_optimization_partition_weights() else _flat_group
    for position, (group, master, shape) in enumerate(internals.masters(engine)):
        if optimizer.param_groups[group]["use_muon"]:
            optimizer.partitions[master] = describe(engine, position, shape.numel())


def _sub_group(engine: Any, number: int, size: int) -> Contents:
    """Stage 3 gives each rank an equal share of every parameter, with padding at the end."""
    params = engine.optimizer.fp16_groups[number]
    group = params[0].ds_process_group or dist.group.WORLD
    shares = [int(param.partition_numel()) for param in params]
    *offsets, total = itertools.accumulate(shares, initial=0)
    _require_known_layout(total == size)
    stacks = [
        _stack(param.ds_shape, 0, share, group) for param, share in zip(params, shares, strict=True)
    ]
    return Contents(Ranks(engine.device, group), tuple(stacks), tuple(offsets))


def _flat_group(engine: Any, number: int, size: int) -> Contents:
    """Stages 1 and 2 make the parameters views of one tensor, and cut that into equal parts."""
    zero = engine.optimizer
    prefix = "bit16" if hasattr(zero, "bit16_groups") else "bf16"  # or it is a BF16_Optimizer
    params, flat = (getattr(zero, f"{prefix}_{name}")[number] for name in ("groups", "groups_flat"))
    group: Any = zero.real_dp_process_group[number] or dist.group.WORLD
    # The addresses show round_robin_gradients and parameter_alignment, in every version.
    starts = [(param.data_ptr() - flat.data_ptr()) // flat.element_size() for param in params]
    stacks = []
    for param, start in zip(params, starts, strict=True):
        is_view = param.is_contiguous() and 0 <= start <= flat.numel() - param.numel()
        _require_known_layout(is_view and flat.numel() == size * group.size())
        stacks.append(_stack(param.shape, start, size, group))
    offsets = (min(max(start - group.rank() * size, 0), size) for start in starts)
    return Contents(Ranks(engine.device, group), tuple(stacks), tuple(offsets))


def _stack(shape: torch.Size, start: int, share: int, group: Any) -> Stack:
    """A parameter that begins at `start` of a tensor, of which each rank has `share` elements."""
    ends = (rank * share - start for rank in range(group.size() + 1))
    return Stack.of(shape, tuple(min(max(end, 0), shape.numel()) for end in ends))


def _require_known_layout(holds: bool) -> None:
    if not holds:
        raise UnsupportedError(
            "this DeepSpeed lays out its partitions in a way that Muon does not know. Upgrade "
            "dsquant, or install an older DeepSpeed."
        )


@PATCHES.wraps("Engine._configure_lr_scheduler")
def _keep_rates_apart(original: Method, engine: Any) -> None:
    """DeepSpeed's schedulers may give every group one peak, and Muon's can be 100 times AdamW's."""
    groups = engine.basic_optimizer.param_groups
    muon, adamw = ({g["lr"] for g in groups if g["use_muon"] is flag} for flag in (True, False))
    original(engine)
    peaks = getattr(engine.lr_scheduler, "max_lrs", [])
    if muon and adamw - muon and len(set(peaks)) == 1:
        raise ConfigError(
            f"Muon's rate is {max(muon)} and AdamW's {max(adamw - muon)}, but the scheduler "
            f"{type(engine.lr_scheduler).__name__} would take both to {peaks[0]}. Use "
            "WarmupCosineLR, which scales each group's own rate, or give it a list of "
            f"{len(groups)} peaks, one a group."
        )
