"""The `sampled` marker: `make test` runs a third of a test's cases, and `make test-all` the rest.

The third is chosen so that every value of every argument occurs, which may take more cases, and
then so that as many pairs of values occur as can. An argument that differs in every case does not
count, so of a plain list every third case runs.
"""

import collections
import itertools

import pytest


def representatives(cases):
    """The indices of the cases to run. Each case is a dict of arguments."""
    values = [{(name, repr(value)) for name, value in case.items()} for case in cases]
    counts = collections.Counter(value for each in values for value in each)
    repeated = {name for (name, _), count in counts.items() if count > 1}
    values = [{value for value in each if value[0] in repeated} for each in values]
    pairs = [set(itertools.combinations(sorted(each), 2)) for each in values]
    chosen, seen = set(), set()

    def news(index):
        return len(values[index] - seen), len(pairs[index] - seen), index % 3 == 0

    while rest := [index for index in range(len(cases)) if index not in chosen]:
        best = max(rest, key=news)
        if values[best] <= seen and 3 * len(chosen) >= len(cases):
            break
        chosen.add(best)
        seen |= values[best] | pairs[best]
    return chosen


def pytest_configure(config):
    config.addinivalue_line("markers", "sampled: two thirds of its cases are `exhaustive`")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    tests = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled"):
            tests[item.function].append(item)
    for cases in tests.values():
        chosen = representatives([case.callspec.params for case in cases])
        for index, case in enumerate(cases):
            if index not in chosen:
                case.add_marker(pytest.mark.exhaustive)
