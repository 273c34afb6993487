"""Repeating a step's launches while its tensors stay the same.

Building jobs takes tens of microseconds a tensor, which is longer than a GPU needs for most of
them. A replay instead looks at everything that the launches assume, a whole list at a time. It
holds no state or gradient, so whoever drops one frees its memory.
"""

import itertools
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from dsquant import kernels
from dsquant.kernels.jobs import Job, Launch
from dsquant.kernels.rules import Rule, Scalars
from dsquant.optim.state.placement import local
from dsquant.tensors import QuantizedState

States = Sequence[Mapping[str, Any]]
Launches = list[tuple[list[int], Launch]]  # each with the positions of its parameters
Coefficients = Callable[[int], tuple[Scalars, int]]  # a step's number to its scalars and seed

_PROPERTIES = (type, operator.attrgetter("dtype"), Tensor.numel, Tensor.get_device)
_LAYOUT = (Tensor.is_contiguous, Tensor.is_neg)
_placements = operator.attrgetter("_spec.placements")
_parts = operator.attrgetter("codes", "scales")


def run_jobs(
    rule: Rule, coefficients: Coefficients, jobs: Sequence[Job], steps: list[int], paged: bool
) -> Launches | None:
    """Update each job by its step's number. The launches, if they can be repeated."""
    by_step: dict[int, list[int]] = defaultdict(list)
    for position, step in enumerate(steps):
        by_step[step].append(position)
    launches, repeatable = [], True
    for step, positions in by_step.items():
        made = kernels.update(rule, *coefficients(step), [jobs[i] for i in positions], paged)
        repeatable &= made is not None
        launches += [([positions[i] for i in its], launch) for its, launch in made or ()]
    return launches if repeatable else None


def _picker(wanted: Iterable[bool]) -> Callable[[Iterable[Any]], Iterable[Any]]:
    mask = list(wanted)
    return lambda values: itertools.compress(values, mask)


def _values(states: States) -> list[Any]:
    return list(itertools.chain.from_iterable(map(dict.values, states)))  # type: ignore[arg-type]


class Replay:
    """Made after a step, from its parameters, their states and its launches."""

    def __init__(self, params: list[Tensor], states: States, launches: Launches) -> None:
        values = _values(states)
        self._params, self._launches = params, launches
        self._sharded = _picker(isinstance(param, DTensor) for param in params)
        self._has_shards = any(self._sharded(itertools.repeat(True)))
        self._quantized = _picker(type(local(value)) is QuantizedState for value in values)
        self._plain = _picker(type(local(value)) is Tensor for value in values)
        # An identity proves nothing once its object has died, since the next one may inherit it.
        self._alive = [weakref.ref(value) for value in values if isinstance(value, Tensor)]
        self._numbers = [value for value in values if not isinstance(value, Tensor)]
        self._identities = list(map(id, values))
        # They share the counters' memory, and are many times quicker to reach.
        self._counters = [memoryview(state["step"].numpy().reshape(1)) for state in states]
        self._facts = self._describe(values, [param.grad for param in params])
        self._steps: Sequence[float] = []
        self._grads: list[int] = []

    def _locals(self, tensors: list[Any]) -> list[Any]:
        if not self._has_shards:
            return tensors
        return list(map(getattr, tensors, itertools.repeat("_local_tensor"), tensors))

    def _describe(self, values: list[Any], grads: list[Any]) -> list[list[Any]]:
        weights, shards = self._locals(self._params), self._locals(values)
        plain = list(self._plain(shards))
        parts = itertools.chain.from_iterable(map(_parts, self._quantized(shards)))
        both = weights + self._locals(grads)
        return [
            *(list(map(fact, both)) for fact in _PROPERTIES + _LAYOUT),
            list(map(Tensor.data_ptr, itertools.chain(weights, plain, parts))),
            list(map(operator.attrgetter("nbytes"), plain)),
            list(map(bool, map(Tensor.data_ptr, both[len(weights) :]))),  # or it was freed
            list(map(_placements, self._sharded(grads))),
        ]

    def prepare(self, params: list[Tensor], grads: list[Any], states: list[Any]) -> bool:
        """Whether `run` may follow. Nothing is changed."""
        if len(params) != len(self._params) or not all(map(operator.is_, params, self._params)):
            return False
        try:
            values = _values(states)
            if list(map(id, values)) != self._identities:
                return False
            if any(map(operator.is_, map(operator.call, self._alive), itertools.repeat(None))):
                return False
            if self._describe(values, grads) != self._facts:
                return False
        except (TypeError, AttributeError, RuntimeError):  # no state, or tensors of another kind
            return False
        self._grads = list(map(Tensor.data_ptr, self._locals(grads)))
        self._steps = steps = [counter[0] for counter in self._counters]
        return all(len(set(map(steps.__getitem__, jobs))) == 1 for jobs, _ in self._launches)

    def run(self, coefficients: Coefficients) -> None:
        for jobs, launch in self._launches:
            grads = list(map(self._grads.__getitem__, jobs))
            launch(*coefficients(int(self._steps[jobs[0]]) + 1), grads)
        for counter in self._counters:
            counter[0] += 1
