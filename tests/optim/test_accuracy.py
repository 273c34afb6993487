"""The optimizers against independent ones, and on gradients that break quantized state."""

import pytest
import torch
import transformers

import dsquant
from tests.optim.oracles import PaperAdEMAMix, PaperLion
from tests.support import floats, parameters, train

pytestmark = pytest.mark.torch_versions

SHAPES = [(), (77,), (33, 129), (9, 51, 3, 3)]
SCHEDULES = dict(t_alpha=12, t_beta3=9, betas=(0.8, 0.95, 0.99))
PAIRS = [
    (dsquant.AdamW, torch.optim.AdamW, {}),
    (dsquant.AdamW, torch.optim.AdamW, dict(lr=0.02, betas=(0.0, 0.9), eps=0.1, maximize=True)),
    (dsquant.Adam, torch.optim.Adam, {}),
    (dsquant.Adam, torch.optim.Adam, dict(lr=0.02, weight_decay=0.3, maximize=True)),
    (dsquant.Adam, torch.optim.Adam, dict(lr=0.02, weight_decay=0.3, decoupled_weight_decay=True)),
    (dsquant.AdEMAMix, PaperAdEMAMix, {}),
    (dsquant.AdEMAMix, PaperAdEMAMix, dict(lr=0.02, weight_decay=0.3, **SCHEDULES)),
    (dsquant.SGD, torch.optim.SGD, dict(lr=0.02, momentum=0.9)),
    (dsquant.SGD, torch.optim.SGD, dict(momentum=0.8, dampening=0.3, weight_decay=0.3)),
    (dsquant.SGD, torch.optim.SGD, dict(lr=0.02, momentum=0.95, nesterov=True, maximize=True)),
    (dsquant.Lion, PaperLion, dict(lr=0.01, betas=(0.8, 0.95), weight_decay=0.3)),
]
each_bits = pytest.mark.parametrize("bits", [8, 4])


@pytest.mark.parametrize(("cls", "oracle", "settings"), PAIRS)
def test_32_bits_match_the_oracle_to_rounding(cls, oracle, settings):
    ours, theirs = (
        cls(parameters(*SHAPES), bits=32, **settings),
        oracle(parameters(*SHAPES), **settings),
    )
    train(ours, range(20))
    train(theirs, range(20))
    for (param, state), (twin, expected) in zip(
        ours.state.items(), theirs.state.items(), strict=True
    ):
        torch.testing.assert_close(param, twin, rtol=2e-6, atol=1e-6)
        for name, value in expected.items():
            torch.testing.assert_close(
                torch.as_tensor(state[name]).double(),
                torch.as_tensor(value).double(),
                rtol=1e-5,
                atol=1e-6,
            )


@pytest.mark.parametrize("settings", [{}, SCHEDULES])
def test_ademamix_matches_bitsandbytes(settings):
    import bitsandbytes

    params, twins = parameters((33, 129)), parameters((33, 129))
    train(dsquant.AdEMAMix(params, lr=0.01, bits=32, **settings), range(20))
    train(bitsandbytes.optim.AdEMAMix(twins, lr=0.01, **settings), range(20))
    torch.testing.assert_close(params, twins, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("cls", "oracle", "settings"), [PAIRS[0], PAIRS[3], PAIRS[6], PAIRS[7]])
@pytest.mark.parametrize(("bits", "error"), [(8, 0.06), (4, 0.45)])
def test_quantized_runs_follow_the_oracle_without_bias(cls, oracle, settings, bits, error):
    start, ours, theirs = (parameters((64, 300)) for _ in range(3))
    train(cls(ours, bits=bits, **settings), range(100))
    train(oracle(theirs, **settings), range(100))
    moved, expected = ours[0] - start[0], theirs[0] - start[0]
    assert 0 < (moved - expected).norm() < error * expected.norm()
    assert ((moved * expected).sum() / expected.square().sum()).item() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(("bits", "agreement"), [(8, 0.97), (4, 0.8)])
def test_quantized_lion_mostly_takes_the_oracles_steps(bits, agreement):
    ours, theirs = (
        dsquant.Lion(parameters((64, 300)), 1, bits=bits),
        PaperLion(parameters((64, 300)), 1),
    )
    steps = []
    for optimizer in (ours, theirs):
        train(optimizer, range(300))
        steps.append(optimizer.param_groups[0]["params"][0].data.zero_())
        train(optimizer, [300])
    assert agreement < (steps[0] == steps[1]).float().mean() < 1


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.bfloat16, 1.5), (torch.float16, 1.5), (torch.float16, 3e-5)]
)
@pytest.mark.parametrize("sign", [1, -1])
def test_updates_far_below_a_16_bit_weights_spacing_are_not_lost(dtype, size, sign):
    param = torch.nn.Parameter(torch.full((50_000,), sign * size, dtype=dtype))
    start, lr = param.double().mean().item(), size * 2e-5
    param.grad, optimizer = torch.ones_like(param), dsquant.AdamW([param], lr=lr, weight_decay=0)
    for _ in range(200):
        optimizer.step()
    assert param.double().mean().item() - start == pytest.approx(-200 * lr, rel=0.05)


def test_a_gradient_may_be_wider_than_its_weight():
    param = torch.nn.Parameter(torch.zeros(5000, dtype=torch.bfloat16))
    param.grad_dtype = torch.float32
    param.grad, optimizer = torch.full((5000,), 1.001), dsquant.AdamW([param], bits=32)
    optimizer.step()
    assert optimizer.state[param]["exp_avg"][0].item() == pytest.approx(0.1001)


@each_bits
@pytest.mark.parametrize("cls", [dsquant.AdamW, dsquant.AdEMAMix])
def test_tiny_gradients_beside_outliers_take_bounded_steps_and_zeros_none(cls, bits):
    size = torch.logspace(-8, 2, 128).repeat(64, 1)
    size[:, 3::7] = 0
    longest = []
    for its_bits in (bits, 32):
        torch.manual_seed(0)
        param = torch.nn.Parameter(torch.zeros(64, 128))
        optimizer = cls([param], lr=1, eps=1e-12, weight_decay=0, bits=its_bits)
        steps = []
        for _ in range(600):
            param.grad = size * torch.randn(64, 128)
            param.data.zero_()
            optimizer.step()
            steps.append(param.abs().max())
            assert not param[size == 0].any()
        longest.append(max(steps))
        state = optimizer.state[param]
        assert (floats(state["exp_avg_sq"])[size > 0] > 0).all()
    assert longest[1] < 1.2
    assert longest[0] < (1.6 if bits == 8 else 5)  # of which settling may be 2


@each_bits
def test_a_gradient_whose_square_underflows_leaves_a_second_moment(bits):
    (param,) = parameters((5000,))
    param.grad, optimizer = torch.full((5000,), 1e-25), dsquant.AdamW([param], bits=bits)
    optimizer.step()
    assert all((optimizer.state[param][name] > 0).all() for name in ("exp_avg", "exp_avg_sq"))


@each_bits
def test_slow_averages_neither_stall_nor_drift(bits):
    """One loud element holds each block's scale while the others fall silent or grow."""
    results = []
    for its_bits in (bits, 32):
        param = torch.nn.Parameter(torch.zeros(256, 128))
        optimizer = dsquant.AdEMAMix([param], betas=(0.9, 0.999, 0.999), bits=its_bits)
        param.grad = torch.rand(256, 128, generator=torch.Generator().manual_seed(0)) + 0.2
        param.grad[:, 0] = 3
        for step in range(2000):
            if step == 1000:
                param.grad[:, 1:64] = 0
            optimizer.step()
        moments = {m.name: floats(optimizer.state[param][m.name]) for m in optimizer.moments}
        assert moments.pop("exp_avg")[:, 1:64].abs().max() < 1e-30
        results.append(
            [m[:, part].mean() for m in moments.values() for part in (slice(1, 64), slice(64, 128))]
        )
    torch.testing.assert_close(*results, rtol=0.03, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "most"), [(8, 2.1), (4, 1.15)])
@pytest.mark.parametrize("model", ["gpt2", "smollm2"])
def test_bytes_per_parameter_on_real_shapes(model, bits, most):
    smollm2 = dict(vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30)
    smollm2.update(num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
    config = transformers.GPT2Config() if model == "gpt2" else transformers.LlamaConfig(**smollm2)
    with torch.device("meta"):
        shapes = [
            p.shape for p in transformers.AutoModelForCausalLM.from_config(config).parameters()
        ]
    params = [torch.nn.Parameter(torch.zeros(shape)) for shape in shapes]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = dsquant.AdamW(params, bits=bits)
    optimizer.step()
    report = dsquant.memory_report(optimizer)
    assert report.parameters == {"gpt2": 124_439_808, "smollm2": 134_515_008}[model]
    stored = torch.utils._pytree.tree_leaves(optimizer.state_dict())
    assert report.state == sum(
        t.untyped_storage().nbytes() for t in stored if getattr(t, "ndim", 0)
    )
    assert bits / 4 < report.bytes_per_parameter <= most
