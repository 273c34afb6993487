import itertools
import math

from hypothesis import given
from hypothesis import strategies as st

from tests.sampling import representatives


@given(st.lists(st.integers(2, 4), min_size=2, max_size=3))
def test_a_third_of_a_product_holds_every_value(sizes):
    cases = [dict(enumerate(values)) for values in itertools.product(*map(range, sizes))]
    chosen = [cases[index] for index in representatives(cases)]
    assert len(chosen) == max(*sizes, math.ceil(len(cases) / 3))
    for argument, size in enumerate(sizes):
        assert {case[argument] for case in chosen} == set(range(size))


def test_of_a_plain_list_every_third_case_runs():
    assert representatives([{"case": number} for number in range(8)]) == {0, 3, 6}
