import functools
import itertools
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import dsquant
from dsquant import DSQuantError, QuantizedState
from tests.engines.deepspeed_jobs import (
    announcements,
    make_config,
    skip_if_refused,
    start,
    state,
    train,
    weights,
)
from tests.support import assert_identical, exhaustive

pytestmark = [pytest.mark.slow, pytest.mark.deepspeed_versions]

PLACES = [(0, False), *itertools.product((1, 2, 3), (False, True))]
SET_UPS = [
    (stage, dtype, offload) for stage, offload in PLACES for dtype in ("fp32", "bf16", "fp16")
]
SET_UPS += [(1, "bf16, fp32 sums", False), (2, "bf16 master", False), (3, "bf16 master", False)]


def interrupted_and_not(config, folder):
    engine = start(config)
    train(engine, range(8))
    engine.save_checkpoint(folder)
    losses = train(engine, range(8, 12))

    resumed = start(config)
    resumed.load_checkpoint(folder)
    assert train(resumed, range(8, 12)) == losses
    assert_identical(weights(resumed), weights(engine))
    assert_identical(state(resumed), state(engine))

    steps = {int(state["step"]) for state in resumed.basic_optimizer.state.values()}
    # Without ZeRO, DeepSpeed's 16-bit wrapper takes one step of its own at set-up.
    extra = not engine.zero_optimization() and engine.optimizer is not engine.basic_optimizer
    assert steps == {12 - engine.skipped_steps + extra}, steps
    assert (0 < engine.skipped_steps < 8) == ("fp16" in config)
    first = resumed.basic_optimizer.moments[0].name
    kinds = {type(s[first]) for p, s in resumed.basic_optimizer.state.items() if p.numel() > 2000}
    assert kinds == {QuantizedState}
    keys = [state["noise_key"] for state in state(resumed)]
    return weights(engine), dsquant.memory_report(resumed).bytes_per_parameter, keys


@pytest.mark.parametrize(
    ("stage", "dtype", "offload", "name", "bits", "most"),
    [
        (*set_up, *kind)
        for set_up in SET_UPS
        for kind in (("AdamW", 8, 2.25), ("AdEMAMix", 4, 2.35))
    ],
)
@pytest.mark.sampled
def test_state_is_quantized_and_resumes_bit_for_bit(
    ranks, tmp_path, stage, dtype, offload, name, bits, most
):
    skip_if_refused(stage, dtype, offload)
    config = make_config(stage, dtype, offload, name, bits=bits)
    most += 0.2 * (stage == 0)  # rows of a hundred elements
    first, second = ranks(2).run(interrupted_and_not, config, str(tmp_path))
    assert_identical(first[0], second[0])
    assert 2 < first[1] < most
    assert len({*first[2], *second[2]}) == len(first[2]) * (2 if stage else 1)


@pytest.mark.parametrize("stage", [exhaustive(1), 3])
def test_three_ranks_and_adam(ranks, tmp_path, stage):
    config = make_config(stage, name="Adam", bits=4, weight_decay=0.01)
    results = ranks(3).run(interrupted_and_not, config, str(tmp_path))
    assert_identical(results[0][0], results[2][0])
    assert all(result[1] < 1.3 for result in results)


def against_torch(stage, dtype, offload):
    config = make_config(stage, dtype, offload, name=None)
    moved = []
    for cls, options in [(torch.optim.AdamW, {})] + [
        (dsquant.AdamW, {"bits": b}) for b in (32, 8, 4)
    ]:
        flags = {} if options else {"zero_force_ds_cpu_optimizer": False}
        engine = start(
            {**config, **flags}, functools.partial(cls, lr=0.003, weight_decay=0.1, **options)
        )
        before = weights(engine)
        train(engine, range(10))
        moved.append(
            torch.cat([(after - before[name]).flatten() for name, after in weights(engine).items()])
        )
    return [((ours - moved[0]).norm() / moved[0].norm()).item() for ours in moved[1:]]


@pytest.mark.parametrize(("stage", "offload"), PLACES)
@pytest.mark.sampled
def test_a_client_instance_follows_torchs_adamw(ranks, stage, offload):
    at_32, at_8, at_4 = ranks(2).run(against_torch, stage, "fp32", offload)[0]
    assert at_32 < 1e-4 < at_8 < 0.04 < at_4 < 0.4


def first_moments(dtype, clipping):
    config = make_config(0, dtype, bits=32) | {"gradient_clipping": clipping}
    if dtype == "fp16":
        config["fp16"]["initial_scale_power"] = 10
    engine = start(config)
    train(engine, range(1))
    return torch.cat([each["exp_avg"].flatten() for each in engine.basic_optimizer.state.values()])


def scaled_as_in_float32(clipping):
    wide, narrow = (first_moments(dtype, clipping) for dtype in ("fp32", "fp16"))
    assert (narrow - wide).norm() < 0.01 * wide.norm()


@pytest.mark.parametrize("clipping", [0.0, 0.05])
def test_fp16_without_zero_gets_float32s_gradients(ranks, clipping):
    ranks(2).run(scaled_as_in_float32, clipping)


def test_fp16_without_zero_on_gpus(gpu_ranks):
    gpu_ranks().run(scaled_as_in_float32, 0.05)


def other_ways_in():
    class Subclass(dsquant.AdamW):
        pass

    config = make_config(2, offload=True, name=None)
    lower_case = make_config(2, offload=True, lr="3e-3", bits="4", betas=[0.9, 0.999])
    lower_case["optimizer"]["type"] = "dsquantadamw"
    engines = [
        start(config, optimizer=lambda params: dsquant.AdamW(params, lr=0.003, bits=4)),
        start(config, functools.partial(Subclass, lr=0.003, bits=4)),
        start(lower_case),
    ]
    for engine in engines:
        train(engine, range(3))
        assert dsquant.memory_report(engine).bytes_per_parameter < 1.3
        assert_identical(weights(engine), weights(engines[0]))
    for engine in engines:
        engine.destroy()


def test_factories_subclasses_and_loosely_typed_json_work_alike(ranks):
    ranks(2).run(other_ways_in)


def get_and_set(config, folder):
    from deepspeed.utils import safe_get_full_optimizer_state as get
    from deepspeed.utils import safe_set_full_optimizer_state as put

    engine = start(config)
    train(engine, range(2))
    engine.save_checkpoint(folder)
    resumed = start(config)
    resumed.load_checkpoint(folder)
    for name in ("exp_avg", "exp_avg_sq", "exp_avg_slow"):
        for ours, theirs in zip(
            resumed.module.parameters(), engine.module.parameters(), strict=True
        ):
            assert get(ours, name).any()
            assert torch.equal(get(ours, name), get(theirs, name))

    resumed.basic_optimizer.param_groups[0]["bits"] = 8  # the next step replaces the moments
    train(resumed, [2])
    for running in (engine, resumed):
        # The second matrix starts inside a block, and ends on another rank.
        param, neighbour = running.module[2].weight, running.module[0].weight
        spared = get(neighbour, "exp_avg_sq")
        value = torch.linspace(1, 2, 97 * 131).view(97, 131)
        shape = get(param, "exp_avg_sq").shape
        if running.zero_optimization_stage() == 3:
            # DeepSpeed's own setter needs a size that the ranks divide.
            from deepspeed.utils import (
                safe_get_local_optimizer_state,
                safe_set_local_optimizer_state,
            )

            size = safe_get_local_optimizer_state(param, "exp_avg_sq").numel()
            padded = torch.cat([value.flatten(), torch.ones(size)])
            safe_set_local_optimizer_state(
                param, padded[dist.get_rank() * size :][:size], "exp_avg_sq"
            )
        else:
            put(param, value, "exp_avg_sq")
        assert shape == value.shape
        assert (get(param, "exp_avg_sq") / value - 1).abs().median() < 0.01
        assert (get(neighbour, "exp_avg_sq") != spared).sum() < 256
        train(running, [3])
        assert (get(param, "exp_avg_sq") / value).median().item() == pytest.approx(0.999, abs=0.01)


@pytest.mark.parametrize(
    ("stage", "dtype", "offload"),
    [
        (1, "fp32", False),
        (1, "bf16, fp32 sums", False),
        (2, "bf16", True),
        (3, "bf16", False),
        (3, "fp32", True),
    ],
)
@pytest.mark.sampled
def test_safe_get_and_set_reach_the_live_state(ranks, tmp_path, stage, dtype, offload):
    skip_if_refused(stage, dtype, offload)
    config = make_config(stage, dtype, offload, "AdEMAMix", bits=4)
    ranks(2).run(get_and_set, config, str(tmp_path))


def set_full(stage):
    from deepspeed.utils import safe_get_full_optimizer_state, safe_set_full_optimizer_state

    model = torch.nn.Sequential(torch.nn.Linear(101, 130), torch.nn.Linear(130, 53))
    engine = start(make_config(stage), model=model)
    train(engine, range(2))
    value = torch.linspace(-1, 1, 53 * 130).view(53, 130)
    safe_set_full_optimizer_state(model[1].weight, value, "exp_avg")
    torch.testing.assert_close(
        safe_get_full_optimizer_state(model[1].weight, "exp_avg"), value, atol=0.02, rtol=0
    )


@pytest.mark.parametrize("stage", [2, 3])
def test_safe_set_full_optimizer_state(ranks, stage):
    ranks(2).run(set_full, stage)


def train_and_save(config, folder):
    engine = start(config)
    train(engine, range(3))
    engine.save_checkpoint(folder)
    return weights(engine)


@pytest.mark.exhaustive
@pytest.mark.parametrize("stage", [2, 3])
def test_zero_to_fp32_needs_no_dsquant(ranks, tmp_path, stage):
    expected = ranks(2).run(train_and_save, make_config(stage, "bf16", bits=4), str(tmp_path))[0]
    assert not any(b"dsquant." in file.read_bytes() for file in tmp_path.glob("*/*optim_states.pt"))
    subprocess.run([sys.executable, "zero_to_fp32.py", ".", "out"], cwd=tmp_path, check=True)
    assert_identical(dict(torch.load(tmp_path / "out/pytorch_model.bin")), expected)


def load_newer_then_good(config, folder):
    engine = start(config)
    train(engine, range(2))
    for tag in ("good", "newer"):
        engine.save_checkpoint(folder, tag)
    losses = train(engine, range(2, 4))

    file = f"{folder}/newer/zero_pp_rank_{dist.get_rank()}_mp_rank_00_optim_states.pt"
    saved = torch.load(file, weights_only=False)
    inner = saved["optimizer_state_dict"]
    inner.get("base_optimizer_state", inner.get("optimizer_state_dict"))["state"][0]["exp_avg"][
        "version"
    ] = 99
    torch.save(saved, file)
    resumed = start(config)
    with pytest.raises(DSQuantError, match="version 99.*load a checkpoint again"):
        resumed.load_checkpoint(folder, "newer")
    resumed.load_checkpoint(folder, "good")
    assert train(resumed, range(2, 4)) == losses


@pytest.mark.parametrize("stage", [2, 3])
def test_a_failed_load_says_to_load_again_and_that_works(ranks, tmp_path, stage):
    ranks(2).run(load_newer_then_good, make_config(stage), str(tmp_path))


def offload_between_steps():
    engine, twin = start(make_config(2)), start(make_config(2))
    for step in range(3):
        assert train(engine, [step]) == train(twin, [step])
        engine.offload_states(include=["optim_states"])
        engine.reload_states()
    assert_identical(state(engine), state(twin))


def test_offload_states_and_reload_states(ranks):
    ranks(2).run(offload_between_steps)


def logged(config):
    with announcements() as lines:
        engine = start(config)
        train(engine, range(2))
    return lines, dsquant.memory_report(engine)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_one_line_gives_the_bytes_and_the_backend(ranks, stage):
    ((line,), report), (others, _) = ranks(2).run(logged, make_config(stage, bits=4))
    assert f"4-bit AdamW state takes {report.state / 1000:.2f} kB" in line
    assert f"against {report.float32_state / 1000:.2f} kB in fp32; backend: cpu" in line
    assert others == []
