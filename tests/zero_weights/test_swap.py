"""The parameter swapper's files, buffers and faults."""

import gc
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from dsquant.errors import (
    ConfigError,
    SwapError,
)
from tests.engines.zero_weight_jobs import (
    BLOCK,
    Network,
    assert_runs_like,
    logits,
    lora_engine,
    loss_of,
    make_config,
    quantized,
    scramble,
    set_up,
    start,
    swap_files,
    swapped_bytes,
    train,
    with_lora,
    zero_init,
)
from tests.nvme import file_size_limit, flip_a_bit, needs_nvme
from tests.support import deepspeed_has

pytestmark = [pytest.mark.slow, pytest.mark.deepspeed_versions]


def file_sizes(folder):
    plain = start(Network(512), make_config(offload=folder / "bf16"))
    config = make_config(offload=folder / "int4", dsquant=BLOCK)
    with zero_init(config):
        model = Network(512)
    packed = start(model, config)
    assert len(swap_files(packed)) == len(swap_files(plain))
    return swapped_bytes(folder / "int4") / swapped_bytes(folder / "bf16")


@needs_nvme
def test_swap_files_take_at_most_three_tenths_of_bf16s(ranks, tmp_path):
    assert 0.28 < ranks(2).run(file_sizes, tmp_path)[0] <= 0.30


def sharing(folder):
    def folders():
        gc.collect()
        dist.barrier()
        found = len(os.listdir(folder))
        dist.barrier()
        return found

    set_up()
    models = quantized(), scramble(quantized()), Network().bfloat16()
    expected = [logits(model) for model in models]
    engines = [start(model, make_config(offload=folder, dsquant={})) for model in models]
    for engine, wanted in zip(engines, expected, strict=True):
        assert_runs_like(engine, wanted)
    assert folders() == 3 * dist.get_world_size()
    for engine in engines:
        engine.destroy()
    del models, engines, engine
    assert folders() == 0 or not deepspeed_has("0.20.3")  # older ones keep every model alive


@needs_nvme
def test_engines_share_a_path_and_clean_up(ranks, tmp_path):
    ranks(2).run(sharing, tmp_path)


def two_contexts(folder):
    config, halves = make_config(offload=folder, dsquant={}), []
    for _ in range(2):
        with zero_init(config):
            halves.append(torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(2))))
    model = torch.nn.Sequential(halves[0][0], halves[1][0], halves[0][1], halves[1][1])
    inputs = torch.randn(2, 128).bfloat16()
    with set_up().zero.GatheredParameters(list(model.parameters())), torch.no_grad():
        expected = model(inputs)
    engine = start(model, config)
    for _ in range(4):
        torch.testing.assert_close(engine(inputs), expected)


@needs_nvme
def test_a_model_may_come_from_two_zero_inits(ranks, tmp_path):
    ranks(2).run(two_contexts, tmp_path)


def few_buffers(folder):
    """DeepSpeed keeps what the backward pass will need, and each keeps its buffer meanwhile."""
    expected = train(lora_engine(make_config(trains=True)), range(3))
    offload = {"nvme_path": folder, "buffer_count": 1}
    for zero in ({}, {"param_persistence_threshold": 10**6}):
        engine = lora_engine(make_config(offload=offload, trains=True, zero=zero))
        assert train(engine, range(3)) == expected


@needs_nvme
def test_one_buffer_is_enough(ranks, tmp_path):
    ranks(2).run(few_buffers, tmp_path)


def small_buffer(folder):
    def config(size):
        return make_config(offload={"nvme_path": folder, "buffer_size": size})

    with pytest.raises(ConfigError, match=r"buffer_size is 100, and embed.weight needs") as error:
        start(quantized(), config(100))
    needed = int(re.search(r"needs (\d+)", str(error.value))[1])
    with pytest.raises(ConfigError, match=f"needs {needed}"):
        start(quantized(), config(needed - 1))
    assert_runs_like(start(quantized(), config(needed)), logits(quantized()))
    wide = make_config(offload=folder, dsquant={})  # larger than the buffers are at first
    assert_runs_like(start(Network(768), wide), logits(Network(768).bfloat16()))


@needs_nvme
def test_too_small_a_buffer_gives_the_size_that_serves(ranks, tmp_path):
    ranks(2).run(small_buffer, tmp_path)


def cannot_write(folder):
    (folder / "file").touch()
    own = folder / "file" / "nvme" if dist.get_rank() == 1 else folder
    with pytest.raises(SwapError, match=re.escape(str(folder / "file" / "nvme"))):
        start(quantized(), make_config(offload=own))
    with (
        pytest.raises(SwapError, match=f"cannot write 5120 bytes .*{re.escape(str(folder))}"),
        file_size_limit(4096 if dist.get_rank() == 1 else 2**40),
    ):
        start(quantized(), make_config(offload=folder))


@needs_nvme
def test_an_unwritable_folder_or_a_full_disk_on_one_rank_is_named_on_all(ranks, tmp_path):
    ranks(2).run(cannot_write, tmp_path)


def damaged_files(folder):
    """On the last rank alone: before DeepSpeed has traced the model, and when it reads ahead."""
    damages = [
        ("is damaged", flip_a_bit),
        ("No such file", os.remove),
        ("has 1024", lambda file: os.truncate(file, 1024)),
        ("is damaged", flip_a_bit),
    ]
    last = dist.get_world_size() - 1
    for make in (quantized, lambda: Network().bfloat16()):
        expected = logits(make())
        engine = start(
            make(), make_config(offload=folder, zero={"max_reuse_distance": 0}, dsquant={})
        )
        file = swap_file(engine)
        whole = file.read_bytes()
        for message, damage in damages:
            if dist.get_rank() == last:
                damage(file)
            for _ in range(2):
                with pytest.raises(SwapError, match=f"rank{last}/{file.name}.*{message}"):
                    logits(engine)
            file.write_bytes(whole)
            assert_runs_like(engine, expected)


def swap_file(engine):
    param = max(engine.module.blocks[2].parameters(), key=lambda param: param.ds_numel)
    return Path(param.nvme_swapper.get_path(param))


@needs_nvme
@pytest.mark.parametrize("world_size", [1, 2])
def test_a_missing_short_or_damaged_swap_file_is_named_on_all_ranks(ranks, tmp_path, world_size):
    ranks(world_size).run(damaged_files, tmp_path)


def damaged_while_training(folder):
    """The frozen weights are not packed, and the backward pass reads them again."""
    config = make_config(offload=folder / "nvme", trains=True, zero={"max_reuse_distance": 0})
    engine = start(with_lora(Network().bfloat16()), config)
    loss = loss_of(engine, 0)
    if dist.get_rank():
        flip_a_bit(swap_file(engine))
    for action in (lambda: engine.backward(loss), lambda: engine.save_checkpoint(folder / "all")):
        with pytest.raises(SwapError, match="rank1/.* is damaged"):
            action()
    assert not (folder / "all").exists()
    assert engine.save_checkpoint(folder / "adapters", exclude_frozen_parameters=True)


@needs_nvme
def test_damage_stops_a_backward_pass_and_a_save_that_would_copy_it(ranks, tmp_path):
    ranks(2).run(damaged_while_training, tmp_path)


def read_ahead_of_a_step(folder):
    """A forward pass just before the step starts reads for a backward pass that never comes."""

    def losses(offload):
        zero = {"max_reuse_distance": 0, "offload_optimizer": {"device": "cpu"}}
        engine = start(Network(), make_config(offload=offload, trains=True, zero=zero))
        for step in range(5):
            engine.backward(loss := loss_of(engine, step))
            if step > 1:
                loss_of(engine, step)
            engine.step()
            yield loss.item()

    assert list(losses({"nvme_path": folder, "max_in_cpu": 0, "buffer_count": 6})) == list(
        losses("cpu")
    )


@needs_nvme
def test_weights_that_were_read_ahead_do_not_outlive_a_step(ranks, tmp_path):
    ranks(1).run(read_ahead_of_a_step, tmp_path)


def test_a_killed_jobs_folder_is_removed_and_a_running_jobs_is_not(tmp_path):
    from dsquant.deepspeed.nvme.swap_folders import SwapFolder

    running = SwapFolder(tmp_path, "nvme_path")
    (running.path / "file").touch()
    abandoned = shutil.copytree(running.path, f"{running.path}x")  # nobody holds its lock
    (tmp_path / "other").mkdir()
    new = SwapFolder(tmp_path, "nvme_path")
    assert not os.path.exists(abandoned)
    assert set(tmp_path.iterdir()) == {running.path, new.path, tmp_path / "other"}
    assert (running.path / "file").exists()
