"""Muon's update of a bucket of tensors: the momentum, the orthogonalization, and the weight."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from dsquant import kernels
from dsquant.config import MuonSettings
from dsquant.fsdp.whole_matrices import Ranks
from dsquant.kernels import newton_schulz, noise, rules
from dsquant.kernels.jobs import Job
from dsquant.optim.matrices import exchange, schedule
from dsquant.optim.matrices.schedule import Stack


class Contents(NamedTuple):
    """The matrices in one of the optimizer's tensors."""

    ranks: Ranks
    stacks: tuple[Stack, ...]
    # Only for an engine's flat partition: where this rank's part of each stack starts in it.
    offsets: tuple[int, ...] | None = None


class Work(NamedTuple):
    job: Job
    step: int  # counted from 1
    contents: Contents


def update(works: Sequence[Work], settings: MuonSettings, paged: bool) -> None:
    by_ranks: dict[Ranks, list[Work]] = defaultdict(list)
    for work in works:
        if work.contents.offsets is None:
            by_ranks[work.contents.ranks].append(work)
        else:
            # A partition can be most of the model. The engine is done with its gradient, so that
            # serves as the buffer. Offload keeps it for the next step, where it must not be stale.
            _update_bucket([work], [work.job.grad], settings, paged)
            work.job.grad.zero_()
    for ranks, members in by_ranks.items():
        stacks = [work.contents.stacks[0] for work in members]
        for positions in schedule.buckets(stacks, ranks.replicas.size() if ranks.replicas else 1):
            bucket = [members[position] for position in positions]
            _update_bucket(bucket, list(map(_new_buffer, bucket)), settings, paged)


def _new_buffer(work: Work) -> torch.Tensor:
    return work.job.weight.new_empty(work.job.weight.shape, dtype=torch.float32)


def _update_bucket(
    works: Sequence[Work], buffers: Sequence[torch.Tensor], settings: MuonSettings, paged: bool
) -> None:
    """Each buffer takes the momentum's direction, which is then orthogonalized in place."""
    by_step: dict[int, list[tuple[Job, torch.Tensor]]] = defaultdict(list)
    for work, buffer in zip(works, buffers, strict=True):
        by_step[noise.digest(settings.seed, work.step)].append((work.job, buffer))

    for seed, pairs in by_step.items():
        jobs = [job._replace(weight=buffer, correction=None) for job, buffer in pairs]
        kernels.update(rules.MUON, _momentum_scalars(settings), seed, jobs, paged)
    _orthogonalize([work.contents for work in works], buffers, settings)
    scalars = rules.Scalars(
        1.0, decay=1 - settings.lr * settings.weight_decay, step_size=settings.lr
    )
    for seed, pairs in by_step.items():
        jobs = [job._replace(grad=out, moments=(), bare_layout=job.layout) for job, out in pairs]
        kernels.update(rules.DESCENT, scalars, seed, jobs)


def _momentum_scalars(settings: MuonSettings) -> rules.Scalars:
    return rules.Scalars(
        grad_sign=settings.grad_sign,
        one_minus_beta1=1 - settings.momentum,
        nesterov_step_size=1 - settings.momentum if settings.nesterov else 0.0,
        first_tolerance=math.inf,  # no element is divided by anything of its own
    )


def _orthogonalize(
    contents: Sequence[Contents], buffers: Sequence[torch.Tensor], settings: MuonSettings
) -> None:
    ranks, parts = contents[0].ranks, []
    shard = ranks.shards.rank() if ranks.shards else 0
    for each, buffer in zip(contents, buffers, strict=True):
        for stack, offset in zip(each.stacks, each.offsets or (0,), strict=True):
            length = stack.cuts[shard + 1] - stack.cuts[shard]
            parts.append(buffer.view(-1).narrow(0, offset, length))
    stacks = tuple(stack for each in contents for stack in each.stacks)
    function = functools.partial(
        newton_schulz.orthogonalize,
        coefficients=settings.ns_coefficients,
        steps=settings.ns_steps,
        eps=settings.eps,
    )
    exchange.map_matrices(function, parts, stacks, ranks)
    for part, stack in zip(parts, stacks, strict=True):
        if part.numel() and (factor := _shape_factor(stack, settings)) != 1:
            part.mul_(factor)


def _shape_factor(stack: Stack, settings: MuonSettings) -> float:
    if settings.adjust_lr_fn == "match_rms_adamw":
        return 0.2 * math.sqrt(max(stack.rows, stack.cols))
    return math.sqrt(max(1, stack.rows / stack.cols))
