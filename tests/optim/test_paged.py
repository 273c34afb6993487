"""Without a GPU the state is streamed from host memory to host memory, through the same code."""

import pytest
import torch

import dsquant
from dsquant.kernels import paging, staging
from tests.support import assert_identical, parameters, snapshot, train

SHAPES = [(), (0, 3), (77,), (20_001,), (33, 129), (3, 9001), (9, 51, 3, 3)]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def run(cls, options, paged):
    params = parameters(*SHAPES, dtype=torch.bfloat16, device=DEVICE)
    params[4].data = params[4].data.t().contiguous().t()
    optimizer = cls(params, paged=paged, **options)
    train(optimizer, range(2))
    optimizer.load_state_dict(optimizer.state_dict())
    train(optimizer, range(2, 4))
    return optimizer


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (dsquant.AdamW, {"master_bits": 24}),
        (dsquant.AdEMAMix, {"bits": 4}),
        (dsquant.SGD, {"bits": 32}),
    ],
)
def test_streaming_in_bounded_chunks_changes_no_bit(cls, options, monkeypatch):
    expected, held, move = snapshot(run(cls, options, False)), [], staging.Staged._move

    def watched(self, home, device):
        copy = move(self, home, device)
        assert not copy.numel() or copy.data_ptr() != home.data_ptr()
        held.append(sum(copy.nbytes for _, copy in self._copies))
        return copy

    monkeypatch.setattr(paging, "applies_to", lambda device: True)
    monkeypatch.setattr(paging, "CHUNK_ELEMENTS", 2048)
    monkeypatch.setattr(staging.Staged, "_move", watched)
    actual = snapshot(run(cls, options, True))
    assert_identical(
        *torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, (actual, expected))
    )
    assert 2048 < max(held) < 13 * 2048


def test_cpu_parameters_have_nothing_to_move(monkeypatch):
    monkeypatch.delattr(paging, "stream")
    runs = [dsquant.AdamW(parameters((5000,)), paged=paged) for paged in (True, False)]
    for optimizer in runs:
        train(optimizer, range(2))
    assert_identical(*map(snapshot, runs))


def test_loaded_state_stays_on_the_host(monkeypatch):
    source = dsquant.AdamW(parameters((5000,), (9,), dtype=torch.bfloat16), master_bits=24)
    train(source, range(1))
    pinned, zeros = [], torch.zeros
    if DEVICE == "cpu":  # the meta device stands for a GPU, and nothing can be pinned

        def unpinned(*args, pin_memory=False, **kwargs):
            pinned.append(pin_memory)
            return zeros(*args, **kwargs)

        monkeypatch.setattr(torch, "zeros", unpinned)
    params = parameters((5000,), (9,), dtype=torch.bfloat16, device=DEVICE.replace("cpu", "meta"))
    optimizer = dsquant.optim.PagedAdamW8bit(params, master_bits=24)
    optimizer.load_state_dict(source.state_dict())
    assert_identical(optimizer.state_dict(), source.state_dict())
    stored = torch.utils._pytree.tree_leaves(optimizer.state_dict())
    tensors = [tensor for tensor in stored if getattr(tensor, "ndim", 0)]
    assert (pinned or [tensor.is_pinned() for tensor in tensors]) == [True] * 8
