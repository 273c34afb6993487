"""A step that scales the gradient and writes the weight's 16-bit copy, against three passes."""

import platform

import pytest
import torch

import dsquant
from dsquant.kernels import cpu
from dsquant.optim.step.copy_back import CopyBack
from tests.support import assert_identical, parameters, snapshot

HALVES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", HALVES)
def test_one_pass_equals_scaling_stepping_and_casting(device, dtype):
    if device.type != "cpu":
        pytest.skip("the master weights are on the host")
    (fused,), (plain,) = parameters((4613,)), parameters((4613,))
    ours, theirs = (dsquant.AdamW([param], maximize=True) for param in (fused, plain))
    padded = torch.full((4613 + 2,), 7.0, dtype=dtype)
    for scale in (1.0, 0.3, 2.0**-16):
        fused.grad = torch.randn(4613)
        fused.grad[5] = torch.inf
        plain.grad = fused.grad * scale
        ours.copy_back = CopyBack(scale, padded[1:-1])
        ours.step()
        theirs.step()
        assert_identical(snapshot(ours), snapshot(theirs))
        assert_identical(padded[1:-1], plain.detach().to(dtype))
    assert padded[0] == padded[-1] == 7


def assert_rounds_as_a_cast(dtype):
    """Every 16-bit float, every tie between two of them, and the neighbours of each."""
    exact = torch.arange(2**15, dtype=torch.int32).short().view(dtype).double()
    overflow = torch.tensor([65520, 1e30, 2.0**128 - 2.0**119, torch.finfo().max])
    points = torch.cat([exact.float(), ((exact[1:] + exact[:-1]) / 2).float(), overflow])
    near = (points.view(torch.int32)[:, None] + torch.tensor([-1, 0, 1])).int().view(torch.float32)
    param = torch.nn.Parameter(torch.cat([near, -near]).flatten())
    param.grad, copy = torch.zeros_like(param), torch.empty_like(param, dtype=dtype)
    expected = param.detach().to(dtype)
    optimizer = dsquant.AdamW([param], lr=0)
    optimizer.copy_back = CopyBack(1.0, copy)
    optimizer.step()
    assert torch.equal(copy.isnan(), expected.isnan())
    numbers = ~expected.isnan()
    assert torch.equal(copy[numbers].view(torch.int16), expected[numbers].view(torch.int16))


@pytest.mark.parametrize("dtype", HALVES)
def test_the_copy_is_rounded_as_by_a_cast(dtype):
    assert_rounds_as_a_cast(dtype)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are for x86")
def test_so_it_is_by_a_processor_without_float16(monkeypatch):
    monkeypatch.setenv("DSQUANT_CXXFLAGS", "-march=x86-64")
    for name, function in (
        ("build.toolchain", cpu.build.toolchain),
        ("update_library", cpu.update_library),
    ):
        monkeypatch.setattr(f"dsquant.kernels.cpu.{name}", function.__wrapped__)  # not cached
    assert_rounds_as_a_cast(torch.float16)
    assert "-march=x86-64" in cpu.build.toolchain().command
