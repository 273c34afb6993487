import pytest

from tests.engines.zero_weight_jobs import NVME


@pytest.fixture(params=[None, "cpu", NVME])
def offload(request, tmp_path):
    return tmp_path / "nvme" if request.param == "nvme" else request.param
