"""Lion, SGD, master_bits and the usual groups under ZeRO."""

import pytest
import torch

import dsquant
from tests.engines.deepspeed_jobs import Network, make_config, start, train
from tests.engines.test_deepspeed_training import interrupted_and_not
from tests.support import assert_identical

pytestmark = [pytest.mark.slow, pytest.mark.deepspeed_versions]


@pytest.mark.parametrize(
    ("stage", "dtype", "name", "settings", "size"),
    [
        (1, "fp32", "Lion", {"bits": 4}, 1.02),
        (2, "bf16 master", "AdamW", {"master_bits": 24}, 3.05),
        (3, "bf16 master", "SGD", {"master_bits": 32}, 3.02),
        (3, "bf16", "PagedAdamW8bit", {}, 2.05),
    ],
)
def test_it_trains_and_resumes_bit_for_bit(ranks, tmp_path, stage, dtype, name, settings, size):
    config = make_config(stage, dtype, name=name, **settings)
    for _, measured, _ in ranks(2).run(interrupted_and_not, config, str(tmp_path)):
        assert size <= measured < size + 0.1


def in_and_out(stage, dtype, master_bits):
    from dsquant.deepspeed import fp32_state_dict, load_fp32_state_dict

    engine = start(make_config(stage, dtype, master_bits=master_bits, lr=1e-6, weight_decay=0))
    original = {name: 1.1 * weight for name, weight in Network().state_dict().items()}
    with pytest.raises(dsquant.DSQuantError, match=r"4.bias should have shape \(53,\)"):
        load_fp32_state_dict(engine, {**original, "4.bias": torch.zeros(1)})
    load_fp32_state_dict(engine, original)
    tolerance = 2**-16 if master_bits == 24 else 0
    torch.testing.assert_close(fp32_state_dict(engine), original, rtol=tolerance, atol=0)

    plain, inputs = Network().bfloat16(), torch.ones(4, 101, dtype=torch.bfloat16)
    plain.load_state_dict(original)
    with torch.no_grad():
        torch.testing.assert_close(engine(inputs), plain(inputs), rtol=0, atol=0.02)
    train(engine, range(4))  # steps that bfloat16 alone would round to nothing or to a whole level
    moved = fp32_state_dict(engine)["2.weight"] - original["2.weight"]
    assert moved.count_nonzero() > moved.numel() / 2
    assert moved.abs().max() < 1e-5
    return moved


@pytest.mark.parametrize(
    ("stage", "dtype", "master_bits"),
    [(2, "bf16 master", 32), (3, "bf16 master", 32), (3, "bf16 master", 24), (1, "bf16", 16)],
)
def test_float32_weights_go_in_and_out(ranks, stage, dtype, master_bits):
    assert_identical(*ranks(2).run(in_and_out, stage, dtype, master_bits))


def without_a_master(stage):
    from dsquant.deepspeed import fp32_state_dict, load_fp32_state_dict

    model = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.Linear(9, 9))
    engine = start(make_config(stage), model=model, groups=list(model[1].parameters()))
    load_fp32_state_dict(engine, weights := fp32_state_dict(engine))
    return sorted(weights)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_parameter_outside_the_optimizer_has_no_master_weight(ranks, stage):
    assert ranks(2).run(without_a_master, stage)[0] == ["1.bias", "1.weight"]


def grouped(stage):
    from deepspeed.utils import safe_get_full_optimizer_state

    runs = []
    for bits in (4, 32):
        engine = start(make_config(stage, bits=bits, groups={"float32": "2"}))
        train(engine, range(1))
        named = engine.module.named_parameters()
        runs.append({name: safe_get_full_optimizer_state(p, "exp_avg") for name, p in named})
    groups = [(g["bits"], g["weight_decay"]) for g in engine.basic_optimizer.param_groups]
    assert groups == [(32, 0.01), (32, 0.01), (32, 0.0)]
    return {name for name in runs[0] if not torch.equal(runs[0][name], runs[1][name])}


@pytest.mark.parametrize("stage", [2, 3])
def test_named_modules_and_small_parameters_keep_32_bits_in_flat_partitions(ranks, stage):
    assert ranks(2).run(grouped, stage)[0] == {"0.weight", "4.weight"}
