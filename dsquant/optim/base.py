"""The base class of all dsquant optimizers: a `StateKeeper` that can step."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import ParamsT

from dsquant import kernels, moved
from dsquant.errors import DSQuantError
from dsquant.fsdp.dtensors import local
from dsquant.kernels import noise
from dsquant.kernels.rules import Rule, Scalars
from dsquant.optim.state import fp32_weights
from dsquant.optim.state.keeper import ParameterName, Settings, State, StateKeeper
from dsquant.optim.step import checks, in_backward
from dsquant.optim.step.copy_back import CopyBack
from dsquant.optim.step.launch_cache import CachedStep

if not TYPE_CHECKING:
    __getattr__ = moved.forward(__name__)


class QuantizedOptimizer(StateKeeper[Settings]):
    """Every dsquant optimizer takes these keywords. A group may have its own of the first four.

    Args:
        bits: Of the moments: 4, 8 or 32.
        master_bits: Of a 16-bit weight's master copy: 16 (stochastic rounding), 24 or 32.
        seed: Selects the rounding noise. PyTorch's random state is not used.
        maximize: Step along the gradient, not against it.
        paged: Keep the state of GPU parameters in pinned host memory. Off by default.
        gradient_release: Update each parameter during the backward pass, and free its gradient.
        min_8bit_size: Parameters with fewer elements keep float32 state.
        **compatibility: Keywords of PyTorch, bitsandbytes and torchao, such as `fused` and
            `optim_bits`. One that cannot be honoured is an error.
    """

    copy_back: CopyBack | None = None  # set by an engine, for the length of one step
    fp32_state_dict = fp32_weights.fp32_state_dict
    load_fp32_state_dict = fp32_weights.load_fp32_state_dict

    def _update_rule(self, settings: Settings, step: int) -> tuple[Rule, Scalars]:
        """The kernel's rule, and its coefficients for step number `step`, counted from 1."""
        raise NotImplementedError

    def __init__(self, params: ParamsT, named: State, others: Mapping[str, Any]) -> None:
        """A subclass passes its `locals()` and its `**compatibility`."""
        self._launch_cache: dict[tuple[Any, ...], CachedStep | None] = {}
        self._in_backward = in_backward.Updater()
        super().__init__(params, named, others)

    def __setstate__(self, state: State) -> None:
        super().__setstate__(state)
        self._launch_cache = {}  # after a load too: it holds paged state's old memory
        if "_identities" in state:  # unpickling, which loses the parameters' hooks
            self._in_backward = in_backward.Updater()
            for number in range(len(self.param_groups)) if self.options.gradient_release else ():
                self._in_backward.watch(self, number)

    def add_param_group(self, param_group: State) -> None:
        super().add_param_group(param_group)
        if self.options.gradient_release:
            self._in_backward.watch(self, len(self.param_groups) - 1)
        else:
            in_backward.remove_hooks(self.param_groups[-1]["params"])

    def _check_parameter(self, param: torch.Tensor, group: State, name: ParameterName) -> None:
        checks.check_tensor(param, name)
        super()._check_parameter(param, group, name)
        if self.options.gradient_release:
            in_backward.check(param, name)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. A refusal leaves all of them as they were.

        Args:
            closure: Runs first, with gradients enabled. Its result is returned.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if self.options.gradient_release:
            self._in_backward.finish(self)
        groups = enumerate(self.param_groups)
        self.update_groups({number: group["params"] for number, group in groups if group["params"]})
        return loss

    @torch._disable_dynamo  # the kernels take addresses, which cannot be traced
    @torch.no_grad()
    def update_groups(self, by_group: Mapping[int, list[torch.Tensor]]) -> dict[int, Settings]:
        """Step these parameters, listed by their group's number. Returns the settings used."""
        checks.refuse_graph_capture()
        used = {number: self.settings_of(number) for number in by_group}
        batches: dict[Settings, list[torch.Tensor]] = defaultdict(list)  # equal groups step as one
        for number, params in by_group.items():
            batches[used[number]] += params
        runs, stepped = [], []
        for settings, params in batches.items():
            grads = list(map(operator.attrgetter("grad"), params))
            if any(map(operator.is_, grads, [None] * len(grads))):
                params = [param for param in params if param.grad is not None]
                grads = [param.grad for param in params]
            if params:
                runs.append(self._plan(settings, params, grads))
                stepped += params
        try:
            for run in runs:
                run()
        except Exception as error:  # callers retry on OutOfMemoryError, so change the type
            raise DSQuantError(
                f"the step failed part-way, with {type(error).__name__}: {error}. Some weights "
                "may be a step ahead of the others, so go on from a checkpoint."
            ) from error
        # Autograd must see the write, as it does for any in-place operator.
        torch.autograd.graph.increment_version(stepped)
        return used

    def _plan(
        self, settings: Settings, params: list[torch.Tensor], grads: list[Any]
    ) -> Callable[[], None]:
        """Check `params`, change nothing, and return the function that updates them.

        An optimizer whose update is not elementwise overrides this for the groups concerned.
        """

        def for_step(step: int) -> tuple[Scalars, int]:
            return self._update_rule(settings, step)[1], noise.digest(settings.seed, step)

        rule, moments = self._update_rule(settings, 1)[0], self.moments_of(vars(settings))
        backend = kernels.backend_for(local(params[0]).device)
        key = id(params[0]), rule.name, moments, settings.bits, settings.master_bits, backend
        cached = None if self.copy_back else self._launch_cache.get(key)
        if cached and cached.applies(params, grads, list(map(self.state.get, params))):
            return functools.partial(cached.run, for_step)

        checks.check_rule(rule, moments, type(self).__name__)
        shards = [checks.checked_gradient(param, self.param_groups) for param in params]
        prepared = [self.job_for(*pair, settings) for pair in zip(params, shards, strict=True)]
        states, jobs = zip(*prepared, strict=True)
        update = self.copy_back.update if self.copy_back else kernels.update

        def run() -> None:
            by_step: dict[int, list[int]] = defaultdict(list)  # the parameters' positions
            for position, state in enumerate(states):
                by_step[int(state["step"].item()) + 1].append(position)
            launches = [
                (its, update(rule, *for_step(step), [jobs[i] for i in its], self.options.paged))
                for step, its in by_step.items()
            ]
            torch._foreach_add_([state["step"] for state in states], 1)
            live = list(map(self.set_state, params, states))
            self._launch_cache[key] = CachedStep.of(params, live, jobs, launches)

        return run
