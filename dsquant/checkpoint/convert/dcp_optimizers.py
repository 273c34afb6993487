"""Finding the optimizers among a distributed checkpoint's entries, wherever they are nested.

With or without flatten_optimizer_state_dict, the entries' keys are PREFIXstate.PARAMETER.NAME and
PREFIXparam_groups.GROUP.NAME. GROUP is a number without it, and a parameter's name with it.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from dsquant.checkpoint.convert import optimizers
from dsquant.checkpoint.convert.optimizers import Group, Kind
from dsquant.checkpoint.dcp_files import KeyPath, Reader
from dsquant.errors import CheckpointError

_LEARNING_RATE = re.compile(r"((?:.*?\.)??)param_groups\.(.+)\.lr")


@dataclass(frozen=True)
class Node:
    """A group or a parameter's state: the entries whose keys start with `stem`."""

    stem: str
    parent: KeyPath
    flattened: str  # the part of `stem` that is not in `parent`
    names: list[str]  # what follows `stem` in those keys

    def entry(self, *names: str) -> tuple[str, KeyPath]:
        name = ".".join(names)
        return self.stem + name, self.parent + (
            (self.flattened + name,) if self.flattened else names
        )


@dataclass(frozen=True)
class State:
    node: Node
    group: int
    position: int  # of its parameter in the optimizer


@dataclass(frozen=True)
class SavedOptimizer:
    groups: list[Group]
    group_nodes: list[Node]
    states: list[State]
    kind: Kind


def find(reader: Reader) -> Iterator[SavedOptimizer]:
    labels: dict[str, list[str]] = {}
    for key in {**reader.paths, **reader.entries}:  # the first is in the state dict's order
        if key in reader.entries and (match := _LEARNING_RATE.fullmatch(key)):
            labels.setdefault(match[1], []).append(match[2])
    if not labels:
        raise CheckpointError(f"{reader.folder} holds no optimizer: no entry has param_groups")
    for prefix, found in labels.items():
        yield _optimizer(reader, prefix, found)


def _optimizer(reader: Reader, prefix: str, labels: list[str]) -> SavedOptimizer:
    if all(label.isdecimal() for label in labels):
        labels = sorted(labels, key=int)
    nodes = _nodes(reader, [f"{prefix}param_groups.{label}." for label in labels])
    groups = [{name: reader.read(node.stem + name) for name in node.names} for node in nodes]
    kind = optimizers.kind_of(groups, f"{prefix}param_groups in {reader.folder}")
    owners = [
        (number, f"{prefix}state.{parameter}.")
        for number, (label, group) in enumerate(zip(labels, groups, strict=True))
        for parameter in group.get("params", [label])
    ]
    states = []
    for position, node in enumerate(_nodes(reader, [stem for _, stem in owners])):
        if node.names:  # a parameter that had no gradient has no state
            names = {name.partition(".")[0] for name in node.names}
            number, where = owners[position][0], f"{node.stem[:-1]} in {reader.folder}"
            optimizers.check_keys(names, kind, groups[number], where)
            states.append(State(node, number, position))
    known = {state.node.stem + name for state in states for name in state.node.names}
    for key in reader.entries.keys() - known:
        if key.startswith(f"{prefix}state."):
            raise CheckpointError(f"{key} in {reader.folder} belongs to no parameter group")
    return SavedOptimizer(groups, nodes, states, kind)


def _nodes(reader: Reader, stems: list[str]) -> list[Node]:
    names: dict[str, list[str]] = {stem: [] for stem in stems}
    for key in reader.entries:
        starts = (key[: dot.end()] for dot in re.finditer(r"\.", key))
        if stem := max((start for start in starts if start in names), key=len, default=None):
            names[stem].append(key.removeprefix(stem))
    nodes = []
    for stem in stems:
        name = min(names[stem], key=lambda name: name.count("."), default="")
        *parent, last = reader.paths.get(stem + name, (stem + name,))
        nodes.append(Node(stem, tuple(parent), str(last).removesuffix(name), names[stem]))
    return nodes
