"""State that dsquant swaps to NVMe is saved as any other, so it converts as any other."""

import json

import pytest

from tests.convert.support import convert
from tests.engines import deepspeed_jobs, swap_jobs
from tests.nvme import needs_nvme
from tests.support import assert_identical, floats

pytestmark = [pytest.mark.slow, needs_nvme, pytest.mark.deepspeed_versions]


def save_or_resume(config, bits, folder):
    from deepspeed.utils import safe_get_full_optimizer_state

    import dsquant.deepspeed  # noqa: F401

    engine = swap_jobs.start(config, [bits] * 3, seed=bits)
    if folder.name == "old":
        deepspeed_jobs.train(engine, [0])
        engine.save_checkpoint(folder)
    else:
        engine.load_checkpoint(folder)
    assert swap_jobs.swap_files(engine)
    moments = [
        floats(safe_get_full_optimizer_state(param, kind)).clone()
        for param in engine.module.parameters()
        for kind in ("exp_avg", "exp_avg_sq")
    ]
    return deepspeed_jobs.weights(engine), moments


def test_swapped_state_resumes_in_other_sub_groups_and_bits(ranks, tmp_path):
    old, new = (swap_jobs.make_config(tmp_path / name, dtype="fp32") for name in "ab")
    new["zero_optimization"]["sub_group_size"] *= 2
    (tmp_path / "new.json").write_text(json.dumps(new))
    saved = ranks(2).run(save_or_resume, old, 8, tmp_path / "old")[0]
    assert all(moment.any() for moment in saved[1])
    options = ("--bits", 32, "--deepspeed_config", tmp_path / "new.json")
    convert(tmp_path / "old", tmp_path / "new", *options)
    assert_identical(ranks(2).run(save_or_resume, new, 32, tmp_path / "new")[0], saved)
