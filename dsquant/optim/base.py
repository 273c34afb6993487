"""The base class of all dsquant optimizers: a `StateKeeper` that can step."""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from dsquant import moved
from dsquant.errors import DSQuantError
from dsquant.kernels.rules import Rule, Scalars
from dsquant.optim.build import arguments
from dsquant.optim.state import fp32_weights
from dsquant.optim.state.keeper import ParameterName, Settings, State, StateKeeper
from dsquant.optim.step import checks, elementwise, in_backward
from dsquant.optim.step.copy_back import CopyBack
from dsquant.optim.step.launch_cache import LaunchCache

if not TYPE_CHECKING:
    __getattr__ = moved.forward(__name__)


class QuantizedOptimizer(StateKeeper[Settings]):
    """A subclass sets `_schema` and `_moments`, and writes `_update_rule`.

    If its groups differ in kind, it also overrides `moments_of` and `_plan`.
    """

    _default_bits: ClassVar[int] = 8
    implied: ClassVar[dict[str, Any]] = {}  # by the name: `class AdamW8bit(AdamW, bits=8)`
    copy_back: CopyBack | None = None  # set by an engine, for the length of one step

    def __init_subclass__(cls, **implied: Any) -> None:
        super().__init_subclass__()
        cls.implied = cls.implied | implied

    def __init__(self, params: ParamsT, defaults: State, given: Mapping[str, Any]) -> None:
        """`defaults` has the subclass's own arguments, and `given` the keywords that all share."""
        defaults, options = arguments.resolve(
            type(self).__name__, defaults, given, self.implied, self._default_bits
        )
        self._launch_cache = LaunchCache()
        self._in_backward = in_backward.Updater(self) if options.gradient_release else None
        super().__init__(params, defaults, options)

    def __setstate__(self, state: State) -> None:
        super().__setstate__(state)
        self._launch_cache = LaunchCache()  # after a load too: it holds paged state's old memory
        if "_identities" in state:  # unpickling, which loses the parameters' hooks
            self._in_backward = in_backward.Updater(self) if self.options.gradient_release else None
            for number, group in enumerate(self.param_groups):
                if self._in_backward:
                    self._in_backward.watch(number, group["params"])

    def add_param_group(self, param_group: State) -> None:
        """As in PyTorch. A group that is refused is not added."""
        super().add_param_group(param_group)
        params = self.param_groups[-1]["params"]
        if self._in_backward:
            self._in_backward.watch(len(self.param_groups) - 1, params)
        in_backward.take_over(params, self._in_backward)

    def _check_parameter(self, param: torch.Tensor, group: State, name: ParameterName) -> None:
        checks.check_tensor(param, name)
        super()._check_parameter(param, group, name)
        if self._in_backward:
            in_backward.check(param, name)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. A refusal leaves all of them as they were.

        Args:
            closure: Runs first, with gradients enabled. Its result is returned.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._in_backward:
            self._in_backward.finish()
        batches: dict[Settings, list[torch.Tensor]] = defaultdict(list)
        for number, group in enumerate(self.param_groups):
            if group["params"]:
                batches[self.settings_of(number)] += group["params"]
        self.update_parameters(batches)
        return loss

    @torch._disable_dynamo  # the kernels take addresses, which cannot be traced
    @torch.no_grad()
    def update_parameters(self, batches: Mapping[Settings, list[torch.Tensor]]) -> None:
        """Step these parameters, listed by their settings. All are checked before any changes."""
        checks.refuse_graph_capture()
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

    def _plan(
        self, settings: Settings, params: list[torch.Tensor], grads: list[Any]
    ) -> Callable[[], None]:
        """Check `params`, change nothing, and return the function that updates them."""
        return elementwise.plan(
            self, settings, params, grads, self._update_rule, self._launch_cache, self.copy_back
        )

    def _update_rule(self, settings: Settings, step: int) -> tuple[Rule, Scalars]:
        """The kernel's rule, and its coefficients for step number `step`, counted from 1."""
        raise NotImplementedError

    def fp32_state_dict(self, model: torch.nn.Module) -> State:
        """`model.state_dict()`, with this optimizer's parameters as float32 master weights."""
        return fp32_weights.export(self, model)

    def load_fp32_state_dict(self, model: torch.nn.Module, state_dict: Mapping[str, Any]) -> None:
        """`model.load_state_dict(state_dict)`, keeping as much precision as `master_bits` can."""
        fp32_weights.load(self, model, state_dict)
