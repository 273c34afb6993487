"""Which rank orthogonalizes which matrix, and when. Every rank works out the same from the shapes.

Matrices are dealt out among the replicas first, and then among the shards of each replica.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

# What a rank gathers at once, unless one matrix is larger.
BUCKET_ELEMENTS = 2**24
# Replicas each buffer all that they share out, so a bucket has work for at most this many.
MOST_REPLICAS = 8


class Stack(NamedTuple):
    """A parameter as matrices. Shard r has its elements from `cuts[r]` to `cuts[r + 1]`."""

    matrices: int
    rows: int
    cols: int
    cuts: tuple[int, ...]

    @classmethod
    def of(cls, shape: Sequence[int], cuts: tuple[int, ...]) -> Self:
        """Three dimensions are stacked experts. More are a convolution, with a row per filter."""
        if len(shape) == 3:
            return cls(shape[0], shape[1], shape[2], cuts)
        return cls(1, shape[0], math.prod(shape[1:]), cuts)


class Piece(NamedTuple):
    """The elements of one matrix that one shard has, and their place in its part of the stack."""

    shard: int
    stack: int
    start: int
    length: int


class Matrix(NamedTuple):
    rows: int
    cols: int
    pieces: tuple[Piece, ...]

    @property
    def cost(self) -> int:
        """The multiplications of one Newton-Schulz step."""
        short, long = sorted((self.rows, self.cols))
        return short * short * (2 * long + short)


class Round(NamedTuple):
    """One exchange among the shards, as one of them sees it."""

    sent: list[list[Piece]]  # to each shard, itself included
    owned: list[Matrix]
    is_local: bool  # on every shard, so that none needs a collective


class Plan(NamedTuple):
    rounds: list[Round]
    results: list[list[Piece]]  # this shard's pieces, by the replica that works on them


def buckets(stacks: Sequence[Stack], replicas: int) -> Iterator[list[int]]:
    """The stacks' positions, in lists that keep all ranks busy with buffers of bounded size."""
    ranks = (len(stacks[0].cuts) - 1) * min(replicas, MOST_REPLICAS)
    most = ranks * max(BUCKET_ELEMENTS, *(stack.rows * stack.cols for stack in stacks))
    # Matrices of one size take equally long, so they go together.
    order = sorted(range(len(stacks)), key=lambda n: -stacks[n].rows * stacks[n].cols)
    for span in _spans([stacks[number].cuts[-1] for number in order], most):
        yield order[span]


@functools.lru_cache(maxsize=1024)
def plan(stacks: tuple[Stack, ...], shard: int, replica: int, replicas: int) -> Plan:
    matrices = [matrix for pair in enumerate(stacks) for matrix in _matrices(*pair)]
    by_replica = _deal(matrices, [[] for _ in range(replicas)])
    by_shard = _deal_near_home(by_replica[replica], len(stacks[0].cuts) - 1)
    turns = [
        [own[span] for span in _spans([each.rows * each.cols for each in own], BUCKET_ELEMENTS)]
        for own in by_shard
    ]

    def held(some: Sequence[Matrix]) -> list[Piece]:
        return [piece for matrix in some for piece in matrix.pieces if piece.shard == shard]

    rounds = []
    for turn in itertools.zip_longest(*turns, fillvalue=list[Matrix]()):
        is_local = all(_home(matrix) == rank for rank, own in enumerate(turn) for matrix in own)
        rounds.append(Round(list(map(held, turn)), turn[shard], is_local))
    return Plan(rounds, list(map(held, by_replica)))


def _matrices(number: int, stack: Stack) -> Iterator[Matrix]:
    size, cuts = stack.rows * stack.cols, stack.cuts
    for first in range(0, stack.matrices * size, size or 1):
        pieces = []
        for shard in range(bisect.bisect(cuts, first) - 1, bisect.bisect_left(cuts, first + size)):
            start, stop = max(cuts[shard], first), min(cuts[shard + 1], first + size)
            if start < stop:
                pieces.append(Piece(shard, number, start - cuts[shard], stop - start))
        yield Matrix(stack.rows, stack.cols, tuple(pieces))


def _home(matrix: Matrix) -> int | None:
    """The shard that has all of it."""
    return matrix.pieces[0].shard if len(matrix.pieces) == 1 else None


def _deal(matrices: Sequence[Matrix], hands: list[list[Matrix]]) -> list[list[Matrix]]:
    """The costliest first, each to the rank that has the least work."""
    loads = [sum(matrix.cost for matrix in hand) for hand in hands]
    for matrix in sorted(matrices, key=lambda matrix: -matrix.cost):
        rank = loads.index(min(loads))
        hands[rank].append(matrix)
        loads[rank] += matrix.cost
    return hands


def _deal_near_home(matrices: Sequence[Matrix], shards: int) -> list[list[Matrix]]:
    """A shard keeps its whole matrices, up to its share of the work, so they need not travel."""
    room = [sum(matrix.cost for matrix in matrices) // shards] * shards
    hands: list[list[Matrix]] = [[] for _ in range(shards)]
    rest = []
    for matrix in matrices:
        if (home := _home(matrix)) is not None and matrix.cost <= room[home]:
            hands[home].append(matrix)
            room[home] -= matrix.cost
        else:
            rest.append(matrix)
    return _deal(rest, hands)


def _spans(sizes: Sequence[int], most: int) -> Iterator[slice]:
    """Cut a list into runs whose sizes add up to at most `most`, or that have one entry."""
    start = filled = 0
    for position, size in enumerate(sizes):
        if filled + size > most and position > start:
            yield slice(start, position)
            start, filled = position, 0
        filled += size
    if sizes:
        yield slice(start, len(sizes))
