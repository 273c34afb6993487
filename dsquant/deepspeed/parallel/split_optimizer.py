"""Showing ZeRO more parameter groups than the optimizer has.

Stages 1 and 2 make one flat tensor of each group. The optimizer's own groups cannot be split:
PyTorch's schedulers fail if their number changes, and scripts address them by position.
"""

import contextlib
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import torch
import wrapt

Group = dict[str, Any]


class Part(MutableMapping[str, Any]):
    """A group with some keys of its own, such as "params". The others are the real group's."""

    def __init__(self, split: "SplitOptimizer", number: int, own: Group) -> None:
        self._split, self.number, self._own = split, number, own

    @property
    def _group(self) -> Group:
        return self._split.own_groups[self.number]  # a load replaces the dicts

    def _holder(self, key: str) -> Group:
        return self._own if key in self._own else self._group

    def __getitem__(self, key: str) -> Any:
        return self._holder(key)[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._holder(key)[key] = value

    def __delitem__(self, key: str) -> None:
        del self._holder(key)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._group | self._own)

    def __len__(self) -> int:
        return len(self._group | self._own)


class SplitOptimizer(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """The optimizer, with parts for groups. Its state dicts have a group for each part.

    Args:
        optimizer: Keeps its own groups, whose settings the parts follow.
        parts: For each of those groups, the keys of its parts.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, parts: Sequence[Sequence[Group]]) -> None:
        super().__init__(optimizer)
        self._self_set_aside: list[Group] | None = None
        self._self_parts = [
            Part(self, number, own) for number, of_group in enumerate(parts) for own in of_group
        ]

    @property
    def own_groups(self) -> list[Group]:
        return self._self_set_aside or self.__wrapped__.param_groups

    @property
    def param_groups(self) -> list[Part]:
        return self._self_parts

    @param_groups.setter
    def param_groups(self, groups: list[Any]) -> None:
        if all(isinstance(group, Part) for group in groups):  # ZeRO steps one at a time
            self._self_parts = groups
        else:  # a script assigns to the groups of ZeRO's optimizer
            self.__wrapped__.param_groups = groups

    def hand_over_masters(self) -> None:
        """ZeRO has put a master tensor in place of each part's parameters."""
        for number, group in enumerate(self.own_groups):
            parts = (part for part in self._self_parts if part.number == number)
            group["params"] = [master for part in parts for master in part["params"]]

    def step(self) -> Any:
        with self._with_parts() as optimizer:
            return optimizer.step()

    def state_dict(self) -> Any:
        with self._with_parts() as optimizer:
            return optimizer.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        with self._with_parts() as optimizer:
            optimizer.load_state_dict(state_dict)
            for part, loaded in zip(self._self_parts, optimizer.param_groups, strict=True):
                part.update(loaded)

    @contextlib.contextmanager
    def _with_parts(self) -> Iterator[Any]:
        optimizer = self.__wrapped__
        self._self_set_aside, optimizer.param_groups = self.own_groups, list(self._self_parts)
        try:
            yield optimizer
        finally:
            optimizer.param_groups, self._self_set_aside = self._self_set_aside, None
