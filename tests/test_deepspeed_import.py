"""Any import of dsquant is enough for DeepSpeed to read the "dsquant" block."""

import importlib
import json
import sys
from unittest import mock

import pytest
import torch
import wrapt
import yaml

from dsquant import AdamW, DSQuantError, memory_report, quantize_weights
from tests.engines import zero_weight_jobs as jobs
from tests.nvme import flip_a_bit, needs_nvme
from tests.ranks import RankPool

pytestmark = [pytest.mark.slow, pytest.mark.deepspeed_versions]

STOCK = {"train_batch_size": 2, "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**5}}
WITH_BLOCK = STOCK | {"dsquant": {"optimizer": {"bits": 8}}}


def bytes_per_parameter(initialize, config):
    sys.modules["deepspeed"].ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model = torch.nn.Linear(256, 256)
    engine = initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    engine[0].backward(engine[0](torch.randn(2, 256)).sum())
    engine[0].step()
    return round(memory_report(engine[0]).bytes_per_parameter)


def before_and_after_an_upgrade(file):
    """DeepSpeed is imported first, as an old version and then as the installed one."""
    import dsquant

    assert "deepspeed" not in sys.modules
    wrapt.importer._post_import_hooks.pop("deepspeed")
    import deepspeed
    from deepspeed import initialize

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deepspeed, "__version__", "0.16.0")
        patch.setattr(deepspeed.DeepSpeedConfig, "__init__", deepspeed.DeepSpeedConfig.__init__)
        importlib.reload(dsquant)
        assert bytes_per_parameter(initialize, STOCK) == 8
        file.write_text(json.dumps(WITH_BLOCK))
        for config in (WITH_BLOCK, str(file)):
            with pytest.raises(DSQuantError, match="and 0.16.0 is installed"):
                bytes_per_parameter(initialize, config)
        assert "dsquant.deepspeed" not in sys.modules
    importlib.reload(dsquant)
    initialize(model=torch.nn.Linear(64, 64), optimizer=AdamW, config=STOCK)  # as a factory
    assert "dsquant.deepspeed" in sys.modules
    return [bytes_per_parameter(initialize, config) for config in (STOCK, WITH_BLOCK)]


def with_dsquant_first(file):
    assert "deepspeed" not in sys.modules
    from deepspeed import initialize, zero

    def stock_with_factory(model, optimizer, config):
        return initialize(model=model, optimizer=torch.optim.AdamW, config=config)

    assert bytes_per_parameter(initialize, STOCK) == 8
    assert bytes_per_parameter(stock_with_factory, STOCK) == 8
    with pytest.raises(DSQuantError, match="Did you mean 'dsquant'"):
        bytes_per_parameter(initialize, STOCK | {"ds_quant": {}})
    assert "dsquant.deepspeed" not in sys.modules

    file.write_text(yaml.safe_dump(WITH_BLOCK))  # which DeepSpeed alone cannot read
    assert bytes_per_parameter(initialize, str(file)) == 2

    def packed():
        return quantize_weights(torch.nn.Sequential(torch.nn.Linear(64, 64)).requires_grad_(False))

    plain, jobs = torch.nn.Linear(64, 64), sys.modules["dsquant.deepspeed.jobs"]
    for ask in (
        lambda: initialize(model=plain, optimizer=AdamW(plain.parameters()), config=STOCK),
        lambda: initialize(model=packed(), config={"train_batch_size": 2}),
        lambda: zero.Init(config_dict_or_path=WITH_BLOCK),
        lambda: zero.Init(module=packed(), dtype=torch.float32),
    ):
        with mock.patch.object(jobs.compat, "warn_if_untested") as joining:
            ask()
        assert joining.called


def in_a_new_process(function, *args):
    pool = RankPool(1)
    try:
        return pool.run(function, *args)[0]
    finally:
        pool.stop()


def test_only_a_job_that_asks_for_dsquant_gets_its_patches(tmp_path):
    in_a_new_process(with_dsquant_first, tmp_path / "config.yaml")


def test_deepspeed_first_and_of_an_unsupported_version(tmp_path):
    assert in_a_new_process(before_and_after_an_upgrade, tmp_path / "config.json") == [8, 2]


def join_after_zero_init(folder):
    """Two models share a zero.Init whose config says nothing of dsquant."""
    deepspeed = jobs.set_up()
    config = jobs.make_config(
        offload={"nvme_path": folder, "buffer_size": 2**15, "buffer_count": 16}
    )
    with jobs.zero_init(config):
        model, other = jobs.Network(), torch.nn.Linear(128, 128)
    assert type(other.weight.nvme_swapper).__module__.startswith("deepspeed")
    for name, param in model.named_parameters():
        with deepspeed.zero.GatheredParameters(param, modifier_rank=0):
            param.data.copy_(jobs.Network().get_parameter(name))
    with deepspeed.zero.GatheredParameters(other.weight):
        expected = other.weight.clone()
    engine = jobs.start(model, config | {"dsquant": jobs.BLOCK})
    jobs.assert_runs_like(engine, jobs.logits(jobs.quantized()))
    with jobs.zero_init(config):  # which empties DeepSpeed's folder
        torch.nn.Linear(128, 128)
    with deepspeed.zero.GatheredParameters(other.weight):
        assert torch.equal(other.weight, expected)
    flip_a_bit(other.weight.nvme_swapper.get_path(other.weight))
    with pytest.raises(DSQuantError, match="is damaged"):
        other.weight.all_gather()


@needs_nvme
def test_a_model_in_deepspeeds_own_swapper_is_taken_over(ranks, tmp_path):
    ranks(2).run(join_after_zero_init, tmp_path)
