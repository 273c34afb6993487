"""DeepSpeed's parallelisms on two GPUs."""

import pytest

import dsquant
from tests.hf import engine_jobs
from tests.parallel import jobs
from tests.support import assert_identical, exhaustive, from_deepspeed

pytestmark = from_deepspeed("0.20.3")


@pytest.fixture(scope="module")
def pool(gpu_ranks):
    yield gpu_ranks(2)
    gpu_ranks(2).stop()  # DeepSpeed keeps topologies in globals


@pytest.mark.parametrize(
    "job",
    [
        jobs.AutoTP(2, "bf16", client=True),
        exhaustive(jobs.AutoTP(3, "bf16", offload="cpu")),
        exhaustive(jobs.Pipeline(1, "bf16, fp32 sums")),
        exhaustive(jobs.Pipeline(1, "bf16", offload="cpu")),
        exhaustive(jobs.MoELayers(2, "bf16")),
        exhaustive(jobs.AutoEP(3, "bf16")),
        exhaustive(jobs.Ulysses(3, "bf16")),
    ],
    ids=str,
)
def test_replicas_stay_identical_and_a_resume_is_exact(pool, tmp_path, job):
    runs = pool.run_script(jobs.trained_and_resumed, job, 5, tmp_path)
    losses, weights = zip(*jobs.assert_resumed_exactly(runs), strict=True)
    differ, compared = jobs.drifted(weights)
    assert (differ, compared > 0) == ([], True)
    assert losses[0][-1] < losses[0][0]


def through_trainer(job, folder, optimizer):
    import transformers

    def run(name, checkpoint=None):
        jobs.forget_topology()
        config = {
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_clipping": "auto",
            **optimizer,
        }
        config |= {"zero_optimization": {"stage": 2}, "dsquant": {"optimizer": {"bits": 8}}}
        transformers.set_seed(0)
        model = job.build(config)["model"]
        rows = [{"input_ids": row, "labels": row} for row in jobs.batch(0, 0, "cpu")[0]] * 8
        options = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "disable_tqdm": True}
        options |= {"learning_rate": 0.01, "weight_decay": 0.1, "per_device_train_batch_size": 2}
        with engine_jobs.started():
            settings = transformers.TrainingArguments(folder / name, deepspeed=config, **options)
            trainer = transformers.Trainer(model, settings, train_dataset=rows)
            trainer.train(checkpoint)
        assert dsquant.memory_report(trainer.model_wrapped).codes > 0
        return engine_jobs.losses(trainer), job.weights(trainer.model_wrapped)

    whole = run("whole")
    assert_identical(run("resumed", str(folder / "whole/checkpoint-2")), whole)
    assert whole[0][-1] < whole[0][0]
    return whole[1]


IN_CONFIG = {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto"}}


@pytest.mark.exhaustive
@pytest.mark.parametrize("optimizer", [{}, {"optimizer": IN_CONFIG}], ids=["Trainer's", "config's"])
@pytest.mark.parametrize("job", [jobs.AutoTP(), jobs.AutoEP()], ids=str)
def test_trainer(pool, tmp_path, job, optimizer):
    assert jobs.drifted(pool.run_script(through_trainer, job, tmp_path, optimizer))[0] == []
