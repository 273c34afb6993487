"""Gradient streams that break quantized state, each beside the same optimizer in float32."""

import pytest
import torch

import dsquant
from tests.support import floats

each_bits = pytest.mark.parametrize("bits", [8, 4])


def updates(cls, bits, shape, gradients, **settings):
    """Every step's update at a learning rate of 1, and the final state."""
    param = torch.nn.Parameter(torch.zeros(shape))
    optimizer, steps = cls([param], lr=1, weight_decay=0, bits=bits, **settings), []
    torch.manual_seed(0)
    for grad in gradients():
        param.grad = grad.view(shape)
        optimizer.step()
        steps.append(param.detach().flatten().clone())
        param.data.zero_()
    return torch.stack(steps), optimizer.state[param]


def slope(ours, exact):
    return ((ours * exact).sum() / exact.square().sum()).item()


@pytest.mark.sampled
@each_bits
@pytest.mark.parametrize("cls", [dsquant.AdamW, dsquant.AdEMAMix, dsquant.SGD])
@pytest.mark.parametrize("shape", [(96, 64), (96 * 64,)], ids=["rows", "flat partition"])
def test_rare_embedding_rows_move_as_in_float32(cls, bits, shape):
    """Rows that are seen at every step, once in 200 steps and never lie side by side."""
    chance = torch.tensor([1, 0.005, 0]).repeat(32)[:, None]

    def gradients():
        for _ in range(1200):
            yield torch.randn(96, 64) * (torch.rand(96, 1) < chance)

    ours, exact = (updates(cls, b, shape, gradients)[0].view(-1, 32, 3, 64) for b in (bits, 32))
    assert not ours[:, :, 2].any()
    rare, expected = ours[:, :, 1], exact[:, :, 1]
    assert slope(rare, expected) == pytest.approx(1, abs=0.02 if bits == 8 else 0.25)
    assert rare.abs().max() < expected.abs().max() * (1.2 if bits == 8 else 2.5)


@pytest.mark.sampled
@each_bits
@pytest.mark.parametrize("cls", [dsquant.AdamW, dsquant.Lion])
def test_a_spike_is_forgotten_as_in_float32_and_spares_its_neighbours(cls, bits):
    spiked = torch.arange(8192) % 64 == 0

    def gradients():
        for step in range(1500):
            grad = torch.randn(8192) + 0.5
            yield torch.where(spiked & (step == 100), 1e4, grad)

    ours, exact = (updates(cls, b, (8192,), gradients, betas=(0.9, 0.99))[0] for b in (bits, 32))
    assert ours.abs().max() <= exact.abs().max() * (1.2 if bits == 8 else 3)
    for which in (spiked, ~spiked):
        late, expected = (steps[-100:, which].mean().item() for steps in (ours, exact))
        assert late == pytest.approx(expected, rel=0.03 if bits == 8 else 0.25)
    # Meanwhile the neighbours have no momentum, and still go the right way.
    assert ours[100:130, ~spiked].mean() < 0.05 * exact[100:130, ~spiked].mean() < 0


@pytest.mark.sampled
@each_bits
def test_averages_at_a_beta_of_0_9999_follow_a_gradient_that_changes(bits):
    """One loud element holds each block's scale, while the others fall silent or grow."""
    grad = torch.rand(64, 128, generator=torch.Generator().manual_seed(0)) + 0.2
    grad[:, 0] = 3
    later = grad * torch.tensor([1] + [0] * 63 + [2] * 64)
    results = []
    for its_bits in (bits, 32):
        param = torch.nn.Parameter(torch.zeros(64, 128))
        optimizer = dsquant.AdEMAMix([param], betas=(0.9, 0.9999, 0.9999), bits=its_bits)
        for step in range(8000):
            param.grad = grad if step < 4000 else later
            optimizer.step()
        moments = [floats(optimizer.state[param][name]) for name in ("exp_avg_sq", "exp_avg_slow")]
        results.append(
            [m[:, part].mean() for m in moments for part in (slice(1, 64), slice(64, 128))]
        )
    torch.testing.assert_close(*results, rtol=0.03, atol=0)
