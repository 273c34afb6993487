import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from tests.ranks import pools
from tests.support import TRITON

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is imported

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    phases=[Phase.explicit, Phase.generate],  # shrinking takes hours in Triton's interpreter
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["reference", "cpu", TRITON])
def device(request, monkeypatch):
    """Selects each backend in turn, and gives the device for its tensors."""
    from dsquant import kernels

    name = request.param
    if name == "triton":
        backend = pytest.importorskip("dsquant.kernels.triton")
        if not torch.cuda.is_available():  # the interpreter takes a tenth of a second per tile
            monkeypatch.setattr(backend, "_TILE_ELEMENTS", 16384)
    monkeypatch.setenv("DSQUANT_BACKEND", "" if name == "cpu" else name)
    device = torch.device("cuda" if name == "triton" and torch.cuda.is_available() else "cpu")
    assert name == kernels.backend_for(device).NAME
    return device


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n).run(function, *args)` calls the function on n real ranks.

    All tests share them, so a test that needs a new process makes its own `RankPool`.
    """
    yield from pools()


@pytest.fixture(scope="session")
def gpu_ranks():
    """As `ranks`, with a GPU for each: a simulated one, or with DSQUANT_TEST_CARDS=1 a real one.

    `gpu_ranks()` has two simulated GPUs, or all the cards.
    """
    from tests.simulated_gpu.ranks import gpu_pools  # which imports triton

    yield from gpu_pools()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu_ranks" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)
            item.add_marker(pytest.mark.slow)
