"""Without a GPU the state is streamed from host memory to host memory, through the same code."""

import io
import weakref

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import dsquant
from dsquant.kernels import paging, pinned
from tests.support import assert_identical, parameters, snapshot, train

SHAPES = [(), (0, 3), (77,), (20_001,), (33, 129), (3, 9001), (9, 51, 3, 3), (5000, 1)]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def streamed(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(paging, "applies_to", lambda device: True)
        monkeypatch.setattr(pinned, "_zeros", lambda shape, dtype: torch.zeros(shape, dtype=dtype))
    monkeypatch.setattr(paging, "_LANES", weakref.WeakValueDictionary())


def run(cls, options, strided, paged):
    params = parameters(*SHAPES, dtype=torch.bfloat16, device=DEVICE)
    if strided:
        params[4].data = params[4].data.t().contiguous().t()
    optimizer = cls(params, paged=paged, **options)
    train(optimizer, range(3))
    optimizer.load_state_dict(optimizer.state_dict())
    train(optimizer, range(3, 5))
    # The slab now holds the state of a parameter that sits out, between that of others.
    params[3].grad = None
    optimizer.step()
    optimizer.step()
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, snapshot(optimizer))


@pytest.mark.parametrize("bucket_bytes", [2**14, 2**20])
@pytest.mark.parametrize(
    ("cls", "options", "strided"),
    [
        (dsquant.AdamW, {"master_bits": 24}, False),
        (dsquant.AdEMAMix, {"bits": 4}, False),
        (dsquant.SGD, {"bits": 32}, True),
    ],
)
def test_streaming_in_buckets_changes_no_bit(
    streamed, monkeypatch, cls, options, strided, bucket_bytes
):
    monkeypatch.setattr(paging, "BUCKET_BYTES", bucket_bytes)
    monkeypatch.setattr(pinned, "SLAB_BYTES", 2**17)
    monkeypatch.setattr(pinned, "_LARGE_BYTES", 2**15)
    assert_identical(run(cls, options, strided, True), run(cls, options, strided, False))


def test_small_tensors_travel_together_and_later_steps_build_nothing(streamed, monkeypatch):
    optimizer = dsquant.AdamW(parameters(*[(16, 256), (256, 16)] * 20, device=DEVICE), paged=True)
    train(optimizer, range(1))
    monkeypatch.delattr(paging, "stream")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    # Up and down, from two slabs at most, and a table of addresses.
    assert 2 <= sum(event.name == "aten::copy_" for event in profile.events()) <= 6


def test_a_slab_is_neither_saved_nor_kept_with_a_tensor_that_is_gone(streamed, monkeypatch):
    monkeypatch.setattr(pinned, "_SLABS", pinned._Slabs())
    optimizer = dsquant.AdamW(parameters((5000,), (9,), device=DEVICE), paged=True)
    train(optimizer, range(2))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    assert file.tell() < 20_000
    assert pinned._SLABS.by_piece
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {}})
    assert not pinned._SLABS.by_piece
    assert not paging._LANES


def test_cpu_parameters_have_nothing_to_move(monkeypatch):
    monkeypatch.delattr(paging, "stream")
    runs = [dsquant.AdamW(parameters((5000,)), paged=paged) for paged in (True, False)]
    for optimizer in runs:
        train(optimizer, range(2))
    assert_identical(*map(snapshot, runs))


def test_loaded_state_stays_on_the_host(streamed):
    """Without a GPU the meta device stands for one, and nothing can be pinned."""
    source = dsquant.AdamW(parameters((5000,), (9,), dtype=torch.bfloat16), master_bits=24)
    train(source, range(1))
    params = parameters((5000,), (9,), dtype=torch.bfloat16, device=DEVICE.replace("cpu", "meta"))
    optimizer = dsquant.optim.PagedAdamW8bit(params, master_bits=24)
    optimizer.load_state_dict(source.state_dict())
    assert_identical(optimizer.state_dict(), source.state_dict())
    stored = tree_leaves(optimizer.state_dict())
    tensors = [tensor for tensor in stored if getattr(tensor, "ndim", 0)]
    assert [tensor.data_ptr() in pinned._SLABS.by_piece for tensor in tensors] == [True] * 8
    assert DEVICE == "cpu" or all(tensor.is_pinned() for tensor in tensors)
