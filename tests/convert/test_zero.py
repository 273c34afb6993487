import json
import os
import shutil

import pytest
import torch

from dsquant import DSQuantError
from tests.convert import zero_jobs
from tests.convert.support import (
    STRAYING,
    LeavesAMark,
    announced_size,
    assert_moments_close,
    convert,
    flip_a_bit,
    size_of,
)
from tests.convert.zero_jobs import config
from tests.support import assert_identical, deepspeed_has

pytestmark = [pytest.mark.slow, pytest.mark.deepspeed_versions]

ALIGNED = {"parameter_alignment": True}
BF16_OPTIMIZER = "bf16, fp32 sums"
LION = {"dtype": "bf16 master", "name": "Lion", "master_bits": 32}
CASES = {
    "2 to 3 ranks": (2, config(2), 3, config(2)),
    "stage 2 to 3": (2, config(2, "bf16"), 3, config(3, "bf16")),
    "stage 3 to 1": (3, config(3, "bf16", bits=4), 2, config(1, "bf16", bits=4)),
    "stage 1 to 3, fp16": (2, config(1, "fp16"), 2, config(3, "fp16")),
    "AdEMAMix": (3, config(3, name="AdEMAMix"), 2, config(3, name="AdEMAMix", bits=4)),
    "AdEMAMix to 32": (2, config(2, name="AdEMAMix"), 3, config(2, name="AdEMAMix", bits=32)),
    "amsgrad": (2, config(2, amsgrad=True), 3, config(3, amsgrad=True, bits=4)),
    "from BF16_Optimizer": (3, config(1, BF16_OPTIMIZER), 2, config(3, "bf16")),
    "to BF16_Optimizer": (2, config(3, "bf16"), 3, config(1, BF16_OPTIMIZER, zero=ALIGNED)),
    "bf16 master": (2, config(2, "bf16 master"), 3, config(3, "bf16 master")),
    "aligned, offload": (2, config(2, zero=ALIGNED), 3, config(2, offload=True, zero=ALIGNED)),
    "adopt": (2, config(2, bits=None), 3, config(3, bits=8)),
    "leave": (3, config(3, bits=4), 2, config(2, bits=None)),
    "Lion, 32-bit masters": (2, config(2, **LION), 3, config(3, **LION, bits=4)),
    "adopt SGD": (2, config(2, name="SGD", bits=None), 2, config(3, name="SGD")),
    "plain": (2, config(3, bits=None), 3, config(3, bits=None)),
}


def convert_for(target, world_size, source, folder):
    bits = target["optimizer"]["params"].get("bits")
    (folder / "target.json").write_text(json.dumps(target))
    options = ("--bits", bits) if bits else ("--optimizer", "torch")
    options += ("--world-size", world_size, "--deepspeed_config", folder / "target.json")
    return convert(source, folder / "new", *options), bits or 32


def assert_same_course(resumed, saved, bits):
    """Two more steps move the weights as they moved the saved job's."""
    moves = [
        torch.cat(
            [(later["module"][k] - now["module"][k]).float().flatten() for k in now["module"]]
        )
        for now, later in (resumed, saved)
    ]
    assert (moves[0] - moves[1]).norm() < STRAYING[bits] * moves[1].norm()


@pytest.mark.sampled
@pytest.mark.parametrize("case", CASES)
def test_a_plain_load_resumes_with_all_that_was_saved(ranks, tmp_path, capsys, case):
    before, source, after, target = CASES[case]
    if "parameter_alignment" in str(CASES[case]) and not deepspeed_has("0.20.3"):
        pytest.skip("this DeepSpeed has no parameter_alignment")
    if "BF16_Optimizer" in case and not deepspeed_has("0.19.6"):
        pytest.skip("this DeepSpeed never uses BF16_Optimizer")
    steps = 12 if "fp16" in case else 6
    saved = ranks(before).run(zero_jobs.save, source, tmp_path / "old", steps)[0]
    new, bits = convert_for(target, after, tmp_path / "old", tmp_path)
    resumed = ranks(after).run(zero_jobs.resume, target, new)[0]

    assert_moments_close(resumed[0]["moments"], saved[0]["moments"], bits)
    for part in ("module", "masters", "progress"):
        assert_identical(resumed[0][part], saved[0][part])
    assert resumed[1]["progress"] == saved[1]["progress"]
    if "bf16" not in source:  # whose weights move by less than their own rounding
        assert_same_course(resumed, saved, min(bits, source["optimizer"]["params"].get("bits", 32)))
    if "fp16" in case:
        assert 1 < saved[0]["progress"]["loss scale"] < 2**24
    assert 0 <= announced_size(capsys) - size_of(new) < 150_000


@pytest.mark.skipif(
    "DSQUANT_TEST_CPU_ADAM" not in os.environ,
    reason="DeepSpeed takes minutes to build its Adam; set DSQUANT_TEST_CPU_ADAM=1",
)
def test_a_job_with_deepspeeds_adam_adopts_dsquant_and_leaves_it(ranks, tmp_path):
    theirs = config(2, offload=True, bits=None)
    del theirs["optimizer"]["params"]["torch_adam"]
    saved = ranks(2).run(zero_jobs.save, theirs, tmp_path / "old")[0]
    ours = convert(tmp_path / "old", tmp_path / "ours", "--bits", 8)
    back = convert(ours, tmp_path / "back", "--optimizer", "torch")
    universal = convert(ours, tmp_path / "universal", "--universal")
    importing = {**theirs, "checkpoint": {"load_universal": True}}
    for target, folder in ((config(2), ours), (theirs, back), (importing, universal)):
        resumed = ranks(2).run(zero_jobs.resume, target, folder)[0]
        assert_moments_close(resumed[0]["moments"], saved[0]["moments"], 8)
        assert resumed[1]["progress"] == saved[1]["progress"]
        if folder != universal:  # whose loader leaves the frozen layer as it was made
            assert_same_course(resumed, saved, 8)


def test_round_robin_partitions_are_undone_and_redone(ranks, tmp_path):
    """DeepSpeed's accessors mix up such partitions, so the oracle is a job without them."""
    plain, dealt = config(2, bits=32), config(2, bits=32, zero={"round_robin_gradients": True})
    expected = ranks(2).run(zero_jobs.save, plain, tmp_path / "plain")[0]
    ranks(2).run(zero_jobs.save, dealt, tmp_path / "old")
    three = convert(tmp_path / "old", tmp_path / "three", "--world-size", 3)
    later = ranks(3).run(zero_jobs.resume, dealt, three)[0][1]
    torch.testing.assert_close(later["module"], expected[1]["module"])
    now = ranks(2).run(zero_jobs.resume, plain, convert_for(plain, 2, three, tmp_path)[0])[0][0]
    torch.testing.assert_close(now["moments"], expected[0]["moments"], rtol=1e-3, atol=1e-8)


def test_a_checkpoint_from_before_the_first_step(ranks, tmp_path):
    saved = ranks(2).run(zero_jobs.save, config(2), tmp_path / "old", 0)[0]
    new, _ = convert_for(config(3), 3, tmp_path / "old", tmp_path)
    resumed = ranks(3).run(zero_jobs.resume, config(3), new)[0]
    assert_identical(resumed[0]["masters"], saved[0]["masters"])
    assert resumed[1]["progress"]["steps"] == [2]


def test_packed_weights_move_between_all_stages(ranks, tmp_path, capsys):
    def run(stage, count, source):
        job, folder = config(stage, "bf16"), tmp_path / f"stage {stage}"
        shutil.rmtree(tmp_path / "new", ignore_errors=True)
        new = source and convert_for(job, count, tmp_path / source, tmp_path)[0]
        return ranks(count).run(zero_jobs.pass_on_packed_weights, job, new, folder)

    expected = run(2, 2, None)[0]
    assert expected.isfinite().all()
    for stage, count, source in [(3, 3, "stage 2"), (1, 2, "stage 3"), (2, 3, "stage 1")]:
        assert_identical(run(stage, count, source), [expected] * count)
    with pytest.raises(DSQuantError, match="lacks the flat form of FP-Quant's 11.weight"):
        convert(tmp_path / "stage 1", tmp_path / "other", "--stage", 3)
    convert(tmp_path / "stage 1", tmp_path / "other", "--universal", "--dry-run")
    assert "restores no frozen or quantized weight" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (config(0), "saved without ZeRO"),
        (config(2, bits=None, zero={"elastic_checkpoint": True}), "with elastic_checkpoint"),
    ],
)
def test_jobs_whose_checkpoints_are_not_converted(ranks, tmp_path, job, message):
    ranks(2).run(zero_jobs.save_unobserved, job, tmp_path / "old")
    with pytest.raises(DSQuantError, match=message):
        convert(tmp_path / "old", tmp_path / "new", "--world-size", 3)


@pytest.fixture(scope="module")
def job(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero")
    ranks(2).run(zero_jobs.save, config(3), folder / "earlier", 2)
    return folder, ranks(2).run(zero_jobs.save, config(3), folder / "old")


def test_a_conversion_that_changes_nothing_resumes_bit_for_bit(ranks, job, tmp_path):
    folder, saved = job
    new = convert(folder / "old", tmp_path / "new")
    assert_identical(ranks(2).run(zero_jobs.resume, config(3), new), saved)  # noise keys too


def test_the_result_is_as_compact_as_the_state(job, tmp_path):
    old = job[0] / "old" / "tag"
    weights = sum(value.numel() for value in job[1][0][0]["masters"].values())
    size = {
        bits: size_of(convert(old, tmp_path / str(bits), "--stage", 2, "--bits", bits))
        for bits in (4, 8, 32)
    }
    assert (size[32] - size[8]) / weights == pytest.approx(6, abs=0.2)
    assert (size[8] - size[4]) / weights == pytest.approx(1, abs=0.1)


@pytest.mark.exhaustive
def test_deepspeeds_own_script_recovers_the_weights(job, tmp_path):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    for stage in (2, 3):
        new = convert(job[0] / "old", tmp_path / str(stage), "--stage", stage, "--world-size", 5)
        assert (new / "zero_to_fp32.py").is_file()
        recovered = dict(get_fp32_state_dict_from_zero_checkpoint(str(new)))
        assert_identical(recovered, job[1][0][0]["module"])


def test_a_model_file_of_another_save_is_noticed_in_stage_2(job, tmp_path):
    old, earlier = (convert(job[0] / n, tmp_path / n, "--stage", 2) for n in ("old", "earlier"))
    shutil.copy(earlier / "tag/mp_rank_00_model_states.pt", old / "tag")
    with pytest.raises(DSQuantError, match="model_states.pt is of another save"):
        convert(old, tmp_path / "new")


def test_the_new_config_is_read_as_deepspeed_reads_it(job, tmp_path, capsys):
    def plan(**zero):
        (tmp_path / "new.json").write_text(json.dumps({"zero_optimization": zero}))
        options = ("--deepspeed_config", tmp_path / "new.json", "--optimizer", "torch", "--dry-run")
        convert(job[0] / "old", tmp_path / "new", *options)
        return capsys.readouterr().out

    assert "stage 2 on 2 rank(s), plain" in plan(stage="2", round_robin_gradients="false")
    assert "sub_group_size 1000000000" in plan(stage=3, sub_group_size="auto")
    for zero, message in [
        ({"stage": 0}, "stage should be 1, 2 or 3"),
        ({"stage": 3, "sub_group_size": -1}, "sub_group_size=-1"),
        ({"stage": 3, "mics_shard_size": 2}, "with mics_shard_size"),
        ({"stage": 3, "offload_optimizer": {"device": "nvme"}}, "copy of their swap folder"),
    ]:
        with pytest.raises(DSQuantError, match=message):
            plan(**zero)


OPTIM = "zero_pp_rank_1_mp_rank_00_optim_states.pt"
MODEL = "zero_pp_rank_1_mp_rank_00_model_states.pt"


def edit(path, change):
    content = torch.load(path, weights_only=False)
    change(content)
    torch.save(content, path)


def state_in(content):
    return content["optimizer_state_dict"]["optimizer_state_dict"]["state"][0]


FAULTS = {
    f"{OPTIM} is missing": lambda tag, _: (tag / OPTIM).unlink(),
    f"{MODEL} is missing": lambda tag, _: (tag / MODEL).unlink(),
    f"{OPTIM} is truncated": lambda tag, _: (tag / OPTIM).write_bytes(
        (tag / OPTIM).read_bytes()[:-500]
    ),
    f"{MODEL} is truncated": lambda tag, _: (tag / MODEL).write_bytes(b""),
    f"{OPTIM} .*Bad CRC": lambda tag, _: flip_a_bit(tag / OPTIM),
    f"{MODEL} .*Bad CRC.*data.pkl": lambda tag, _: flip_a_bit(tag / MODEL, after=b"data.pkl"),
    f"{OPTIM} is of another save": lambda tag, earlier: shutil.copy(earlier / OPTIM, tag),
    f"{MODEL} is of another save": lambda tag, earlier: shutil.copy(earlier / MODEL, tag),
    "rank_2_mp_rank_00_optim_states.pt is of another save": lambda tag, _: shutil.copy(
        tag / OPTIM, tag / OPTIM.replace("rank_1", "rank_2")
    ),
    f"{OPTIM} is at step 9": lambda tag, _: edit(tag / OPTIM, lambda c: state_in(c).update(step=9)),
    rf"{OPTIM} lacks \['exp_avg_sq'\]": lambda tag, _: edit(
        tag / OPTIM, lambda c: state_in(c).pop("exp_avg_sq")
    ),
    f"exp_avg of partition 0 in .*{OPTIM} has shape": lambda tag, _: edit(
        tag / OPTIM, lambda c: state_in(c).update(exp_avg=torch.zeros(7))
    ),
    f"exp_avg of partition 0 in .*{OPTIM} is damaged": lambda tag, _: edit(
        tag / OPTIM, lambda c: state_in(c)["exp_avg"]["scales"].fill_(torch.nan)
    ),
    f"{MODEL} holds a shutil.copy": lambda tag, _: edit(
        tag / MODEL, lambda c: c.update(epoch=LeavesAMark(tag.parent / "mark"))
    ),
    "tensor or pipeline parallelism": lambda tag, _: (tag / "mp_rank_01_model_states.pt").touch(),
    "mixtures of experts": lambda tag, _: (tag / "layer_0_expert_1_model_states.pt").touch(),
    "of the dtypes": lambda tag, _: edit(
        tag / MODEL.replace("rank_1", "rank_0"),
        lambda c: c["module"].update({"0.bias": torch.empty(0).half()}),
    ),
    "NVMe": lambda tag, _: (tag / "offloaded_tensors").mkdir(),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_checkpoint_is_named_and_nothing_is_left(job, tmp_path, message):
    tag = shutil.copytree(job[0] / "old" / "tag", tmp_path / "tag")
    FAULTS[message](tag, job[0] / "earlier" / "tag")
    with pytest.raises(DSQuantError, match=message):
        convert(tag, tmp_path / "new", "--world-size", 3)
    assert list(tmp_path.iterdir()) == [tag]
