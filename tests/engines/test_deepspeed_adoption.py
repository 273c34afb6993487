"""A "dsquant" block that quantizes the optimizer which the job has. Stock runs are the oracle."""

import argparse
import base64
import contextlib
import copy
import functools
import json
from unittest import mock

import pytest
import torch

import dsquant
from dsquant import DSQuantError
from tests.engines import swap_jobs
from tests.engines.deepspeed_jobs import (
    Network,
    announcements,
    make_config,
    start,
    state,
    train,
    weights,
)
from tests.engines.test_deepspeed_refusals import refused
from tests.nvme import needs_nvme
from tests.support import assert_identical, deepspeed_has

pytestmark = [pytest.mark.slow, pytest.mark.deepspeed_versions]


def job(stage=2, name=None, params=None, block=None, **arguments):
    config = make_config(stage, name=None, **arguments)
    config["scheduler"]["params"]["warmup_max_lr"] = 0.01
    if name:
        config["optimizer"] = {"type": name, "params": params or {}}
    return config if block is None else {**config, "dsquant": {"optimizer": block}}


def with_block(config, **block):
    return {**config, "dsquant": {"optimizer": block}}


@contextlib.contextmanager
def without_compiled_ops():
    """DeepSpeed's own classes can then be made, though not stepped. Each op takes minutes."""
    from deepspeed.ops import op_builder

    builders = ("CPUAdamBuilder", "CPULionBuilder", "FusedAdamBuilder", "FusedLionBuilder")
    with contextlib.ExitStack() as stack:
        for name in builders:
            stack.enter_context(mock.patch.object(getattr(op_builder, name), "load"))
        stack.enter_context(mock.patch("cpuinfo.get_cpu_info", dict))
        yield


def follows_stock(config, client=None, **arguments):
    config = config | {"zero_allow_untested_optimizer": True}
    stock = start(copy.deepcopy(config), client, **arguments)
    ours = start(with_block(config, bits=32), client, **arguments)
    assert isinstance(ours.basic_optimizer, dsquant.optim.base.QuantizedOptimizer)
    torch.testing.assert_close(train(ours, range(4)), train(stock, range(4)), rtol=1e-5, atol=0)
    torch.testing.assert_close(weights(ours), weights(stock), rtol=0, atol=2e-5)


HALVING = functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
TORCH = {"torch_adam": True, "eps": 1e-6}
RUNS = {
    "Adam decays as AdamW": (job(1, "Adam", {**TORCH, "weight_decay": 0.3}), {}),
    "L2": (job(2, "aDaM", {**TORCH, "weight_decay": 0.3, "adam_w_mode": False}), {}),
    "torch's default decay": (job(3, "adamw", {**TORCH, "adam_w_mode": False}), {}),
    "SGD": (job(0, "SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}), {}),
    "instance": (job(2), {"client": functools.partial(torch.optim.Adam, weight_decay=0.2)}),
    "callables": (
        job(3),
        {"optimizer": functools.partial(torch.optim.AdamW, eps=1e-6), "lr_scheduler": HALVING},
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_32_bits_follow_stock_deepspeed(ranks, name):
    config, arguments = RUNS[name]
    ranks(2).run(follows_stock, config, **arguments)


def settings(engine):
    optimizer = engine.basic_optimizer
    keys = ("initial_lr", "betas", "eps", "weight_decay")
    groups = [[group.get(key) for key in keys] for group in optimizer.param_groups]
    decoupled = optimizer.defaults.get("decoupled_weight_decay", True)
    decoupled = bool(getattr(optimizer, "adam_w_mode", decoupled))
    return groups, optimizer.defaults["lr"], decoupled, "Lion" in type(optimizer).__name__


def has_the_settings_of_deepspeeds_class(name, params, offload):
    config = job(2, name, params, offload=offload)
    with without_compiled_ops():
        stock = start(copy.deepcopy(config))  # DeepSpeed 0.18 takes keys out of it
        cls = type(stock.basic_optimizer)
        assert cls.__module__.startswith("deepspeed.ops")
        mode = {"adamw_mode" if offload else "adam_w_mode": False} if params else {}
        client = functools.partial(cls, **mode, **({"weight_decay": 0.3} if params else {}))
        passed = start(job(2, offload=offload, block={}), client)
    for ours in (start(with_block(config)), passed):
        assert settings(ours) == settings(stock)
        train(ours, [0])
        assert dsquant.memory_report(ours).codes > 0


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize(
    ("name", "params"),
    [("AdamW", {}), ("Adam", {"adam_w_mode": False, "weight_decay": 0.3}), ("LION", {})],
)
@pytest.mark.sampled
def test_the_fused_and_cpu_optimizers_keep_their_defaults_and_decay(ranks, name, params, offload):
    ranks(2).run(has_the_settings_of_deepspeeds_class, name, params, offload)


def script_keeps_its_references(folder):
    def run(config):
        model = Network()
        optimizer = torch.optim.AdamW(model.groups(), lr=0.01, eps=1e-6)
        scheduler = HALVING(optimizer)
        engine = start(config, model=model, optimizer=optimizer, lr_scheduler=scheduler)
        train(engine, [0])
        engine.save_checkpoint(folder)
        engine.load_checkpoint(folder)  # which replaces the groups
        optimizer.param_groups[0]["weight_decay"] = 3.0
        train(engine, [1, 2])
        assert optimizer is engine.basic_optimizer
        assert optimizer.param_groups[1]["lr"] == engine.get_lr()[1] == 0.01 / 8
        return weights(engine)

    torch.testing.assert_close(run(job(block={"bits": 32})), run(job()), rtol=0, atol=2e-5)


def test_a_bound_scheduler_and_the_scripts_own_reference_stay_live(ranks, tmp_path):
    ranks(2).run(script_keeps_its_references, tmp_path)


def equals_the_named_optimizer_and_resumes(folder, **arguments):
    params = {"weight_decay": 0.1, "lr": 0.003}
    config = job(name="AdamW", params=params, block={"bits": 4, "seed": 7}, **arguments)
    named = job(name="DSQuantAdamW", params={**params, "bits": 4, "seed": 7}, **arguments)
    engine = start(named)
    expected = train(engine, range(4)), weights(engine)
    engine = start(config)
    losses = train(engine, range(2))
    engine.save_checkpoint(folder)
    engine = start(config)
    engine.load_checkpoint(folder)
    assert_identical((losses + train(engine, range(2, 4)), weights(engine)), expected)


def test_with_cpu_offload_it_equals_the_named_optimizer_and_resumes(ranks, tmp_path):
    ranks(2).run(equals_the_named_optimizer_and_resumes, tmp_path, dtype="bf16", offload=True)


def swaps_and_resumes(folder):
    named = swap_jobs.make_config(folder, "plain", "fp32")
    config = with_block({**named, "optimizer": {"type": "AdamW", "params": {"weight_decay": 0.01}}})
    engine = swap_jobs.start(config)
    train(engine, [0])
    engine.save_checkpoint(folder / "saved")
    resumed = swap_jobs.start(config, seed=2)
    resumed.load_checkpoint(folder / "saved")
    assert train(resumed, [1, 2]) == train(swap_jobs.start(named), range(3))[2:]
    assert len(swap_jobs.swap_files(resumed, "*.state.swp")) == 4


@needs_nvme
def test_with_offload_to_nvme_it_equals_the_named_optimizer_and_resumes(ranks, tmp_path):
    ranks(2).run(swaps_and_resumes, tmp_path)


def resumes_what_stock_saved(folder):
    config = job(2, "AdamW", TORCH)
    stock = start(config)
    train(stock, range(3))
    stock.save_checkpoint(folder)
    ours = start(with_block(config))
    with pytest.warns(UserWarning, match="converting 32-bit optimizer state to 8 bits"):
        ours.load_checkpoint(folder)
    torch.testing.assert_close(train(ours, [3, 4]), train(stock, [3, 4]), rtol=1e-3, atol=0)


def test_the_block_can_be_added_in_the_middle_of_a_run(ranks, tmp_path):
    ranks(2).run(resumes_what_stock_saved, tmp_path)


def further_keys(name, client):
    block = {"bits": "4", "master_bits": 24, "float32": ["0"]}
    engine = start(job(3, name, block=block, dtype="bf16 master"), client)
    train(engine, [0])
    groups = engine.basic_optimizer.param_groups
    assert [(g["bits"], g["weight_decay"] > 0) for g in groups[1::2]] == [(4, False), (32, False)]
    assert [g["bits"] for g in groups[::2]] == [4, 32]
    assert len({g["lr"] for g in groups}) == 1
    assert all("master_correction" in each for each in state(engine))


@pytest.mark.parametrize(
    ("name", "client"),
    [("AdamW", None), ("DSQuantAdEMAMix", None), (None, torch.optim.AdamW), (None, dsquant.Lion)],
)
def test_master_bits_and_float32_modules(ranks, name, client):
    ranks(2).run(further_keys, name, client)


def found_however_it_is_passed(path, text):
    import deepspeed

    def bits(**arguments):
        start(job(0, "AdamW", block={}))  # for the shared set-up
        return deepspeed.initialize(model=Network(), **arguments)[0].basic_optimizer.defaults[
            "bits"
        ]

    encoded = base64.urlsafe_b64encode(text.encode()).decode()
    args = argparse.Namespace(deepspeed_config=str(path))
    assert (
        bits(config=path if deepspeed_has("0.19.6") else str(path))
        == bits(config_params=encoded)
        == bits(args=args)
        == 4
    )
    with deepspeed.zero.Init(config_dict_or_path=str(path), enabled=False):
        assert deepspeed.DeepSpeedConfig(str(path)).zero_optimization_stage == 2


def test_the_block_is_found_in_a_file_as_people_save_it(ranks, tmp_path):
    text = json.dumps(job(2, "adam", block={"bits": 4}), indent=1)
    text = text.replace("{", "{ // a comment", 1).replace("\n", "\r\n")
    (tmp_path / "ds.json").write_bytes(text.encode("utf-8-sig"))
    ranks(2).run(found_however_it_is_passed, tmp_path / "ds.json", text)


def without_an_optimizer():
    with announcements() as lines:
        engine = start(job(3, block={}))
    return engine.basic_optimizer, lines


def test_an_engine_that_does_not_train_says_so(ranks):
    (optimizer, lines), _ = ranks(2).run(without_an_optimizer)
    assert optimizer is None
    assert "no optimizer" in lines[0]


MISTAKES = {
    "optimizer 'Lamb'": job(2, "Lamb", block={}),
    "Did you mean 'AdamW'": job(2, "AdamWW", block={}),
    "differentiable=True": job(2, "Adam", {"differentiable": True}, {}),
    "bias_correction=False": job(2, "Adam", {"bias_correction": False}, {}),
    "the text 'never'": job(2, "Adam", {"adam_w_mode": "never"}, {}),
    "Did you mean 'adam_w_mode'": job(2, "Adam", {"adamw_mode": False}, {}),
    "Did you mean 'weight_decay'": job(2, "Adam", {"weightdecay": 0.1}, {}),
    "without momentum": job(2, "sgd", block={}),
    "params.bits is 4, and dsquant.optimizer.bits is 8": job(
        2, "DSQuantAdamW", {"bits": 4}, {"bits": 8}
    ),
    "dsquant.optimizer: bits=16": job(2, "AdamW", block={"bits": 16}),
    "dsquant.bits belongs inside": {**job(2, "AdamW"), "dsquant": {"bits": 8}},
    "Did you mean 'overlap_comm'": job(2, "AdamW", block={}, zero={"overlap_com": True}),
    "Did you mean 'gradient_clipping'": {**job(2, "AdamW", block={}), "gradient_cliping": 1},
    "should be an object": job(2, "AdamW", block=8),
    "elastic_checkpoint": job(2, "AdamW", block={}, zero={"elastic_checkpoint": True}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_the_cause_is_named_before_the_model_is_touched(ranks, message):
    ranks(2).run(refused, MISTAKES[message], message)


def test_a_client_that_we_cannot_replace_is_named(ranks):
    config = job(3, block={}, dtype="bf16")
    ranks(2).run(refused, config, "torch.optim.adagrad.Adagrad", client=torch.optim.Adagrad)
    ranks(2).run(refused, job(2, block={}), "RMSprop", optimizer=torch.optim.RMSprop)


def float32_under_deepspeeds_scheduler():
    from deepspeed.runtime.lr_schedules import WarmupLR

    model = Network()
    optimizer = torch.optim.AdamW(model.parameters())
    config = job(2, block={"float32": "0"})
    with pytest.raises(DSQuantError, match="scheduler would not drive"):
        start(config, model=model, optimizer=optimizer, lr_scheduler=WarmupLR(optimizer))


def test_no_group_is_added_behind_a_schedulers_back(ranks):
    ranks(2).run(float32_under_deepspeeds_scheduler)
