"""Repeating the last step's kernel launches while its tensors stay the same.

Building a job takes the host tens of microseconds, longer than a GPU needs to update most tensors.
Checking that nothing has changed is far quicker if it maps C functions over whole lists, so this
module avoids Python loops over tensors. It keeps no state or gradient alive.
"""

import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from torch import Tensor
from torch.distributed.tensor import DTensor

from dsquant.fsdp.dtensors import local
from dsquant.kernels.jobs import Job
from dsquant.kernels.rules import Scalars
from dsquant.tensors import QuantizedState

States = Sequence[Mapping[str, Any]]
Launches = Sequence[tuple[list[int], Any]]  # parameters' positions, and their `Launch` or None

_FACTS = (type, operator.attrgetter("dtype"), Tensor.numel, Tensor.get_device)
_STRIDE_FACTS = (Tensor.is_contiguous, Tensor.is_neg)
_placements = operator.attrgetter("_spec.placements")
_parts = operator.attrgetter("codes", "scales")


def _selector(wanted: Iterable[bool]) -> Callable[[Iterable[Any]], Iterable[Any]]:
    """A function that keeps the entries of a list at the wanted positions."""
    mask = list(wanted)
    return lambda values: itertools.compress(values, mask)


def _values(states: States) -> list[Any]:
    return list(itertools.chain.from_iterable(map(dict.values, states)))  # type: ignore[arg-type]


class CachedStep:
    """A step's launches, and all that they assume about its parameters, gradients and states."""

    def __init__(self, params: list[Tensor], states: States, launches: Launches) -> None:
        values = _values(states)
        self._params, self._launches = params, launches
        self._sharded = _selector(isinstance(param, DTensor) for param in params)
        self._has_shards = any(self._sharded(itertools.repeat(True)))
        self._quantized = _selector(type(local(value)) is QuantizedState for value in values)
        self._plain = _selector(type(local(value)) is Tensor for value in values)
        # Python reuses id() values, so check that the tensors are alive, and hold on to the rest.
        self._alive = [weakref.ref(value) for value in values if isinstance(value, Tensor)]
        self._numbers = [value for value in values if not isinstance(value, Tensor)]
        self._ids = list(map(id, values))
        # Views of the step counters, which are many times quicker to read than tensors.
        self._counters = [memoryview(state["step"].numpy().reshape(1)) for state in states]
        self._facts = self._describe(values, [param.grad for param in params])

    @classmethod
    def of(
        cls, params: list[Tensor], states: States, jobs: Sequence[Job], launches: Launches
    ) -> Self | None:
        """A step that has just run. None if it cannot be repeated, or read copies of gradients."""
        grads: list[Any] = [param.grad for param in params]
        direct = all(job.grad is local(grad) for job, grad in zip(jobs, grads, strict=True))
        return cls(params, states, launches) if direct and all(x[1] for x in launches) else None

    def _locals(self, tensors: list[Any]) -> list[Any]:
        if not self._has_shards:
            return tensors
        return list(map(getattr, tensors, itertools.repeat("_local_tensor"), tensors))

    def _describe(self, values: list[Any], grads: list[Any]) -> list[list[Any]]:
        weights, shards = self._locals(self._params), self._locals(values)
        plain = list(self._plain(shards))
        parts = itertools.chain.from_iterable(map(_parts, self._quantized(shards)))
        both = weights + self._locals(grads)
        self._grads = list(map(Tensor.data_ptr, both[len(weights) :]))  # which may move
        return [
            *(list(map(fact, both)) for fact in _FACTS + _STRIDE_FACTS),
            list(map(Tensor.data_ptr, itertools.chain(weights, plain, parts))),
            list(map(operator.attrgetter("nbytes"), plain)),
            list(map(bool, self._grads)),  # freed memory has the address 0
            list(map(_placements, self._sharded(grads))),
        ]

    def applies(self, params: list[Tensor], grads: list[Any], states: list[Any]) -> bool:
        """Whether the launches still apply. If so, `run` will use these gradients."""
        if len(params) != len(self._params) or not all(map(operator.is_, params, self._params)):
            return False
        try:
            values = _values(states)
            if list(map(id, values)) != self._ids:
                return False
            if any(map(operator.is_, map(operator.call, self._alive), itertools.repeat(None))):
                return False
            if self._describe(values, grads) != self._facts:
                return False
        except (TypeError, AttributeError, RuntimeError):  # no state, or tensors of another kind
            return False
        self._steps = steps = [counter[0] for counter in self._counters]
        return all(len(set(map(steps.__getitem__, jobs))) == 1 for jobs, _ in self._launches)

    def run(self, for_step: Callable[[int], tuple[Scalars, int]]) -> None:
        """`for_step` gives the scalars and the seed for a step's number."""
        for jobs, launch in self._launches:
            grads = list(map(self._grads.__getitem__, jobs))
            launch(*for_step(int(self._steps[jobs[0]]) + 1), grads)
        for counter in self._counters:
            counter[0] += 1
