import pytest

from tests.ranks import pools


@pytest.fixture(scope="package")
def ranks():
    """As in tests/conftest.py, but these modules share their ranks."""
    yield from pools()
