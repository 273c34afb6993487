"""Muon on real ranks: as one process would train, with each matrix on one rank, and resuming."""

import functools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as sharded
from torch.distributed.tensor import DTensor, distribute_tensor

import dsquant
from dsquant.optim.matrices import schedule
from tests.engines import deepspeed_jobs, fsdp_jobs
from tests.muon import jobs
from tests.nvme import needs_nvme
from tests.support import assert_identical, deepspeed_has, exhaustive, floats, from_deepspeed

pytestmark = pytest.mark.slow
STEPS = 3
unsharded = functools.cache(jobs.unsharded)


def assert_as_unsharded(results, tolerance=0.004, names=None, **options):
    """Each result is a rank's weights, and what it orthogonalized."""
    for weights, _ in results:
        assert_identical(weights, results[0][0])
    assert jobs.error(results[0][0], unsharded(len(results), STEPS, **options), names) < tolerance
    assert sorted(shape for _, shapes in results for shape in shapes) == sorted(
        jobs.MATRICES * STEPS
    )
    assert all(shapes for _, shapes in results)


def test_the_comparisons_would_notice_a_lack_of_clipping():
    assert jobs.error(unsharded(2, STEPS, clip=1e9), unsharded(2, STEPS)) > 0.2


def under_pytorch(kind):
    model, optimizer = jobs.wrapped(kind, bits=32)
    with jobs.orthogonalized() as shapes:
        jobs.train(model, optimizer, range(STEPS))
    return jobs.weights(model), shapes


@pytest.mark.torch_versions
@pytest.mark.parametrize(
    ("kind", "count"), [("ddp", 2), ("fsdp2", 2), ("hsdp", 4), exhaustive("offload", 3)]
)
def test_pytorchs_wrappers_train_as_one_process(ranks, kind, count):
    assert_as_unsharded(ranks(count).run(under_pytorch, kind))


def fed(kind, bits, bucket):
    """Steps on gradients that are the same at every world size."""
    if kind:
        model, optimizer = jobs.wrapped(kind, bits=bits)
    else:
        optimizer = dsquant.Muon((model := jobs.Model()).parameters(), bits=bits, **jobs.SETTINGS)
    schedule.plan.cache_clear()
    with mock.patch.object(schedule, "BUCKET_ELEMENTS", bucket):
        fsdp_jobs.feed(model, optimizer, range(STEPS))
    schedule.plan.cache_clear()
    found = fsdp_jobs.gathered(model, optimizer)
    momentum = optimizer.state[dict(model.named_parameters()).popitem()[1]]["exp_avg"]
    assert isinstance(momentum, DTensor) == (kind in ("fsdp2", "hsdp"))
    return found


@pytest.mark.parametrize(
    ("kind", "count", "bits", "bucket"),
    [
        ("fsdp2", 4, 8, 100),
        ("hsdp", 4, 8, 2**24),
        exhaustive("hsdp", 4, 32, 100),
        exhaustive("ddp", 3, 8, 100),
        exhaustive("fsdp2", 3, 8, 5000),
    ],
)
def test_neither_the_sharding_nor_the_buckets_change_a_bit(ranks, kind, count, bits, bucket):
    expected = fed(None, bits, 2**24)
    for found in ranks(count).run(fed, kind, bits, bucket):
        assert_identical(found, expected)


def resumes_by_dcp(kind, folder, steps, save_at):
    model, optimizer = jobs.wrapped(kind)
    if steps.start:
        weights, state = sharded.get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
        sharded.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    for step in steps:
        if step == save_at:
            weights, state = sharded.get_state_dict(model, optimizer)
            dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)
        fsdp_jobs.feed(model, optimizer, [step])
    return fsdp_jobs.gathered(model, optimizer)


@pytest.mark.torch_versions
def test_fsdp2_resumes_bit_for_bit_under_another_sharding(ranks, tmp_path):
    expected = ranks(2).run(resumes_by_dcp, "fsdp2", tmp_path, range(4), 2)[0]
    for kind, count in (("fsdp2", 2), ("hsdp", 4)):
        found = ranks(count).run(resumes_by_dcp, kind, tmp_path, range(2, 4), None)
        assert_identical(found, [expected] * count)


def refused_by_pytorchs_wrappers():
    for kind in ("fsdp1", "fsdp1 orig"):
        with pytest.raises(dsquant.DSQuantError, match="FSDP1 flattens them. Use FSDP2"):
            dsquant.Muon(fsdp_jobs.wrap(kind).parameters())
    with pytest.raises(dsquant.DSQuantError, match="'up.weight' is placed as .*tensor parallelism"):
        dsquant.Muon(fsdp_jobs.wrap("tp").named_parameters())
    columns = distribute_tensor(torch.ones(8, 64), fsdp_jobs.mesh(4), [dist.tensor.Shard(1)])
    optimizer = dsquant.Muon([nn.Parameter(torch.ones(8, 64))])
    optimizer.param_groups[0]["params"] = [swapped := nn.Parameter(columns)]  # as accelerate does
    swapped.grad = columns
    with pytest.raises(dsquant.DSQuantError, match="along dimension 0"):
        optimizer.step()


def test_shardings_that_give_no_whole_rows_are_refused(ranks):
    ranks(4).run(refused_by_pytorchs_wrappers)


def under_deepspeed(config, folder=None):
    engine = jobs.start(config)
    with jobs.orthogonalized() as shapes:
        weights = jobs.train_engine(engine, range(STEPS))
    assert not engine.skipped_steps
    if folder:
        engine.save_checkpoint(folder)
        expected = jobs.train_engine(engine, range(STEPS, STEPS + 2)), deepspeed_jobs.state(engine)
        resumed = jobs.start(config)
        resumed.load_checkpoint(folder)
        found = jobs.train_engine(resumed, range(STEPS, STEPS + 2)), deepspeed_jobs.state(resumed)
        assert_identical(found, expected)
    return weights, shapes


@pytest.mark.deepspeed_versions
@pytest.mark.parametrize(
    ("stage", "count", "offload", "zero"),
    [
        (0, 2, False, {}),
        (2, 2, True, {"round_robin_gradients": True}),
        (3, 2, False, {}),
        exhaustive(1, 3, False, {}),
        exhaustive(2, 4, False, {}),
        exhaustive(3, 3, True, {}),
        pytest.param(
            *(2, 3, False, {"parameter_alignment": True}),
            marks=[pytest.mark.exhaustive, from_deepspeed("0.20.3")],
        ),
    ],
)
def test_zero_trains_as_one_process(ranks, stage, count, offload, zero):
    config = jobs.make_config(stage, offload=offload, bits=32)
    config["zero_optimization"].update(zero, sub_group_size=10**9)
    assert_as_unsharded(ranks(count).run(under_deepspeed, config))


@pytest.mark.sampled
@pytest.mark.deepspeed_versions
@pytest.mark.parametrize(
    ("stage", "dtype", "offload"),
    [
        (0, "bf16", False),
        (0, "fp16", False),
        (1, "fp16", False),
        (1, "bf16, fp32 sums", False),
        (2, "fp16", False),
        (2, "bf16 master", False),
        (2, "fp32", True),
        (3, "fp16", False),
        (3, "bf16", True),
        (3, "fp32", False),
    ],
)
def test_zero_scales_accumulates_and_resumes_at_8_bits(ranks, tmp_path, stage, dtype, offload):
    deepspeed_jobs.skip_if_refused(stage, dtype, offload)
    options = {"master_bits": 32} if dtype == "bf16 master" else {}
    config = jobs.make_config(stage, dtype, offload, **options)
    results = ranks(2).run(under_deepspeed, config, tmp_path)
    # In 16 bits, AdamW's weights move by little more than their own rounding.
    names = None if dtype == "fp32" else jobs.HIDDEN
    assert_as_unsharded(results, 0.1, names, empty_step=stage == 0)


def momentum_after_one_step(config):
    from deepspeed.utils import safe_get_full_optimizer_state

    engine = jobs.start(config)
    jobs.train_engine(engine, range(1))
    return floats(safe_get_full_optimizer_state(engine.module.up.weight, "momentum_buffer"))


@pytest.mark.parametrize("stage", [2, exhaustive(3)])
def test_the_momentum_averages_the_unscaled_and_clipped_gradient(ranks, stage):
    """The weights cannot show this, since orthogonalizing undoes a wrong constant factor."""
    model = jobs.Model()
    for micro_step, rank in ((0, 0), (0, 1), (1, 0), (1, 1)):
        (jobs.loss_of(model, 0, micro_step, rank) / 4).backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), jobs.CLIP) > 2 * jobs.CLIP
    found = ranks(2).run(momentum_after_one_step, jobs.make_config(stage, "fp16", bits=32))[0]
    expected = 0.05 * model.up.weight.grad
    assert (found - expected).norm() < 0.01 * expected.norm()


@needs_nvme
@pytest.mark.exhaustive
def test_the_momentum_may_be_on_nvme(ranks, tmp_path):
    config = jobs.make_config(3, offload=True)
    in_memory = ranks(2).run(swapped_job, config)
    config["zero_optimization"]["offload_optimizer"] = {
        "device": "nvme",
        "nvme_path": str(tmp_path),
    }
    on_nvme = ranks(2).run(swapped_job, config)
    assert on_nvme[0][1] > in_memory[0][1] == 0
    assert_identical(on_nvme[0][0], in_memory[0][0])


def swapped_job(config):
    model = nn.Sequential(nn.Linear(16, 40_000), nn.Tanh(), nn.Linear(40_000, 16))
    engine = jobs.start(config, model)
    for _ in range(3 * jobs.MICRO_STEPS):
        engine.backward(engine(torch.randn(4, 16) + dist.get_rank()).square().mean())
        engine.step()
    return deepspeed_jobs.weights(engine), dsquant.memory_report(engine).swapped


def replaced_by_the_block(source):
    from deepspeed.runtime.zero.muon.muon_optimizer import MuonWithAuxAdam

    model, config = jobs.Model(), jobs.make_config(2) | {"dsquant": {"optimizer": {"bits": 32}}}
    del config["optimizer"]
    named = dict(model.named_parameters())
    hidden, client = [named.pop(name) for name in jobs.HIDDEN], None
    if source == "config":
        settings = {"muon_lr": 0.02, "adam_lr": 0.003, "weight_decay": 0.1, "eps": 1e-8}
        config["optimizer"] = {"type": "Muon", "params": settings}
    else:
        for param in hidden:
            param.use_muon = True
        others = {"params": list(named.values()), "use_muon": False, "lr": 0.003, "eps": 1e-8}
        groups = [{"params": hidden, "use_muon": True}, others]
        client = MuonWithAuxAdam([{**group, "weight_decay": 0.1} for group in groups])
    with warnings.catch_warnings(record=True, action="always") as caught:
        engine = jobs.start(config, model, optimizer=client)
    assert sum("Steps will be larger" in str(each.message) for each in caught) == 1
    assert type(engine.basic_optimizer) is dsquant.Muon
    with jobs.orthogonalized() as shapes:
        return jobs.train_engine(engine, range(STEPS)), shapes


@pytest.mark.deepspeed_versions
@pytest.mark.parametrize("source", ["config", "instance"])
def test_the_block_replaces_deepspeeds_muon(ranks, source):
    assert_as_unsharded(ranks(2).run(replaced_by_the_block, source))


def made_under_zero_init():
    import deepspeed

    config = jobs.make_config(3)
    settings = config.pop("optimizer")["params"]
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = jobs.Model()
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        model.load_state_dict(jobs.Model().state_dict())
    engine = jobs.start(
        config, model, optimizer=dsquant.Muon(model.parameters(), bits=32, **settings)
    )
    with jobs.orthogonalized() as shapes:
        return jobs.train_engine(engine, range(STEPS)), shapes


def test_parameters_that_zero_init_has_emptied_are_still_matrices(ranks):
    assert_as_unsharded(ranks(2).run(made_under_zero_init))


def refused_by_deepspeed():
    from deepspeed.runtime.lr_schedules import WarmupLR
    from deepspeed.runtime.zero.muon.muon_optimizer import MuonWithAuxAdam

    def refused(words, config, model=None, **arguments):
        with pytest.raises(dsquant.DSQuantError, match=words):
            jobs.start(config, model, **arguments)

    config = jobs.make_config(2)
    refused(
        "torch_autocast in float16",
        config | {"torch_autocast": {"enabled": True, "dtype": "float16"}},
    )
    one_peak = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.02}}
    refused("AdamW's 0.003, but the scheduler WarmupLR", config | {"scheduler": one_peak})
    scheduler = functools.partial(WarmupLR, warmup_max_lr=0.02)
    refused("but the scheduler WarmupLR", config, lr_scheduler=scheduler)
    one_peak["params"]["warmup_max_lr"] = [0.02, 0.003]
    jobs.start(config | {"scheduler": one_peak})
    stock = {"type": "Muon", "params": {"adam_w_mode": False}}
    refused("adam_w_mode", config | {"optimizer": stock, "dsquant": {"optimizer": {}}})

    model = jobs.Model().requires_grad_(False)
    model.experts.requires_grad_(True)
    without = {key: value for key, value in config.items() if key != "optimizer"}
    refused("group 1 is frozen", without, model, optimizer=dsquant.Muon(model.parameters()))
    assert len(jobs.start(config, model).basic_optimizer.param_groups) == 1

    if deepspeed_has("0.20.3"):
        model = jobs.Model()
        groups = [{"params": list(model.parameters()), "use_muon": False}]
        theirs = MuonWithAuxAdam(groups, adam_optimizer=torch.optim.Adamax)
        refused("has Adamax", without | {"dsquant": {"optimizer": {}}}, model, optimizer=theirs)


def test_set_ups_that_muon_cannot_serve_are_refused(ranks):
    ranks(2).run(refused_by_deepspeed)
