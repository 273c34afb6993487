import pytest


@pytest.fixture(scope="package")
def parallel_ranks(ranks):
    """As `ranks`. They are stopped afterwards, since DeepSpeed keeps topologies in globals."""
    used = set()
    yield lambda count: used.add(count) or ranks(count)
    for count in used:
        ranks(count).stop()
