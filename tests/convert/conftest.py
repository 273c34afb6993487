import pytest

from tests.ranks import RankPool


@pytest.fixture(scope="package")
def ranks():
    """As in tests/conftest.py, but these modules share their ranks."""
    pools = {}
    yield lambda count: pools.setdefault(count, RankPool(count))
    for pool in pools.values():
        pool.stop()
