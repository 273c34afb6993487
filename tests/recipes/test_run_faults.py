"""NaN, a second job, and a disk that fills."""

import contextlib
import multiprocessing
import os
import re
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from dsquant import DSQuantError, cli
from dsquant.cli.train.fsdp_engine import FSDPTrainer
from dsquant.cli.train.fsdp_settings import Settings
from dsquant.cli.train.run_folder import RunFolder
from dsquant.hf import models
from dsquant.utils.locking import locked
from tests.engines.deepspeed_jobs import Network
from tests.engines.test_deepspeed_checkpoints import files_of_at_most, recording_opens
from tests.recipes.commands import metrics
from tests.recipes.test_resume_keys import FSDP, ZERO, Job, edit, step

pytestmark = pytest.mark.slow

STAGE = "zero_optimization.stage"
SKIPPING = {
    "fsdp2, unclipped": edit(FSDP, {"gradient_clipping": 0}),
    "fsdp1, bf16": edit(FSDP, {"strategy": "fsdp1", "precision": "bf16"}),
    "ddp, pure_bf16": edit(FSDP, {"strategy": "ddp", "precision": "pure_bf16"}),
    "zero0": edit(ZERO, {STAGE: 0, "gradient_accumulation_steps": 2}),
    "zero0, bf16": edit(ZERO, {STAGE: 0, "bf16.enabled": True}),
    "zero3, bf16": edit(ZERO, {STAGE: 3, "bf16.enabled": True}),
}
# These apply any gradient, as they were asked to.
APPLYING = {
    "release": edit(FSDP, {"gradient_clipping": 0, "optimizer.params.gradient_release": True}),
    "unchecked": edit(ZERO, {"bf16.enabled": True, "bf16.check_grad_overflow": False}),
}


def nan_gradients():
    """On the last rank alone, under a finite loss."""
    original = models.next_token_loss

    def loss(*args):
        value = original(*args)
        if value.requires_grad and dist.get_rank() == dist.get_world_size() - 1:
            value.register_hook(lambda gradient: gradient * torch.nan)
        return value

    return mock.patch.object(models, "next_token_loss", loss)


def held_out_loss(job):
    dist.barrier()
    return (job.output / "summary.json").read_text().split('"held_out_loss":')[1].split(",")[0]


def skips_the_step(folder, arguments, settings):
    job = Job(folder, arguments, settings)
    before = held_out_loss(job)
    with nan_gradients():
        assert job.resume({}) is None
    assert held_out_loss(job) == before
    assert [record.get("skipped") for record in metrics(job.output)] == [None, True]


@pytest.mark.sampled
@pytest.mark.parametrize("name", SKIPPING)
def test_a_step_with_nan_gradients_is_skipped(ranks, tmp_path, short, model_folder, name):
    ranks(2).run(skips_the_step, tmp_path, ("--model", model_folder, *short), SKIPPING[name])


@pytest.mark.parametrize("name", ["fsdp2, unclipped", "zero0"])
def test_it_is_skipped_on_gpus_too(gpu_ranks, tmp_path, short, model_folder, name):
    gpu_ranks().run(skips_the_step, tmp_path, ("--model", model_folder, *short), SKIPPING[name])


def saves_nothing(folder, arguments, settings):
    job = Job(folder, arguments, settings)
    with nan_gradients():
        assert "is not finite after step 2, so nothing was saved" in job.resume({})
    assert RunFolder(job.output).newest_checkpoint()[1] == 1


@pytest.mark.parametrize("name", APPLYING)
def test_weights_that_are_not_finite_are_never_saved(ranks, tmp_path, short, model_folder, name):
    ranks(2).run(saves_nothing, tmp_path, ("--model", model_folder, *short), APPLYING[name])


def fails_to_write(folder, arguments, settings):
    job = Job(folder, arguments, settings)
    with files_of_at_most(20_000, rank=1):
        message = job.resume({})
    assert "partial-2" in message
    assert re.search("cannot write .*: File too large", message), message
    dist.barrier()  # rank 0 has let go
    with locked(job.output) if dist.get_rank() == 1 else contextlib.nullcontext():
        dist.barrier()
        assert "is in use by another job" in job.resume({})
    dist.barrier()
    assert job.resume({}) is None


@pytest.mark.parametrize("settings", [FSDP, ZERO], ids=["fsdp2", "zero2"])
def test_a_failed_write_and_a_second_job_are_named(ranks, tmp_path, short, model_folder, settings):
    ranks(2).run(fails_to_write, tmp_path, ("--model", model_folder, *short), settings)


def files_of_rank_1_that_a_load_opens(folder):
    model, opened = Network(), []
    trainer = FSDPTrainer(model, [model[0]], Settings(**FSDP))
    step(trainer, 0)
    trainer.save(folder)
    with recording_opens(opened):
        trainer.load(folder)
    return sum(path.endswith("__1_0.distcp") for path in opened)


def test_no_fsdp_rank_opens_anothers_file_but_rank_0s(ranks, tmp_path):
    assert ranks(2).run(files_of_rank_1_that_a_load_opens, tmp_path) == [0, 1]


def test_a_killed_job_leaves_no_lock(tmp_path, model_folder, capsys):
    context = multiprocessing.get_context("fork")
    holds = context.Event()

    def hold():
        with locked(tmp_path):
            holds.set()
            signal.pause()

    holder = context.Process(target=hold, daemon=True)
    holder.start()
    assert holds.wait(60)
    quantize = ["quantize", "--model", str(model_folder), "--output", str(tmp_path)]
    assert cli.main(quantize) == 2
    assert f"in use by another job (process {holder.pid} on" in capsys.readouterr().err
    holder.kill()
    holder.join()
    with locked(tmp_path), pytest.raises(DSQuantError, match=f"process {os.getpid()} on"):
        locked(tmp_path).__enter__()
    assert not list(tmp_path.iterdir())
