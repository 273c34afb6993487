"""The plans that ranks make separately fit together, and share out the work evenly."""

import itertools
from collections import Counter
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsquant.optim.matrices import schedule
from dsquant.optim.matrices.schedule import Stack


@st.composite
def sharded_stacks(draw):
    shards, stacks = draw(st.integers(1, 5)), []
    sizes = st.integers(1, 9)
    for shape in draw(st.lists(st.tuples(st.integers(0, 4), sizes, sizes), min_size=1, max_size=6)):
        size = shape[0] * shape[1] * shape[2]
        cuts = sorted(draw(st.integers(0, size)) for _ in range(shards - 1))
        stacks.append(Stack(*shape, (0, *cuts, size)))
    return tuple(stacks)


def work_of(plan):
    return sum(matrix.cost for each in plan.rounds for matrix in each.owned)


@given(stacks=sharded_stacks(), replicas=st.integers(1, 3), bucket=st.integers(1, 200))
def test_each_matrix_reaches_one_rank_whole_in_bounded_rounds(stacks, replicas, bucket):
    shards, found, loads, costs = len(stacks[0].cuts) - 1, Counter(), [], [0]
    for replica in range(replicas):
        with mock.patch.object(schedule, "BUCKET_ELEMENTS", bucket):
            plans = [schedule.plan.__wrapped__(stacks, n, replica, replicas) for n in range(shards)]
        loads += map(work_of, plans)
        for rounds in zip(*(plan.rounds for plan in plans), strict=True):
            assert len({each.is_local for each in rounds}) == 1
            for sender, owner in itertools.product(range(shards), repeat=2):
                awaited = [p for m in rounds[owner].owned for p in m.pieces if p.shard == sender]
                assert rounds[sender].sent[owner] == awaited
                assert sender == owner or not (awaited and rounds[0].is_local)
            for each in rounds:
                assert len(each.owned) == 1 or sum(m.rows * m.cols for m in each.owned) <= bucket
                for matrix in each.owned:
                    (number,) = {piece.stack for piece in matrix.pieces}
                    starts = [stacks[number].cuts[p.shard] + p.start for p in matrix.pieces]
                    ends = [a + p.length for a, p in zip(starts, matrix.pieces, strict=True)]
                    assert starts[1:] == ends[:-1]
                    found[number, starts[0], ends[-1]] += 1
                    costs.append(matrix.cost)
    assert found == Counter(
        (number, n * stack.rows * stack.cols, (n + 1) * stack.rows * stack.cols)
        for number, stack in enumerate(stacks)
        for n in range(stack.matrices)
    )
    assert max(loads) <= sum(loads) / len(loads) + 2 * max(costs)


def llama_8b(shards):
    shapes = [(4096, 4096), (1024, 4096)] * 2 + [(14336, 4096)] * 2 + [(4096, 14336)]
    return [
        Stack(1, rows, cols, tuple(rank * rows // shards * cols for rank in range(shards + 1)))
        for rows, cols in shapes * 32
    ]


@pytest.mark.parametrize(("shards", "replicas"), [(2, 1), (8, 1), (32, 1), (1, 8), (8, 4)])
def test_no_rank_waits_long_for_another_on_a_real_model(shards, replicas):
    stacks, longest, total = llama_8b(shards), 0, 0
    for bucket in schedule.buckets(stacks, replicas):
        members = tuple(stacks[position] for position in bucket)
        assert sum(stack.cuts[1] for stack in members) <= replicas * 14336 * 4096
        plans = [
            [schedule.plan(members, shard, replica, replicas) for shard in range(shards)]
            for replica in range(replicas)
        ]
        total += sum(map(work_of, itertools.chain(*plans)))
        longest += max(
            sum(
                max(sum(matrix.cost for matrix in each.owned) for each in rounds)
                for rounds in zip(*(plan.rounds for plan in replica), strict=True)
            )
            for replica in plans
        )
    assert longest <= 1.15 * total / (shards * replicas)


def test_experts_that_are_whole_on_their_ranks_do_not_travel():
    experts = Stack(8, 64, 32, tuple(range(0, 8 * 2048 + 1, 2 * 2048)))
    assert all(each.is_local for each in schedule.plan((experts,), 1, 0, 1).rounds)
