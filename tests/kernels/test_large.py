"""Tensors of more than 2^31 elements."""

import numpy as np
import psutil
import pytest
import torch

import dsquant
from dsquant.formats.state import Encoded, Layout, Region
from dsquant.kernels import reference, rules
from dsquant.kernels.jobs import Job, Variant
from tests.support import same_bytes

SIZE = 2**31 + 1024 + 77
SCALARS = rules.Scalars(1.0, 0.0, 1.0, 1e-8, 0.1, 0.3, 0.05, 0.999, 0.001, 30.0)


def untouched_zeros(count, dtype):
    """Takes memory only where it is written."""
    return torch.from_numpy(np.zeros(count * dtype.itemsize, np.uint8)).view(dtype)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.skipif(psutil.virtual_memory().available < 11e9, reason="needs 11 GB of memory")
def test_both_sides_of_two_to_the_31_are_updated():
    param = torch.nn.Parameter(untouched_zeros(SIZE, torch.bfloat16))
    param.grad = untouched_zeros(SIZE, torch.bfloat16)
    moved = [0, 2**31 - 1, 2**31, SIZE - 1]
    param.grad[moved] = 2.0
    optimizer = dsquant.AdamW([param], lr=0.5)
    optimizer.step()
    assert param[moved].tolist() == pytest.approx([-0.5] * 4, rel=0.01)
    assert param.count_nonzero() == 4
    for index in moved:
        assert optimizer.state[param]["exp_avg"][index].item() == pytest.approx(0.2)
        assert optimizer.state[param]["exp_avg_sq"][index].item() == pytest.approx(0.004)


@pytest.mark.skipif(torch.cuda.is_available(), reason="for Triton's interpreter")
@pytest.mark.parametrize("shape", [(SIZE,), (2**21 + 2, 1024)])
def test_triton_addresses_the_last_tiles(shape):
    triton_backend = pytest.importorskip("dsquant.kernels.triton")
    layout, codecs = Layout.of(shape, 256), tuple(m.codec(8) for m in rules.ADAMW.moments)
    variant, size = (
        Variant(rules.ADAMW, torch.bfloat16, torch.bfloat16, codecs, 256),
        np.prod(shape),
    )
    flat = len(shape) == 1
    tail = Region(0, 1, 2**31, size - 2**31) if flat else Region(2**21, 2, 0, 1024)
    results = []
    for use_triton in (True, False):
        weight, grad = (untouched_zeros(size, torch.bfloat16) for _ in range(2))
        grad[2**31 :] = torch.linspace(-1, 2, size - 2**31)
        moments = tuple(
            Encoded(
                codec,
                layout,
                untouched_zeros(size, torch.uint8).view(shape),
                untouched_zeros(layout.blocks * codec.scales_per_block, torch.float32),
            )
            for codec in codecs
        )
        job = Job(weight, grad, moments, 5, 0, layout.cols)
        part = job.region(tail, weight[2**31 :], grad[2**31 :])
        if use_triton:  # a table whose first program is negative starts the launch at the end
            programs, constants = triton_backend.programs, triton_backend.update_constants(variant)
            first = -(2**31) // triton_backend._TILE_ELEMENTS // programs.TILES.value
            row = triton_backend._table_row(job, constants["BITS"], constants["VECTOR"])
            table = torch.tensor([*[0] * (programs.HINTS.value + 2), first, *row])
            programs.update[(1,)](table, 1, SCALARS, 9, SCALES_GRAD=False, **constants)
        else:
            reference.update(variant, SCALARS, 9, [part])
        results.append(part)
    assert results[0].weight.count_nonzero() > 1000
    assert torch.equal(results[0].weight, results[1].weight)
    assert all(map(same_bytes, results[0].moments, results[1].moments))
