"""The step of an elementwise optimizer: build a job for each parameter, and run the kernel."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dsquant import kernels
from dsquant.fsdp.dtensors import local
from dsquant.kernels import noise
from dsquant.kernels.jobs import Job
from dsquant.kernels.rules import Rule, Scalars
from dsquant.optim.state.keeper import Settings, StateKeeper
from dsquant.optim.step.checks import checked_gradient
from dsquant.optim.step.copy_back import CopyBack
from dsquant.optim.step.launch_cache import ForStep, LaunchCache, Launches


def plan(
    optimizer: StateKeeper[Settings],
    settings: Settings,
    params: list[torch.Tensor],
    grads: list[Any],
    update_rule: Callable[[Settings, int], tuple[Rule, Scalars]],
    cache: LaunchCache,
    copy_back: CopyBack | None,
) -> Callable[[], None]:
    """Check `params`, change nothing, and return the function that updates them.

    Args:
        optimizer: Keeps their state.
        settings: What they all share.
        params: At least one.
        grads: Each one's `.grad`.
        update_rule: Gives the rule and its coefficients for a step's number.
        cache: Repeats the last step's kernel launches, if no tensor has changed.
        copy_back: What ZeRO-Offload asks of this step besides.
    """

    def for_step(step: int) -> tuple[Scalars, int]:
        return update_rule(settings, step)[1], noise.digest(settings.seed, step)

    rule, backend = update_rule(settings, 1)[0], kernels.backend_for(local(params[0]).device)
    key = id(params[0]), rule.name, settings.bits, settings.master_bits, backend
    cached = None if copy_back else cache.get(key)
    if cached and cached.prepare(params, grads, list(map(optimizer.state.get, params))):
        return lambda: cached.run(for_step)

    local_grads = [checked_gradient(param, optimizer.param_groups) for param in params]
    states, jobs = zip(
        *map(optimizer.job_for, params, [settings] * len(params), local_grads), strict=True
    )

    def run() -> None:
        steps = [int(state["step"].item()) + 1 for state in states]
        launches = None
        if copy_back:
            copy_back.run(rule, for_step, jobs, steps)
        else:
            launches = _launch(rule, for_step, jobs, steps, optimizer.options.paged)
        torch._foreach_add_([state["step"] for state in states], 1)
        cache.store(key, params, list(map(optimizer.set_state, params, states)), jobs, launches)

    return run


def _launch(
    rule: Rule, for_step: ForStep, jobs: Sequence[Job], steps: list[int], paged: bool
) -> Launches | None:
    """Run the jobs, together where their step numbers agree. Returns the launches, if all can be
    repeated."""
    by_step: dict[int, list[int]] = defaultdict(list)
    for position, step in enumerate(steps):
        by_step[step].append(position)
    launches, repeatable = [], True
    for step, positions in by_step.items():
        made = kernels.update(rule, *for_step(step), [jobs[i] for i in positions], paged)
        repeatable &= made is not None
        launches += [([positions[i] for i in its], launch) for its, launch in made or ()]
    return launches if repeatable else None
