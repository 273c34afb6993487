"""Helpers that several test modules share."""

import contextlib
import copy
import os
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.version import Version
from torch.utils._pytree import tree_flatten_with_path

from dsquant import QuantizedState

ROOT = Path(__file__).parent.parent
TRITON = pytest.param("triton", marks=pytest.mark.slow)
_OTHER_LANES = 8 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 16
OTHER_VECTORS = ["-march=x86-64", f"-march=native -DLANES={_OTHER_LANES}"]  # compiler flags


def exhaustive(*case, **options):
    """A case that only `make test-all` runs."""
    return pytest.param(*case, marks=pytest.mark.exhaustive, **options)


def deepspeed_has(version):
    return Version(metadata.version("deepspeed")) >= Version(version)


def from_deepspeed(version):
    """Marks what docs/setup/versions.md says that older versions lack."""
    return pytest.mark.skipif(not deepspeed_has(version), reason=f"needs DeepSpeed {version}")


@contextlib.contextmanager
def backend(name):
    before = os.environ.get("DSQUANT_BACKEND", "")
    os.environ["DSQUANT_BACKEND"] = name
    try:
        yield
    finally:
        os.environ["DSQUANT_BACKEND"] = before


def same_bytes(a, b):
    return torch.equal(a.codes.cpu(), b.codes.cpu()) and torch.equal(a.scales.cpu(), b.scales.cpu())


def floats(moment):
    return moment.dequantize() if isinstance(moment, QuantizedState) else moment


def parameters(*shapes, dtype=torch.float32, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    values = (torch.randn(shape, generator=generator) for shape in shapes)
    return [torch.nn.Parameter(value.to(device, dtype)) for value in values]


def train(optimizer, steps):
    """Take the given steps, on gradients that depend on the step's number alone."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = torch.randn(param.shape, generator=generator).to(param)
        optimizer.step()


def snapshot(optimizer):
    weights = [param.detach() for group in optimizer.param_groups for param in group["params"]]
    return copy.deepcopy({"weights": weights, **optimizer.state_dict()})


def assert_identical(actual, expected):
    """Two nests of tensors and plain values, bit for bit."""
    actual, expected = (dict(tree_flatten_with_path(nest)[0]) for nest in (actual, expected))
    assert actual.keys() == expected.keys(), actual.keys() ^ expected.keys()
    for path, value in actual.items():
        if torch.is_tensor(value):
            torch.testing.assert_close(
                value,
                expected[path],
                rtol=0,
                atol=0,
                equal_nan=True,
                msg=lambda text, path=path: f"{path}: {text}",
            )
        else:
            assert value == expected[path], (path, value, expected[path])
