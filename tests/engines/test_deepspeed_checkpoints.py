"""`engine.load_checkpoint` and `save_checkpoint`: all ranks go on, or all stop with one message."""

import contextlib
import os
import resource
import shutil
import signal
import sys
import zipfile

import pytest
import torch
import torch.distributed as dist
from torch import nn

from dsquant import DSQuantError
from tests.engines.deepspeed_jobs import Network, make_config, start, train
from tests.support import assert_identical, deepspeed_has, from_deepspeed

pytestmark = [pytest.mark.slow, pytest.mark.deepspeed_versions]


@contextlib.contextmanager
def on_first_rank():
    dist.barrier()
    yield dist.get_rank() == 0
    dist.barrier()


def weights(engine):
    """This rank's part of each."""
    named = engine.module.named_parameters()
    return {name: getattr(param, "ds_tensor", param).detach().clone() for name, param in named}


def refusal(engine, folder, tag=None, **options):
    """The message, which is the same on every rank. The weights are as they were."""
    before = weights(engine)
    with pytest.raises(DSQuantError, match="Nothing was loaded") as caught:
        engine.load_checkpoint(folder, tag, **options)
    assert_identical(weights(engine), before)
    messages = [None] * dist.get_world_size()
    dist.all_gather_object(messages, str(caught.value))
    assert len(set(messages)) == 1
    return messages[0]


def unstamp(folder):
    """As dsquant 0.1.0 saved it."""
    with on_first_rank() as first:
        for file in folder.rglob("*_states.pt") if first else ():
            content = torch.load(file, weights_only=False)
            del content["dsquant_save"]
            torch.save(content, file)


def flip_a_tensor_bit(data, path):
    record = max(zipfile.ZipFile(path).infolist(), key=lambda record: record.file_size)
    at = record.header_offset + 200 + record.file_size // 2
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def faulty_files(stage, folder):
    engine = start(make_config(stage))
    train(engine, range(1))
    engine.save_checkpoint(folder, "old")
    train(engine, range(1, 2))
    engine.save_checkpoint(folder, "twin")
    engine.save_checkpoint(folder, "new")
    expected = train(engine, range(2, 3))

    def with_file(path, change):
        with on_first_rank() as first:
            if first:
                intact, changed = path.read_bytes(), change and change(path.read_bytes(), path)
                path.unlink() if changed is None else path.write_bytes(changed)
        message = refusal(engine, folder)
        with on_first_rank() as first:
            if first:
                path.write_bytes(intact)
        assert str(path) in message
        return message

    def of_save(tag):
        return lambda _, path: (folder / tag / path.name).read_bytes()

    def of_rank_0(_, path):
        return path.with_name(path.name.replace("pp_rank_1", "pp_rank_0")).read_bytes()

    files = [f for f in sorted(folder.glob("new/*_states.pt")) if "pp_rank_0" not in f.name]
    assert len(files) == (2 if stage else 1)
    for path in files:
        assert "is missing" in with_file(path, None)
        for damage in (lambda *_: b"", lambda data, _: data[:2000], flip_a_tensor_bit):
            assert "is truncated or damaged" in with_file(path, damage)
        if stage:
            assert "of another save" in with_file(path, of_save("twin"))
        if "pp_rank_1" in path.name:
            assert "holds what rank 0 saved" in with_file(path, of_rank_0)
    assert f"{folder}/none/" in refusal(engine, folder, "none")
    assert "dsquant_save" not in engine.load_checkpoint(folder)[1]
    unstamp(folder)
    for path in files:
        if "pp_rank_1" in path.name:
            assert "of another save" in with_file(path, of_save("old"))
    engine.load_checkpoint(folder)
    assert train(engine, range(2, 3)) == expected
    assert engine.load_checkpoint(folder / "new") == (None, None)  # no `latest`, as in DeepSpeed


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_faulty_file_is_named_on_every_rank_before_anything_is_loaded(ranks, tmp_path, stage):
    ranks(2).run(faulty_files, stage, tmp_path)


def test_the_ranks_agree_on_gpus_too(gpu_ranks, tmp_path):
    gpu_ranks(2).run(faulty_files, 3, tmp_path)


def other_layouts(folder):
    import dsquant.deepspeed

    def zero(stage, dtype="fp32", **keys):
        config = make_config(stage, dtype)
        config["zero_optimization"] |= keys
        return config

    def saved(tag, config, **arguments):
        engine = start(config, **arguments)
        train(engine, range(1))
        engine.save_checkpoint(folder / tag)
        if engine.zero_optimization():
            unstamp(folder / tag)
        return weights(engine)

    def refused(tag, config, **arguments):
        return refusal(start(config, **arguments), folder / tag)

    def loaded(tag, config, **options):
        engine = start(config)
        engine.load_checkpoint(folder / tag, **options)
        return weights(engine)

    two, three = saved("2", zero(2)), saved("3", zero(3))
    aligns = deepspeed_has("0.20.3")
    for key in ("round_robin_gradients", "parameter_alignment")[: 1 + aligns]:
        assert f"{key} False (this run has True)" in refused("2", zero(2, **{key: True}))
    shuffled = zero(2, round_robin_gradients=True)
    assert "round_robin" in refusal(start(shuffled), folder / "2", load_optimizer_states=False)
    assert_identical(loaded("2", shuffled, load_module_only=True), two)
    assert_identical(loaded("2", zero(1)), two)
    with on_first_rank() as first:
        if first:  # a file cut down to what DeepSpeed needs for a warm start
            shutil.copytree(folder / "2", folder / "bare", ignore=shutil.ignore_patterns("*optim*"))
            (file,) = folder.glob("bare/*/*_states.pt")
            torch.save({"module": two, "dp_world_size": 2}, file)
    assert_identical(loaded("bare", zero(2), load_module_only=True), two)
    engine = start(shuffled)  # whose master weights DeepSpeed would look up in the model's order
    train(engine, range(1))
    assert_identical(dsquant.deepspeed.fp32_state_dict(engine), weights(engine))
    assert "sub_group_size 6000 (this" in refused("3", zero(3, sub_group_size=10**6))
    assert_identical(loaded("3", zero(3, sub_group_size=6001, zero_hpz_partition_size=2)), three)
    for tag, stage in (("2", 0), ("2", 3), ("3", 2)):
        assert "zero_optimization.stage" in refused(tag, zero(stage))
    if aligns:  # BF16_Optimizer, which the second config selects, ignores that
        saved("aligned", zero(1, "bf16", parameter_alignment=True))
        other = zero(1, "bf16, fp32 sums", parameter_alignment=True)
        assert "data_types" in refused("aligned", other)

    def twins(*groups):
        """Layers of one shape, which only their names tell apart."""
        model = nn.Sequential(*(nn.Linear(101, 101, bias=False) for _ in range(3)), Network())
        model.requires_grad_(False)
        lists = [[model[n].weight.requires_grad_() for n in group] for group in groups]
        return {"model": model, "groups": [{"params": params} for params in lists]}

    for stage, dtype in ((0, "fp32"), (0, "bf16"), (2, "fp32"), (3, "fp32")):
        if dtype == "bf16" and not deepspeed_has("0.19.6"):  # which is refused
            continue
        tag, config = f"twins {stage} {dtype}", zero(stage, dtype, sub_group_size=10**6)
        saved(tag, config, **twins([0, 1]))
        for groups in ([[1, 0]], [[0, 2]], [[0], [1]])[: 3 if stage == 2 else 1]:
            assert "weight [101, 101] where" in refused(tag, config, **twins(*groups))


def test_another_layout_is_refused_by_its_key(ranks, tmp_path):
    ranks(2).run(other_layouts, tmp_path)
    ranks(2).stop()  # DeepSpeed keeps the group of zero_hpz_partition_size for all later jobs


def save_on_disks_of_their_own(stage, parent):
    """Each rank is a node."""
    folder, config = parent / str(dist.get_rank()), make_config(stage)
    config["checkpoint"] = {"use_node_local_storage": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_RANK", "0")
        engine = start(config)
    train(engine, range(1))
    engine.save_checkpoint(folder)
    expected = train(engine, range(1, 2))
    assert (folder / "latest").exists() == (dist.get_rank() == 0)
    engine.load_checkpoint(folder)
    assert train(engine, range(1, 2)) == expected
    if dist.get_rank() == 1:
        next(folder.glob("*/*model_states.pt")).unlink()
    assert f"{parent}/1/" in refusal(engine, folder)


@pytest.mark.parametrize("stage", [2, 3])
def test_node_local_storage(ranks, tmp_path, stage):
    ranks(2).run(save_on_disks_of_their_own, stage, tmp_path)


@contextlib.contextmanager
def recording_opens(paths):
    to = [paths]  # an audit hook cannot be removed
    sys.addaudithook(lambda event, args: event == "open" and [x.append(str(args[0])) for x in to])
    yield
    to.clear()


def files_opened_by_a_load(folder):
    engine, opened = start(make_config(3)), []
    train(engine, range(1))
    engine.save_checkpoint(folder)
    with recording_opens(opened):
        engine.load_checkpoint(folder)
    return [os.path.basename(path) for path in opened if path.endswith("_states.pt")]


def test_a_rank_opens_only_its_own_files(ranks, tmp_path):
    for rank, names in enumerate(ranks(2).run(files_opened_by_a_load, tmp_path)):
        assert set(names) == {
            f"zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt" for kind in ("model", "optim")
        }
        assert len(names) <= 13


@contextlib.contextmanager
def files_of_at_most(size, rank):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if dist.get_rank() == rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def failing_saves(folder):
    engine = start(make_config(2))
    train(engine, range(1))
    engine.save_checkpoint(folder, "only")
    expected = train(engine, range(1, 2))
    with (
        files_of_at_most(9000, rank=1),
        pytest.raises(DSQuantError, match="rank_1_mp_rank_00_optim_states.pt: File too large"),
    ):
        engine.save_checkpoint(folder, "only")
    with pytest.raises(DSQuantError, match="latest/below.*: Not a directory"):
        engine.save_checkpoint(folder / "latest/below")
    with on_first_rank() as first:
        if first:
            (folder / "blocked/zero_to_fp32.py").mkdir(parents=True)
    with pytest.raises(DSQuantError, match="blocked.*Is a directory"):
        engine.save_checkpoint(folder / "blocked")
    engine.load_checkpoint(folder)
    assert train(engine, range(1, 2)) == expected
    assert not list(folder.rglob("*.partial"))


def test_a_failed_write_is_named_on_every_rank_and_replaces_nothing(ranks, tmp_path):
    ranks(2).run(failing_saves, tmp_path)


def missing_expert(stage, folder):
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split
    from deepspeed.utils import groups

    model = nn.ModuleList([nn.Linear(8, 8), MoE(8, nn.Linear(8, 8), num_experts=2, ep_size=2)])
    listed = split({"params": list(model.parameters()), "name": "all"})
    try:
        engine = start(make_config(stage), model=model, groups=listed)
        engine.save_checkpoint(folder, "moe")
        engine.load_checkpoint(folder)
        path = folder / "moe/layer_0_expert_1_mp_rank_00_model_states.pt"
        with on_first_rank() as first:
            if first:
                shutil.move(path, folder)
        with pytest.raises(DSQuantError, match=f"{path} is missing"):
            engine.load_checkpoint(folder)
    finally:
        groups._EXPERT_PARALLEL_GROUP.clear()
        groups._EXPERT_DATA_PARALLEL_GROUP.clear()


@pytest.mark.parametrize("stage", [pytest.param(0, marks=from_deepspeed("0.19.6")), 2])
def test_another_ranks_expert_is_missed_on_every_rank(ranks, tmp_path, stage):
    ranks(2).run(missing_expert, stage, tmp_path)
