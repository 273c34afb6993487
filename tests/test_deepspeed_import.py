"""Any import of dsquant is enough for DeepSpeed to read the "dsquant" block."""

import importlib
import json
import sys

import pytest
import torch
import wrapt

from dsquant import DSQuantError, memory_report
from tests.ranks import RankPool

pytestmark = pytest.mark.slow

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
    return [bytes_per_parameter(initialize, config) for config in (STOCK, WITH_BLOCK)]


def with_dsquant_first():
    assert "deepspeed" not in sys.modules
    from deepspeed import initialize

    return [bytes_per_parameter(initialize, config) for config in (STOCK, WITH_BLOCK)]


def in_a_new_process(function, *args):
    pool = RankPool(1)
    try:
        return pool.run(function, *args)[0]
    finally:
        pool.stop()


def test_dsquant_before_deepspeed():
    assert in_a_new_process(with_dsquant_first) == [8, 2]


def test_deepspeed_first_and_of_an_unsupported_version(tmp_path):
    assert in_a_new_process(before_and_after_an_upgrade, tmp_path / "config.json") == [8, 2]
