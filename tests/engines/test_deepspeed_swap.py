"""Optimizer offload to NVMe, against the same job offloaded to the CPU."""

import gc
import os
import runpy
import weakref

import pytest
import torch

import dsquant
from tests.convert.support import convert
from tests.engines.deepspeed_jobs import announcements, train, weights
from tests.engines.swap_jobs import PIPELINES, everything, make_config, start, swap_files
from tests.nvme import needs_nvme
from tests.support import assert_identical, deepspeed_has, from_deepspeed

pytestmark = [pytest.mark.slow, needs_nvme, pytest.mark.deepspeed_versions]


def swapped_and_resumed(folder, bits, **options):
    in_memory = start(make_config(**options), bits)
    losses = train(in_memory, range(6))

    engine = start(make_config(folder, **options), bits)
    assert train(engine, range(4)) == losses[:8]
    engine.save_checkpoint(folder / "saved")

    resumed = start(make_config(folder, **options), bits, seed=2)
    for file in swap_files(resumed):
        file.unlink()
    resumed.load_checkpoint(folder / "saved")
    for running in (resumed, engine):
        assert train(running, range(4, 6)) == losses[8:]
        assert_identical(everything(running), everything(in_memory))
        assert len(swap_files(running, "*.state.swp")) == 4
        assert len(running.basic_optimizer.state) == 6
    return engine.skipped_steps


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("count", "bits", "options"),
    [
        (1, (8, 8, 8), {"pipeline": "plain", "dtype": "fp32"}),
        (1, (4, 8, 32), {"pipeline": "read", "name": "AdEMAMix"}),
        (1, (8, 4, 8), {"pipeline": "write", "dtype": "fp16", "name": "Lion"}),
        (1, (8, 8, 8), {"weights": True, "dtype": "fp32", "fast_init": True}),
        (1, (8, 4, 32), {"name": "SGD", "params": {"master_bits": 24}}),
        (1, (8, 4, 32), {"params": {"amsgrad": True}}),
        (1, (8, 4, 32), {"dtype": "bf16 master", "pipeline": "plain", "weights": True}),
        (2, (8, 8, 4), {"dtype": "bf16 master", "params": {"master_bits": 24}}),
        (2, (8, 32, 4), {"name": "AdEMAMix", "dtype": "fp16"}),
        (2, (4, 8, 8), {"pipeline": "plain", "weights": True}),
    ],
    ids=str,
)
def test_it_equals_cpu_offload_and_resumes_bit_for_bit(ranks, tmp_path, count, bits, options):
    skipped = ranks(count).run(swapped_and_resumed, tmp_path, bits, **options)[0]
    assert (0 < skipped < 4) == (options.get("dtype") == "fp16"), skipped


def watched_steps(folder, pipeline):
    """What is in memory and in flight whenever the optimizer steps a sub-group that swaps."""
    engine = start(make_config(folder, pipeline))
    swapper, seen, moments = engine.optimizer.optimizer_swapper, [], []

    def watch(optimizer, args, kwargs):
        (master,) = (param for group in optimizer.param_groups for param in group["params"])
        if swapper.holds(master):
            moments.append(weakref.ref(optimizer.state[master]["exp_avg"].codes))
            states = [state for param, state in optimizer.state.items() if swapper.holds(param)]
            assert sum(not state["exp_avg"].is_meta for state in states) == 1
            seen.append([len(h._pending) for h in (swapper.states._reader, swapper.states._writer)])

    buffers = swapper.buffer_bytes
    engine.basic_optimizer.register_step_post_hook(watch)
    train(engine, range(1))
    gc.collect()
    assert sum(moment() is not None for moment in moments) <= 1
    train(engine, range(1, 2))
    assert swapper.buffer_bytes == buffers
    masters = filter(swapper.holds, engine.optimizer.fp32_partitioned_groups_flat)
    assert [master.numel() for master in masters] == [0] * 4
    return seen[4:], buffers / max(engine.optimizer.fp16_partitioned_groups_flat_numel)


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_transfers_overlap_the_step_and_memory_is_bounded(ranks, tmp_path, pipeline):
    ((seen, buffers),) = ranks(1).run(watched_steps, tmp_path, pipeline)
    reads, writes = (int(f"pipeline_{verb}" in PIPELINES[pipeline]) for verb in ("read", "write"))
    assert seen == [[reads, 0], [reads, writes], [reads, writes], [0, writes]]
    assert buffers == pytest.approx(4 + (4 + 2.05) * (1 + reads + writes), rel=0.01)


def file_sizes(folder):
    with announcements() as lines:
        engine = start(make_config(folder), bits=(32, 32, 32))
    train(engine, range(1))
    sizes = {}
    for bits in (32, 8, 4):
        for group in engine.basic_optimizer.param_groups:
            group["bits"] = bits
        train(engine, [bits])
        sizes[bits] = sum(file.stat().st_size for file in swap_files(engine, "*.state.swp"))
        if bits == 32:
            report = dsquant.memory_report(engine)
    assert len(swap_files(engine)) == 8  # a master and a state for each, and no gradient
    return sizes, lines, report, engine.optimizer.optimizer_swapper.swap_folder


def test_the_files_are_small_and_reported(ranks, tmp_path):
    ((sizes, (line,), report, folder),) = ranks(1).run(file_sizes, tmp_path)
    swapped = 4 * 2640 * 101 + 107 * 101 + 1 + 67 + 53 * 67
    assert sizes[32] == pytest.approx(8 * swapped, rel=0.005)
    assert sizes[8] <= 0.27 * 8 * swapped
    assert sizes[4] <= 0.145 * 8 * swapped
    assert report.parameters == swapped + 67 * 101 + 53
    assert (report.swapped, report.bytes_per_parameter) == (8 * swapped, 8)
    assert f"state takes {report.state / 1e6:.2f} MB on this rank" in line
    assert f"{report.swapped / 1e6:.2f} MB of it is in {folder}" in line


def get_and_set(config):
    """Between backward and step too, where DeepSpeed's setters would lose gradients."""
    from deepspeed import utils

    engine = start(config, bits=(8, 4, 32))
    params = list(engine.module.parameters())
    with pytest.raises(KeyError):
        utils.safe_get_local_optimizer_state(engine.module.tables[0].weight, "exp_avg")
    train(engine, range(2))
    found = [utils.safe_get_local_optimizer_state(p, "exp_avg") for p in params]
    found += [utils.safe_get_local_fp32_param(p) for p in params]
    found = [value + 0 for value in found]
    step = engine.step

    def change_then_step():
        if engine.is_gradient_accumulation_boundary():
            for param in params:
                moment = utils.safe_get_local_optimizer_state(param, "exp_avg_sq")
                utils.safe_set_local_optimizer_state(param, moment * 4, "exp_avg_sq")
                utils.safe_set_local_fp32_param(param, utils.safe_get_local_fp32_param(param) / 2)
                utils.safe_set_local_grad(param, utils.safe_get_local_grad(param) / 2)
            table = engine.module.tables[3].weight  # the ranks divide this one's size
            moment = utils.safe_get_full_optimizer_state(table, "exp_avg")
            utils.safe_set_full_optimizer_state(table, -moment, "exp_avg")
            utils.safe_set_full_fp32_param(table, utils.safe_get_full_fp32_param(table) + 1)
            first = engine.module.tables[0].weight
            moment = utils.safe_get_local_optimizer_state(first, "exp_avg_sq")
            with pytest.raises(dsquant.DSQuantError, match="negative"):
                utils.safe_set_local_optimizer_state(first, moment - 1, "exp_avg_sq")
        step()

    engine.step = change_then_step
    train(engine, [2])
    engine.step = step
    return found, train(engine, [3]), everything(engine)


def accessors_agree(folder, pipeline):
    assert_identical(get_and_set(make_config(folder, pipeline)), get_and_set(make_config()))


@pytest.mark.parametrize(("count", "pipeline"), [(1, "plain"), (2, "both")])
def test_safe_get_and_set_act_as_with_cpu_offload(ranks, tmp_path, count, pipeline):
    ranks(count).run(accessors_agree, tmp_path, pipeline)


def train_and_save(folder):
    engine = start(make_config(folder))
    train(engine, range(2))
    for _ in range(2):  # DeepSpeed's copy of the swap folder would refuse the second
        engine.save_checkpoint(folder / "saved")
    saved = weights(engine)
    losses = train(engine, [2])

    in_memory = start(make_config(), seed=2)
    in_memory.load_checkpoint(folder / "saved")
    assert train(in_memory, [2]) == losses
    in_memory.save_checkpoint(folder / "from_cpu")
    train(engine, [7])
    engine.load_checkpoint(folder / "from_cpu")
    assert_identical(everything(engine), everything(in_memory))

    for options in ({"load_optimizer_states": False}, {"load_module_only": True}):
        train(engine, [7])
        state = everything(engine)[1]["state"]
        engine.load_checkpoint(folder / "saved", **options)
        assert_identical(weights(engine), saved)
        assert_identical(everything(engine)[1]["state"], state)
    return saved


def resume_converted(folder):
    engine, in_memory = (start(make_config(f), seed=2, ranks=2) for f in (folder, None))
    for running in (engine, in_memory):
        running.load_checkpoint(folder / "converted")
    loaded = weights(engine)
    assert train(engine, [2]) == train(in_memory, [2])
    assert {int(state["step"]) for state in engine.basic_optimizer.state.values()} == {3}
    return loaded


def test_checkpoints_are_ordinary_ones(ranks, tmp_path):
    """They load with CPU offload and back, and zero_to_fp32 and `dsquant convert` read them."""
    saved = ranks(2).run(train_and_save, tmp_path)[0]
    assert len(list(tmp_path.glob("saved/global_step2/*"))) == 4
    script = runpy.run_path(str(tmp_path / "saved/zero_to_fp32.py"))
    found = script["get_fp32_state_dict_from_zero_checkpoint"](str(tmp_path / "saved"))
    assert_identical(dict(found), saved)

    convert(tmp_path / "saved", tmp_path / "converted", "--world-size", 1)
    assert_identical(ranks(1).run(resume_converted, tmp_path)[0], saved)


def with_deepspeeds_writer(folder):
    os.environ.update(CROSS_RANK="0", CROSS_SIZE="1")  # as DeepSpeed's launcher sets them
    config = make_config(folder) | {"checkpoint": {"writer": {"type": "python"}}}
    engine, resumed = start(config), start(config, seed=2)
    train(engine, range(1))
    engine.save_checkpoint(str(folder / "saved"))
    losses = train(engine, [1])
    resumed.load_checkpoint(str(folder / "saved"))
    assert train(resumed, [1]) == losses
    assert_identical(everything(resumed), everything(engine))


def test_a_checkpoint_writer_resumes_exactly(ranks, tmp_path):
    ranks(1).run(with_deepspeeds_writer, tmp_path)


def switch_from_deepspeeds_own(folder):
    from deepspeed.utils import safe_get_full_optimizer_state as get

    pipeline = "both" if deepspeed_has("0.20.3") else "plain"  # or DeepSpeed's own would fail
    config = make_config(folder, pipeline, name=None, buffer_count=12)
    config["optimizer"] = {"type": "AdamW", "params": {"lr": 0.003, "torch_adam": True}}
    theirs = start({**config, "zero_force_ds_cpu_optimizer": False})
    train(theirs, range(2))
    theirs.save_checkpoint(folder / "saved")

    with pytest.raises(dsquant.DSQuantError, match='offloaded_tensors holds.*device "nvme"'):
        start(make_config()).load_checkpoint(folder / "saved")
    ours = start(make_config(folder), bits=(32, 32, 32), seed=2)
    ours.load_checkpoint(folder / "saved")
    assert_identical(weights(ours), weights(theirs))
    assert {int(state["step"]) for state in ours.basic_optimizer.state.values()} == {2}
    for mine, other in zip(ours.module.parameters(), theirs.module.parameters(), strict=True):
        for name in ("exp_avg", "exp_avg_sq"):
            assert torch.equal(get(mine, name), get(other, name))

    file = next(folder.glob("saved/*/offloaded_tensors/*/exp_avg_sq-*"))
    file.unlink()
    with pytest.raises(dsquant.DSQuantError, match=f"{file} should have"):
        ours.load_checkpoint(folder / "saved")


@from_deepspeed("0.19.6")  # in 0.18, DeepSpeed's own swapper aborts on this model
def test_a_run_of_deepspeeds_own_swapper_can_switch_over(ranks, tmp_path):
    ranks(1).run(switch_from_deepspeeds_own, tmp_path)


def weights_alone_on_nvme(folder):
    config = make_config(folder, weights=True)
    config["zero_optimization"]["offload_optimizer"] = {"device": "cpu", "pin_memory": False}
    engine, resumed = start(config), start(config, seed=2)
    train(engine, range(2))
    engine.save_checkpoint(folder / "saved")
    resumed.load_checkpoint(folder / "saved")
    assert train(resumed, range(2, 4)) == train(engine, range(2, 4))


def test_trained_weights_on_nvme_resume_without_their_optimizer_there(ranks, tmp_path):
    ranks(1).run(weights_alone_on_nvme, tmp_path)
