"""Each parallelism on real ranks, against DeepSpeed with PyTorch's AdamW."""

import dataclasses
import warnings
from unittest import mock

import pytest
import torch
import transformers

import dsquant
from dsquant import DSQuantError
from tests.engines import deepspeed_jobs
from tests.nvme import needs_nvme
from tests.parallel import jobs
from tests.parallel.jobs import (
    AutoEP,
    AutoEPWithAutoTP,
    AutoTP,
    DualPipeV,
    EmbeddingAlone,
    Megatron,
    MoELayers,
    Pipeline,
    PipelineOfShards,
    Ulysses,
)
from tests.support import assert_identical, deepspeed_has, exhaustive, from_deepspeed

pytestmark = pytest.mark.slow
OLDER, SINCE_19, SINCE_20 = (
    pytest.mark.deepspeed_versions,
    from_deepspeed("0.19.6"),
    from_deepspeed("0.20.3"),
)
EXHAUSTIVE = pytest.mark.exhaustive
STEPS = 50


def case(count, job, *marks):
    return pytest.param(count, job, marks=marks, id=f"{job} on {count}")


def named(optimizer):
    return {"optimizer": {"type": f"DSQuant{optimizer}"}}


def further(count, job, *marks):
    return case(count, job, EXHAUSTIVE, *marks)


@pytest.mark.parametrize(
    ("count", "job"),
    [
        case(2, AutoTP(2, client=True), OLDER),
        further(2, Pipeline(1), OLDER),
        further(2, AutoEP(2), OLDER, SINCE_19),
        further(2, MoELayers(2), OLDER),
        further(2, Ulysses(2), OLDER),
        further(2, Megatron(3), OLDER),
        further(2, AutoTP(3), SINCE_20),
        further(2, AutoEP(3), SINCE_20),
        further(2, AutoTP(1, bits=4)),
        further(2, Pipeline(1, bits=4)),
        further(4, AutoTP(2)),
        further(4, Pipeline(1)),
        further(4, PipelineOfShards(1)),
        further(4, MoELayers(2)),
    ],
)
def test_losses_track_deepspeeds_replicas_stay_identical_and_a_resume_is_exact(
    parallel_ranks, tmp_path, count, job
):
    runs = parallel_ranks(count).run(jobs.trained_and_resumed, job, STEPS, tmp_path)
    losses, weights = zip(*jobs.assert_resumed_exactly(runs), strict=True)
    differ, compared = jobs.drifted(weights)
    assert (differ, compared > 0) == ([], True)
    stock = parallel_ranks(count).run(jobs.trained, dataclasses.replace(job, bits=None), STEPS)
    expected = [each for each, _ in stock]
    assert expected[0][-1] < expected[0][0] - 2
    gap = (torch.tensor(losses) - torch.tensor(expected)).abs().max()
    print(f"{job} on {count}: {expected[0][0]:.3f} to {expected[0][-1]:.3f}, within {gap:.4f}")
    assert gap < (0.05 if job.bits == 8 else 0.25)


@pytest.mark.parametrize(
    ("count", "job"),
    [
        further(2, AutoTP(0)),
        further(2, AutoTP(0, "bf16"), SINCE_19),
        further(2, AutoTP(1, "bf16, fp32 sums"), SINCE_19),
        further(2, AutoTP(2, "bf16 master", 4), OLDER),
        further(2, AutoTP(2, "fp16", offload="cpu")),
        further(2, AutoTP(3, "bf16 master", block={"master_bits": 24}), SINCE_20),
        further(2, AutoTP(3, "bf16", offload="cpu"), SINCE_20),
        further(2, Megatron(1, block={"float32": ["Embedding"]}), OLDER),
        further(2, Pipeline(0), OLDER, SINCE_19),
        further(2, Megatron(2, config=named("AdEMAMix"))),
        further(2, EmbeddingAlone(1, config=named("Lion"))),
        further(2, Pipeline(0, "fp16")),
        further(2, Pipeline(1, "bf16, fp32 sums", client=True), OLDER, SINCE_19),
        case(2, EmbeddingAlone(1, "bf16 master", client=True), OLDER),
        further(2, EmbeddingAlone(0, client=True)),
        further(2, Pipeline(1, "bf16", offload="cpu")),
        further(2, MoELayers(0), SINCE_19),
        further(2, MoELayers(1, "bf16, fp32 sums", client=True), SINCE_19),
        case(2, MoELayers(2, "bf16", client=True), OLDER),
        further(2, AutoEP(0, "bf16"), SINCE_19),
        further(2, AutoEP(2, "bf16", offload="cpu", client=True), SINCE_20),
        further(2, AutoEP(3, "bf16 master", client=True), SINCE_20),
        further(2, AutoEPWithAutoTP(2), SINCE_20),
        further(2, Ulysses(3, "bf16"), OLDER),
        further(3, Pipeline(1, size=3), OLDER),
        further(3, Pipeline(1, "bf16", offload="cpu", size=3)),
        further(4, Megatron(3)),
        further(4, AutoEP(3), SINCE_20),
        further(4, AutoEPWithAutoTP(3), SINCE_20),
        further(4, DualPipeV(1), SINCE_20),
        further(4, Ulysses(2)),
    ],
)
def test_other_stages_precisions_and_topologies(parallel_ranks, tmp_path, count, job):
    runs = parallel_ranks(count).run(jobs.trained_and_resumed, job, 8, tmp_path)
    losses, weights = zip(*jobs.assert_resumed_exactly(runs), strict=True)
    differ, compared = jobs.drifted(weights)
    assert (differ, compared > 0) == ([], True)
    assert losses[0][-1] < losses[0][0] - 0.1


def swapped_and_resumed(job, folder):
    runs = jobs.trained_and_resumed(job, 5, folder)
    job.train(engine := job.start(), range(1))
    assert engine.optimizer.optimizer_swapper.states
    return runs


@needs_nvme
@SINCE_20
@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [AutoTP, AutoEP])
def test_state_on_nvme_gives_what_it_does_in_memory(parallel_ranks, tmp_path, kind):
    job = kind(3, offload=tmp_path / "nvme", wide=True)
    runs = parallel_ranks(2).run(swapped_and_resumed, job, tmp_path / "saved")
    losses, weights = zip(*jobs.assert_resumed_exactly(runs), strict=True)
    assert jobs.drifted(weights)[0] == []
    assert losses[0][-1] < losses[0][0]


def without(fix, job):
    from dsquant.deepspeed.parallel import replicas

    alike = replicas.Kind(replicated=False, tied="", experts="")
    stand_ins = {
        "kinds": lambda engine: dict.fromkeys(engine.module.parameters(), alike),
        "align_noise": lambda engine, optimizer: None,
    }
    with mock.patch.object(replicas, fix, stand_ins[fix]):
        return jobs.trained(job, 4)[1]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("fix", "job"),
    [
        ("kinds", AutoTP(2)),
        ("kinds", Megatron(3)),
        ("kinds", Pipeline(1)),
        ("align_noise", EmbeddingAlone(0, client=True)),
        ("align_noise", EmbeddingAlone(1, client=True)),
    ],
    ids=str,
)
def test_the_replicas_drift_without_their_own_blocks_or_the_same_noise(parallel_ranks, fix, job):
    assert jobs.drifted(parallel_ranks(2).run(without, fix, job))[0]


def norms(job):
    engine = job.start()
    return [(job.step(engine, step), float(engine.get_global_grad_norm())) for step in range(3)]


@pytest.mark.parametrize(
    ("count", "job"),
    [
        case(2, Megatron(2, bits=32)),
        further(3, Pipeline(1, bits=32, size=3)),
        further(2, AutoTP(3, bits=32), SINCE_20),
    ],
)
def test_at_32_bits_the_losses_and_gradient_norms_are_deepspeeds(parallel_ranks, count, job):
    """Adam would hide a wrong norm. The middle stage has fewer flat tensors than the others."""
    expected = parallel_ranks(count).run(norms, dataclasses.replace(job, bits=None))
    assert expected[0][0][1] > 0.3  # so it clips
    torch.testing.assert_close(parallel_ranks(count).run(norms, job), expected, rtol=1e-5, atol=0)


def as_a_script_sees_it():
    from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
    from deepspeed.utils import safe_get_full_optimizer_state

    job = Megatron(2, client=True)
    engine = job.start()
    zero, optimizer = engine.optimizer, engine.basic_optimizer
    assert len(zero.bit16_groups) == 4
    assert zero.param_groups is optimizer.param_groups
    assert [len(group["params"]) for group in zero.param_groups] == [2, 2]
    job.train(engine, range(2))
    assert engine.get_lr() == pytest.approx([0.01 * 0.98**2] * 2)
    assert 2 < dsquant.memory_report(engine).bytes_per_parameter < 2.1
    params = list(engine.module.parameters())
    assert all(safe_get_full_optimizer_state(param, "exp_avg").any() for param in params)

    if deepspeed_has("0.19.6"):
        engine.offload_states(include=[OffloadStateTypeEnum.optim_states], pin_memory=False)
        engine.reload_states()
    optimizer.load_state_dict(optimizer.state_dict())  # which replaces the groups' dicts
    zero.param_groups = list(zero.param_groups)
    zero.param_groups[0]["lr"] = 0.0
    before = [param.detach().clone() for param in params]
    job.train(engine, [2])
    assert list(map(torch.equal, params, before)) == [param.dim() > 1 for param in params]


@OLDER
def test_a_script_keeps_its_groups_and_their_settings_reach_every_flat_tensor(parallel_ranks):
    parallel_ranks(2).run(as_a_script_sees_it)


def rates_of_a_scheduler_in_the_config():
    import deepspeed

    job = Megatron(2)
    peaks = {"warmup_num_steps": 2, "warmup_max_lr": [0.01, 0.02]}
    config = job._config() | {"scheduler": {"type": "WarmupLR", "params": peaks}}
    deepspeed.init_distributed()
    jobs.forget_topology()
    arguments = job.build(config)
    params = list(arguments["model"].parameters())
    groups = [{"params": [p for p in params if p.dim() == dims]} for dims in (1, 2)]
    engine = deepspeed.initialize(config=config, model_parameters=groups, **arguments)[0]
    job.train(engine, range(3))
    return engine.get_lr()


def test_a_scheduler_in_the_config_has_a_rate_for_each_of_the_scripts_groups(parallel_ranks):
    assert parallel_ranks(2).run(rates_of_a_scheduler_in_the_config)[0] == [0.01, 0.02]


def masters_out_and_in(job):
    from dsquant.deepspeed import fp32_state_dict, load_fp32_state_dict

    job.train(engine := job.start(), range(3))  # the rate starts at zero
    saved, expected = fp32_state_dict(engine), job.weights(engine)
    assert not any(torch.equal(value, value.bfloat16().float()) for value in saved.values())
    load_fp32_state_dict(engine := job.start(), saved)
    assert_identical(fp32_state_dict(engine), saved)
    torch.testing.assert_close(job.weights(engine), expected, rtol=2**-7, atol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [AutoTP, pytest.param(AutoEP, marks=SINCE_20)])
@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=SINCE_20)])
def test_each_rank_exports_and_imports_its_own_master_weights(parallel_ranks, kind, stage):
    job = kind(stage, "bf16 master", block={"master_bits": 32})
    parallel_ranks(2).run(masters_out_and_in, job)


class Unmarked(Megatron):
    def build(self, config):
        arguments = super().build(config)
        del arguments["model"][1].up.bias.tensor_model_parallel
        return arguments


class Unequal(Megatron):
    def build(self, config):
        arguments = super().build(config)
        arguments["model"][1].bias.data += torch.distributed.get_rank()
        return arguments


class OwnStages(Megatron):
    def build(self, config):
        return {"model": deepspeed_jobs.Network(), "mpu": jobs.grid(2, 1)}


class MultiQuery(jobs.Job):
    def build(self, config):
        sizes = {"vocab_size": jobs.VOCABULARY, "n_embd": jobs.WIDTH, "n_layer": 1, "n_head": 4}
        dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        settings = transformers.GPTBigCodeConfig(**sizes, **dropouts, tie_word_embeddings=False)
        config["tensor_parallel"] = {"autotp_size": 2}
        return {"model": transformers.GPTBigCodeForCausalLM(settings)}


def refused(job, message):
    with pytest.raises(DSQuantError, match=message):
        job.start()


@OLDER
@pytest.mark.parametrize(
    ("job", "message"),
    [
        (Unmarked(), r"1.up.bias is not marked as a shard.*\[\(53,\), \(59,\)\]"),
        (OwnStages(), "pipeline stages of the mpu's own.*Use a PipelineModule"),
        (Pipeline(0, "bf16"), "PipelineModule in bf16 and without ZeRO"),
        (Megatron(config={"torch_autocast": {"enabled": True, "dtype": "float16"}}), "may skip"),
        pytest.param(MultiQuery(), "shards the queries of .*c_attn.weight", marks=SINCE_20),
    ],
    ids=["unmarked", "own stages", "bf16 pipeline", "autocast", "multi-query"],
)
def test_what_would_drift_or_not_resume_is_refused_on_every_rank(parallel_ranks, job, message):
    parallel_ranks(2).run(refused, job, message)


@OLDER
@pytest.mark.skipif(deepspeed_has("0.20.3") or not deepspeed_has("0.19.6"), reason="only in 0.19")
def test_an_optimizer_of_experts_that_old_autoep_has_replaced_is_refused(parallel_ranks):
    parallel_ranks(2).run(refused, AutoEP(0, client=True), "experts that AutoEP has replaced")


@SINCE_20
@pytest.mark.exhaustive
def test_replicated_keys_and_values_stay_identical_in_float32(parallel_ranks):
    runs = parallel_ranks(2).run(jobs.trained, MultiQuery(block={"float32": ["c_attn"]}), 5)
    name, rows = "transformer.h.0.attn.c_attn.weight of shard", 2 * jobs.WIDTH // 4
    first, second = (weights[f"{name} {rank}"][0] for rank, (_, weights) in enumerate(runs))
    assert torch.equal(first[-rows:], second[-rows:])
    assert not torch.equal(first[:-rows], second[:-rows])


def warnings_of(job):
    with warnings.catch_warnings(record=True, action="always") as caught:
        job.start()
    return [str(each.message)[:30] for each in caught if "as shards" in str(each.message)]


@pytest.mark.parametrize(
    ("job", "expected"), [(Unequal(), ["1 parameter(s), such as 1.bias"]), exhaustive(AutoTP(), [])]
)
def test_replicas_that_differ_from_the_start_are_named(parallel_ranks, job, expected):
    assert parallel_ranks(2).run(warnings_of, job) == [expected] * 2
