"""The checks before a load, and `dsquant convert`, under each parallelism."""

import dataclasses
import os
import shutil

import pytest
import torch
import torch.distributed as dist

from dsquant import DSQuantError
from tests.convert.support import convert
from tests.parallel.jobs import AutoEP, AutoTP, DualPipeV, Megatron, MoELayers, Pipeline, Ulysses
from tests.support import assert_identical, from_deepspeed

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]
SINCE_19, SINCE_20 = from_deepspeed("0.19.6"), from_deepspeed("0.20.3")


def saved(job, folder):
    job.train(engine := job.start(), range(2))
    engine.save_checkpoint(folder, "tag")
    return job.weights(engine)


def refused(job, folder, message):
    before = job.weights(engine := job.start())
    with pytest.raises(DSQuantError, match=message):
        engine.load_checkpoint(folder)
    assert_identical(job.weights(engine), before)


def loaded(job, folder, **options):
    (engine := job.start()).load_checkpoint(folder, **options)
    return job.weights(engine)


@pytest.mark.deepspeed_versions
@pytest.mark.parametrize(
    ("job", "file", "name"),
    [
        (Megatron(), "zero_pp_rank_0_mp_rank_01_optim_states.pt", "tensor or pipeline"),
        (AutoTP(), "mp_rank_01_model_states.pt", "tensor or pipeline"),
        (Pipeline(), "layer_05-model_states.pt", "pipeline"),
        pytest.param(DualPipeV(), "layer_05-model_states.pt", "pipeline", marks=SINCE_20),
        (MoELayers(), "layer_0_expert_3_mp_rank_00_model_states.pt", "mixtures"),
        pytest.param(
            AutoEP(),
            "layer_0_expert_3_mp_rank_00_model_states.pt",
            "mixtures",
            marks=SINCE_19,
        ),
        pytest.param(
            AutoEP(3),
            "zero_pp_rank_1_mp_rank_00_optim_states.pt",
            "mixtures",
            marks=SINCE_20,
        ),
    ],
    ids=str,
)
def test_convert_refuses_by_name_and_one_ranks_bad_file_stops_all(
    parallel_ranks, tmp_path, job, file, name
):
    folder, pool = tmp_path / "saved", parallel_ranks(2)
    pool.run(saved, job, folder)
    with pytest.raises(DSQuantError, match=f"checkpoints of {name} .* are not converted"):
        convert(folder, tmp_path / "converted", "--bits", 4)
    os.truncate(folder / "tag" / file, 1000)
    pool.run(refused, job, folder, f"{file}.* Nothing was loaded")
    (folder / "tag" / file).unlink()
    pool.run(refused, job, folder, f"{file} is missing")


def test_another_shards_file_and_another_saves_are_refused(parallel_ranks, tmp_path):
    job, pool, name = (
        Megatron(),
        parallel_ranks(2),
        "tag/zero_pp_rank_0_mp_rank_0{}_optim_states.pt",
    )
    for folder in ("first", "second"):
        pool.run(saved, job, tmp_path / folder)
    shutil.copy(tmp_path / "second" / name.format(1), tmp_path / "first" / name.format(1))
    pool.run(refused, job, tmp_path / "first", "is of another save")
    shutil.copy(tmp_path / "second" / name.format(0), tmp_path / "second" / name.format(1))
    pool.run(refused, job, tmp_path / "second", "holds what rank 0 saved")


def test_the_experts_state_of_another_save_is_refused(parallel_ranks, tmp_path):
    job, pool, name = MoELayers(0), parallel_ranks(2), "tag/expp_rank_1_mp_rank_00_optim_states.pt"
    for folder in ("first", "second"):
        pool.run(saved, job, tmp_path / folder)
    shutil.copy(tmp_path / "second" / name, tmp_path / "first" / name)
    pool.run(refused, job, tmp_path / "first", "is of another save")


@pytest.mark.parametrize(
    ("job", "sizes", "message"),
    [
        (AutoTP(), (2, 1), "model on 2 tensor- or pipeline-parallel rank.*this run on 1"),
        (AutoTP(0), (1, 2), "model on 1 tensor- or pipeline-parallel rank.*this run on 2"),
        (Pipeline(), (2, 1), "model on 2 tensor- or pipeline-parallel rank"),
        (MoELayers(), (2, 1), "has other experts on this rank"),
    ],
    ids=str,
)
def test_another_degree_of_parallelism_is_refused(parallel_ranks, tmp_path, job, sizes, message):
    before, after = (dataclasses.replace(job, size=size) for size in sizes)
    parallel_ranks(2).run(saved, before, tmp_path)
    parallel_ranks(2).run(refused, after, tmp_path, message)


def test_experts_of_the_same_shapes_on_other_ranks_are_refused(parallel_ranks, tmp_path):
    parallel_ranks(4).run(saved, MoELayers(), tmp_path)
    job = MoELayers(config={"use_data_before_expert_parallelism": True})
    parallel_ranks(4).run(refused, job, tmp_path, "has other experts on this rank")


def test_a_pipelines_weights_load_into_another_number_of_stages(parallel_ranks, tmp_path):
    first, last = parallel_ranks(2).run(saved, Pipeline(), tmp_path)
    found, _ = parallel_ranks(2).run(loaded, Pipeline(size=1), tmp_path, load_module_only=True)
    names = [name for name in first | last if "shift" not in name]
    assert_identical([found[name] for name in names], [(first | last)[name] for name in names])


def test_deepspeeds_own_checkpoint_of_shards_gives_only_its_weights(parallel_ranks, tmp_path):
    pool = parallel_ranks(2)
    expected = pool.run(saved, AutoTP(bits=None), tmp_path)
    pool.run(refused, AutoTP(), tmp_path, "saved without dsquant.*load_module_only=True")
    assert_identical(pool.run(loaded, AutoTP(), tmp_path, load_module_only=True), expected)


def continued(job, folder):
    with pytest.warns(UserWarning, match="converting 32-bit optimizer state to 8 bits"):
        (engine := job.start()).load_checkpoint(folder)
    dist.barrier()
    return job.train(engine, range(2, 5))


def whole(job):
    return job.train(job.start(), range(5))[2:]


def test_deepspeeds_own_checkpoint_of_experts_is_continued(parallel_ranks, tmp_path):
    pool = parallel_ranks(2)
    pool.run(saved, MoELayers(bits=None), tmp_path)
    expected = pool.run(whole, MoELayers(bits=None))
    torch.testing.assert_close(
        pool.run(continued, MoELayers(), tmp_path), expected, rtol=0, atol=1e-3
    )


@SINCE_19
def test_a_checkpoint_of_ulysses_converts_like_any_other(parallel_ranks, tmp_path):
    expected, _ = parallel_ranks(2).run(saved, Ulysses(2), tmp_path / "saved")
    folder = convert(tmp_path / "saved", tmp_path / "converted", "--world-size", 1)
    (found,) = parallel_ranks(1).run(loaded, Ulysses(2, size=1), folder)
    assert_identical(found, expected)
