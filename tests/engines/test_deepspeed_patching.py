"""Patches come with their feature, after a check, and leave other jobs as they were."""

import importlib
import pkgutil
import sys
import warnings

import pytest
import torch

from dsquant import DSQuantError, memory_report
from tests.engines import deepspeed_jobs as jobs
from tests.engines import zero_weight_jobs as weight_jobs
from tests.nvme import needs_nvme
from tests.ranks import RankPool
from tests.support import assert_identical

pytestmark = [pytest.mark.slow, pytest.mark.deepspeed_versions]


def in_new_ranks(count, function, *args):
    pool = RankPool(count)
    try:
        return pool.run(function, *args)
    finally:
        pool.stop()


def stock_job(folder, patched):
    """Before the imports below, nothing of dsquant has touched DeepSpeed."""
    import wrapt

    if not patched:
        wrapt.importer._post_import_hooks.pop("deepspeed")
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if patched:
        from dsquant.deepspeed import compat, patching

        compat.allow_swapping_on_cpus()
        for feature in patching.FEATURES:
            patching.install(feature)
    elif deepspeed.__version__ < "0.19":
        deepspeed.get_accelerator().is_pinned = lambda tensor: True
    assert ("dsquant.deepspeed" in sys.modules) == patched
    results = []
    for stage, nvme in ((1, False), (2, False), (3, False), (3, True)):
        config = jobs.make_config(stage, "bf16", name=None)
        if nvme:
            offload = {"device": "nvme", "nvme_path": str(folder), "buffer_size": 2**20}
            config["zero_optimization"]["offload_param"] = offload
        model = jobs.Network()
        optimizer = torch.optim.AdamW(model.groups())
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        losses = jobs.train(engine, range(2))
        engine.save_checkpoint(folder, tag := f"{stage}-{nvme}")
        torch.distributed.barrier()
        files = {
            file.name: sorted(torch.load(file, weights_only=False))
            for file in (folder / tag).glob("*.pt")
        }
        swapper = type(getattr(model[0].weight, "nvme_swapper", None))
        results.append((losses, jobs.weights(engine), files, str(swapper)))
    (folder / "config.json").write_text('{"train_batch_size": "2"}')
    with pytest.raises(TypeError):  # dsquant's reader would take the quoted number
        deepspeed.DeepSpeedConfig(str(folder / "config.json"))
    return results


@needs_nvme
def test_a_job_without_dsquant_is_the_same_with_every_patch_installed(tmp_path):
    runs = [in_new_ranks(2, stock_job, tmp_path / str(on), on) for on in (False, True)]
    assert "AsyncPartitionedParameterSwapper" in runs[1][0][-1][-1]
    assert_identical(*runs)


def with_a_changed_deepspeed():
    import deepspeed
    from deepspeed.runtime.zero import stage3

    engine = deepspeed.DeepSpeedEngine
    del engine._get_param_fragment_func
    engine.load_module_state_dict = lambda self, renamed, strict=True: None
    del stage3.DeepSpeedZeroOptimizer_Stage3._writeback_swap_state
    deepspeed.__version__, stock = "0.99.0", engine.save_16bit_model
    with warnings.catch_warnings(record=True, action="always") as caught:
        for stage in (2, 3):
            jobs.train(started := jobs.start(jobs.make_config(stage)), range(2))
            assert memory_report(started).bytes_per_parameter < 3
    assert sum("tested with DeepSpeed up to" in str(each.message) for each in caught) == 1
    with pytest.raises(
        DSQuantError, match="cannot support quantized weights on DeepSpeed 0.99"
    ) as error:
        weight_jobs.start(weight_jobs.quantized(), weight_jobs.make_config())
    assert "no deepspeed.runtime.engine.DeepSpeedEngine._get_param_fragment_func" in str(
        error.value
    )
    assert "load_module_state_dict now takes (self, renamed" in str(error.value)
    assert engine.save_16bit_model is stock
    config = jobs.make_config(3, zero={"offload_optimizer": {"device": "nvme", "nvme_path": "."}})
    with pytest.raises(DSQuantError, match="state with NVMe.*_writeback_swap_state"):
        jobs.start(config)


def test_a_changed_function_stops_only_the_feature_that_needs_it():
    in_new_ranks(1, with_a_changed_deepspeed)


def patches_without_a_reason():
    import dsquant.deepspeed
    from dsquant.deepspeed import patching

    found = {
        id(value): value
        for module in pkgutil.walk_packages(dsquant.deepspeed.__path__, "dsquant.deepspeed.")
        for value in vars(importlib.import_module(module.name)).values()
        if isinstance(value, patching.Patches)
    }
    names = {name for names in patching.FEATURES.values() for name in names}
    assert found.keys() == {id(pkgutil.resolve_name(f"dsquant.deepspeed.{name}")) for name in names}
    assert not [problem for patches in found.values() for problem in patches.problems()]
    pending = [patch for patches in found.values() for patch in patches._pending]
    assert len(pending) > 40
    return [target for target, wrapper, _ in pending if not wrapper.__doc__]


def test_every_patch_fits_belongs_to_a_feature_and_says_why_it_is_there():
    assert in_new_ranks(1, patches_without_a_reason) == [[]]
