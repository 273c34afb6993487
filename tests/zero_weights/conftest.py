import pytest

from tests.engines.zero_weight_jobs import NVME


@pytest.fixture
def ranks(nvme_ranks):
    """One set for all these modules, which run in a row: a rank takes seconds to import."""
    return nvme_ranks


@pytest.fixture(params=[None, "cpu", NVME])
def offload(request, tmp_path):
    return tmp_path / "nvme" if request.param == "nvme" else request.param
