"""Patches come with their feature, after a check, and leave other jobs as they were."""

import importlib
import json
import pkgutil
import sys
import warnings

import pytest
import torch

from dsquant import AdamW, DSQuantError, cli, memory_report
from tests.engines import deepspeed_jobs as jobs
from tests.engines import zero_weight_jobs as weight_jobs
from tests.nvme import needs_nvme
from tests.ranks import RankPool
from tests.support import assert_identical, deepspeed_has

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
        from dsquant.deepspeed import patching

        for feature in patching.FEATURES:
            patching.install_if_possible(feature)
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


def with_a_changed_deepspeed(folder):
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
    config = jobs.make_config(
        3, zero={"offload_optimizer": {"device": "nvme", "nvme_path": folder}}
    )
    with pytest.raises(DSQuantError, match="state with NVMe.*_writeback_swap_state"):
        jobs.start(config)


def test_a_changed_function_stops_only_the_feature_that_needs_it(tmp_path):
    in_new_ranks(1, with_a_changed_deepspeed, str(tmp_path))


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
    unfit = {
        name for name in names if any(pkgutil.resolve_name(f"dsquant.deepspeed.{name}").problems())
    }
    assert unfit == (set() if deepspeed_has("0.20.3") else {"optimizer.copy_back:PATCHES"})
    pending = [patch for patches in found.values() for patch in patches._pending]
    assert len(pending) > 40
    return [target for target, wrapper, _ in pending if not wrapper.__doc__]


def test_every_patch_fits_belongs_to_a_feature_and_says_why_it_is_there():
    assert in_new_ranks(1, patches_without_a_reason) == [[]]


def joins_by_its_optimizer(file):
    import deepspeed

    config = jobs.make_config(2, name=None) | {"prescale_gradients": "false"}
    file.write_text(json.dumps(config))
    assert jobs.start(file if deepspeed_has("0.19.6") else str(file), AdamW).postscale_gradients()
    model, config = jobs.Network(), jobs.make_config(2, name=None)
    config["checkpoint"] = {"load_universal": True}
    parsed = {"config": config, "config_class": deepspeed.DeepSpeedConfig(config)}
    with pytest.raises(DSQuantError, match="load_universal"):
        deepspeed.DeepSpeedEngine(None, model, AdamW(model.parameters()), **parsed)


def test_a_job_that_only_passes_our_optimizer_gets_the_reader_and_the_refusals(ranks, tmp_path):
    ranks(1).run(joins_by_its_optimizer, tmp_path / "config.json")


def where_old_versions_differ(folder):
    from dsquant.deepspeed import compat
    from dsquant.deepspeed.optimizer import nonfinite

    deepspeed = weight_jobs.set_up()
    if compat.is_old():
        with pytest.raises(DSQuantError, match="mics_shard_size"):
            jobs.start(jobs.make_config(3, zero={"mics_shard_size": 1}), AdamW)
    if compat.is_before("0.19.6"):
        for config in (jobs.make_config(0, "bf16"), jobs.make_config(1, "bf16, fp32 sums")):
            with pytest.raises(DSQuantError, match="or DeepSpeed 0.19.6"):
                jobs.start(config)
    for stage, dtype in ((1, "bf16"), (2, "fp32"), (3, "bf16")):
        engine = jobs.start(jobs.make_config(stage, dtype) | {"gradient_accumulation_steps": 1})
        inputs = torch.ones(4, 101, dtype=next(engine.parameters()).dtype)
        engine.backward(engine(inputs).sum() * torch.nan)
        with nonfinite.skipping(engine):
            engine.step()
        assert all(weight.isfinite().all() for weight in jobs.weights(engine).values())

    config = weight_jobs.make_config(dsquant={"weights": {"format": "int8", "group_size": 33}})
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = torch.nn.Sequential(torch.nn.Linear(33, 33))
    if torch.distributed.get_rank() == 1:
        model[0].weight.ds_tensor[-1] = torch.nan  # the padding
    assert weight_jobs.start(model, config)(torch.ones(33).bfloat16()).isfinite().all()

    engine = jobs.start(jobs.make_config(2, name=None), torch.optim.AdamW)
    jobs.train(engine, range(1))
    engine.config = "ds.json"  # as 0.18 keeps and saves it
    engine.save_checkpoint(folder)
    resumed = jobs.start(jobs.make_config(2))
    resumed.load_checkpoint(folder, load_optimizer_states=False)
    assert_identical(jobs.weights(resumed), jobs.weights(engine))


def test_mics_nan_gradients_padding_and_a_config_saved_by_name(ranks, tmp_path, capsys):
    ranks(2).run(where_old_versions_differ, tmp_path / "saved")
    assert cli.main(["convert", str(tmp_path / "saved"), str(tmp_path / "new"), "--bits", "8"]) == 2
    assert "only the name of its config, ds.json" in capsys.readouterr().err
