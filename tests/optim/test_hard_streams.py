"""Gradient streams that break quantized state, each beside the same optimizer in float32."""

import pytest
import torch

import dsquant
from dsquant.optim.adam import SETTLING_LIMIT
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
    longest = exact.abs().max()
    assert ours.abs().max() <= (1.2 * longest if bits == 8 else 3 * longest + SETTLING_LIMIT)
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


@pytest.mark.sampled
@pytest.mark.parametrize("spikes", [[1e6], [1e6, 3e5, 1e5], [1e12]])
def test_at_4_bits_spikes_do_not_stall_their_block(spikes):
    def gradients():
        for step in range(1000):
            grad = torch.randn(32, 128) + 0.3
            if step == 50:
                grad[:, : len(spikes)] = torch.tensor(spikes)
            yield grad

    ours, exact = (updates(dsquant.AdamW, b, (32, 128), gradients)[0] for b in (4, 32))
    ours, exact = (steps[500:].view(-1, 32, 128).mean((0, 1)) for steps in (ours, exact))
    assert ours[3:].mean() / exact[3:].mean() == pytest.approx(1, abs=0.25)
    assert ours[: len(spikes)].abs().max() < 0.01 * exact[3:].abs().min()


@pytest.mark.parametrize("live", [12, 57])
def test_at_4_bits_nearly_dead_elements_do_not_stall_the_live_ones(live):
    scale = torch.tensor([20] + [1] * live + [1e-6] * (127 - live))

    def gradients():
        for _ in range(200):
            yield (torch.randn(32, 128) + 0.3) * scale

    ours, exact = (updates(dsquant.AdamW, b, (32, 128), gradients)[0] for b in (4, 32))
    ours, exact = (steps.view(-1, 128)[:, 1 : 1 + live].mean() for steps in (ours, exact))
    assert ours / exact == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("beta1", [0.9, 0.95])
@pytest.mark.parametrize("cls", [dsquant.AdamW, dsquant.AdEMAMix])
def test_at_4_bits_small_elements_travel_as_far_as_in_float32(cls, beta1):
    """Beside a column of a hundred times their size, which rounds their first moments to zero."""

    def gradients():
        for _ in range(300):
            yield (torch.randn(32, 128) + 0.3) * torch.tensor([100] + [1] * 127)

    settings = {"betas": (beta1, 0.999, 0.9999)[: 2 + (cls is dsquant.AdEMAMix)]}
    ours, exact = (updates(cls, b, (32, 128), gradients, **settings)[0].sum(0) for b in (4, 32))
    assert slope(ours, exact) == pytest.approx(1, abs=0.1)
    assert (ours - exact).norm() < 0.3 * exact.norm()


def test_at_4_bits_a_beta1_of_0_99_takes_steps_of_float32s_length():
    scale = torch.randn(32, 128).exp()

    def gradients():
        for _ in range(600):
            yield torch.randn(32, 128) * scale

    ours, exact = (
        updates(dsquant.AdamW, bits, (32, 128), gradients, betas=(0.99, 0.999))[0][300:].norm()
        for bits in (4, 32)
    )
    assert 0.9 < ours / exact < 1.35


def test_at_4_bits_a_large_element_does_not_kick_sgds_others():
    scale = torch.tensor([1e3] + [1.0] * 127)

    def gradients():
        for _ in range(200):
            yield (torch.randn(32, 128) + 0.3) * scale

    ours, exact = (
        updates(dsquant.SGD, bits, (32, 128), gradients)[0].view(-1, 128)[:, 1:].abs().max()
        for bits in (4, 32)
    )
    assert ours < 1.5 * exact
