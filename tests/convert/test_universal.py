import argparse

import pytest
import torch

from dsquant import DSQuantError
from tests.convert import zero_jobs
from tests.convert.support import assert_moments_close, convert
from tests.convert.zero_jobs import config
from tests.engines import deepspeed_jobs
from tests.support import assert_identical

pytestmark = pytest.mark.slow


def ds_to_universal(source, output):
    from deepspeed.checkpoint import ds_to_universal

    workers = {"num_extract_workers": 1, "num_merge_workers": 1}
    flags = {"keep_temp_folder": False, "strict": True, "inject_missing_state": False}
    folders = {"input_folder": str(source / "tag"), "output_folder": str(output / "tag")}
    ds_to_universal.main(argparse.Namespace(**folders, **workers, **flags))
    return output


def assert_resumed(resumed, saved, bits):
    assert_moments_close(resumed[0]["moments"], saved[0]["moments"], bits)
    assert_identical(resumed[0]["masters"], saved[0]["masters"])
    assert [seen["progress"] for seen in resumed] == [seen["progress"] for seen in saved]


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed_loads_an_export(ranks, tmp_path, stage):
    # Stage 3's loader knows one set of settings.
    settings = {"weight_decay": 0.0} if stage == 3 else {}
    saved = ranks(2).run(zero_jobs.save, config(5 - stage, **settings), tmp_path / "old")[0]
    new = convert(tmp_path / "old", tmp_path / "new", "--universal", "--stage", stage)
    target = {**config(stage, bits=None), "checkpoint": {"load_universal": True}}
    # After stage 3's loader PyTorch's Adam must stop, since it would miscount the steps.
    resumed = ranks(3).run(zero_jobs.resume, target, new, can_step=stage < 3)[0]
    assert_resumed(resumed, saved[: len(resumed)], 32)


@pytest.mark.parametrize(("stage", "bits"), [(2, None), (3, None), (2, 32)])
def test_what_ds_to_universal_wrote_is_imported(ranks, tmp_path, stage, bits):
    saved = ranks(2).run(zero_jobs.save, config(stage, bits=bits), tmp_path / "old")[0]
    universal = ds_to_universal(tmp_path / "old", tmp_path / "universal")
    new = convert(universal, tmp_path / "new", "--world-size", 3, "--stage", 2, "--bits", 8)
    resumed = ranks(3).run(zero_jobs.resume, config(2), new)[0]
    assert_resumed(resumed, saved, 8)
    assert_identical(resumed[0]["module"], saved[0]["module"])


def test_the_third_moment_survives_a_round_trip_or_its_loss_is_named(ranks, tmp_path):
    job = config(3, name="AdEMAMix")
    saved = ranks(2).run(zero_jobs.save, job, tmp_path / "old")[0]
    with pytest.raises(DSQuantError, match="would drop the third moment"):
        convert(tmp_path / "old", tmp_path / "universal", "--universal")
    universal = convert(tmp_path / "old", tmp_path / "universal", "--universal", "--stage", 2)
    new = convert(universal, tmp_path / "new", "--world-size", 3, "--stage", 3, "--bits", 8)
    assert_resumed(ranks(3).run(zero_jobs.resume, job, new)[0], saved, 8)

    (universal / "tag/zero/2.weight/exp_avg_slow.pt").unlink()
    with pytest.raises(DSQuantError, match=r"2.weight lacks \['exp_avg_slow'\]"):
        convert(universal, tmp_path / "other")


def test_corrections_leave_as_float32_master_weights(ranks, tmp_path, capsys):
    job = config(2, "bf16 master", bits=32, master_bits=24)
    saved = ranks(2).run(zero_jobs.save, job, tmp_path / "old")[0]
    exact = saved[0]["masters"]["2.weight"]
    assert not torch.equal(exact, exact.bfloat16().float())
    with pytest.raises((KeyError, TypeError), match="^0$|list indices"):  # it would drop them
        ds_to_universal(tmp_path / "old", tmp_path / "theirs")
    universal = convert(tmp_path / "old", tmp_path / "universal", "--universal")
    assert torch.equal(torch.load(universal / "tag/zero/2.weight/fp32.pt")["param"], exact)
    plain = convert(tmp_path / "old", tmp_path / "plain", "--optimizer", "torch")
    assert "master weights are now float32" in capsys.readouterr().out
    new = convert(plain, tmp_path / "new", "--world-size", 3)
    assert_resumed(ranks(3).run(zero_jobs.resume, config(2, "bf16", bits=None), new)[0], saved, 32)

    path = tmp_path / "old/tag/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"
    content = torch.load(path, weights_only=False)
    content["optimizer_state_dict"]["base_optimizer_state"]["state"]["dsquant-0"].popitem()
    torch.save(content, path)
    with pytest.raises(DSQuantError, match="master_correction of .*rank_1.* is missing"):
        convert(tmp_path / "old", tmp_path / "other")


def test_sgd_is_exported_for_stage_2_alone(ranks, tmp_path):
    saved = ranks(2).run(zero_jobs.save, config(3, name="SGD"), tmp_path / "old")[0]
    with pytest.raises(DSQuantError, match="knows no SGD"):
        convert(tmp_path / "old", tmp_path / "new", "--universal")
    new = convert(tmp_path / "old", tmp_path / "new", "--universal", "--stage", 2)
    target = {**config(2, name="SGD", bits=None), "checkpoint": {"load_universal": True}}
    assert_resumed(ranks(2).run(zero_jobs.resume, target, new)[0], saved, 32)


def test_an_export_whose_groups_stage_3_would_merge_is_refused(ranks, tmp_path):
    ranks(2).run(zero_jobs.save, config(3), tmp_path / "old")
    with pytest.raises(DSQuantError, match=r"the first one's \['weight_decay'\]"):
        convert(tmp_path / "old", tmp_path / "new", "--universal")


def test_an_import_that_ds_to_universal_mixed_up_is_refused(ranks, tmp_path):
    job = config(2, bits=None, zero={"round_robin_gradients": True})
    saved = ranks(2).run(zero_jobs.save, job, tmp_path / "old")[0]
    universal = ds_to_universal(tmp_path / "old", tmp_path / "universal")
    weight = torch.load(universal / "tag/zero/2.weight/fp32.pt", weights_only=False)["param"]
    assert not torch.equal(weight, saved[0]["module"]["2.weight"]), "DeepSpeed has fixed this"
    with pytest.raises(DSQuantError, match="round_robin_gradients"):
        convert(universal, tmp_path / "new")


@pytest.mark.parametrize("stage", [2, 3])
def test_ds_to_universal_stops_at_quantized_state(ranks, tmp_path, stage):
    ranks(2).run(zero_jobs.save, config(stage), tmp_path / "old")
    with pytest.raises(TypeError, match="expected Tensor"):
        ds_to_universal(tmp_path / "old", tmp_path / "universal")
    assert not (tmp_path / "universal/latest_universal").exists()


def save_tiny(job, folder):
    model = torch.nn.Linear(5, 3)
    engine = deepspeed_jobs.start(job, model=model)
    engine.backward(engine(torch.ones(4, 5)).sum())
    engine.step()
    engine.save_checkpoint(folder, "tag")
    return [type(state["exp_avg_slow"]) for state in engine.basic_optimizer.state.values()]


@pytest.mark.parametrize("stage", [2, 3])
def test_ds_to_universal_stops_at_a_float32_third_moment(ranks, tmp_path, stage):
    job = config(stage, name="AdEMAMix", bits=32)
    saved = ranks(2).run(zero_jobs.save, job, tmp_path / "saved")
    assert_identical(ranks(2).run(zero_jobs.resume, job, tmp_path / "saved"), saved)
    convert(tmp_path / "saved", tmp_path / "converted", "--world-size", 3)
    kinds = ranks(2).run(save_tiny, config(stage, name="AdEMAMix"), tmp_path / "tiny")
    assert kinds == [[torch.Tensor]] * 2
    for name in ("saved", "converted", "tiny"):
        with pytest.raises((KeyError, TypeError), match="^0$|list indices"):
            ds_to_universal(tmp_path / name, tmp_path / f"{name}-universal")
        assert not (tmp_path / f"{name}-universal/latest_universal").exists()
