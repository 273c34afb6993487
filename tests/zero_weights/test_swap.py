"""The parameter swapper's files, buffers and faults."""

import gc
import os
import re
import shutil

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
    make_config,
    quantized,
    scramble,
    set_up,
    start,
    swap_files,
    swapped_bytes,
    train,
    zero_init,
)
from tests.nvme import file_size_limit, needs_nvme

pytestmark = pytest.mark.slow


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
    engines = [start(model, make_config(offload=folder)) for model in models]
    for engine, wanted in zip(engines, expected, strict=True):
        assert_runs_like(engine, wanted)
    assert folders() == 3 * dist.get_world_size()
    for engine in engines:
        engine.destroy()
    del models, engines, engine
    assert folders() == 0


@needs_nvme
def test_engines_share_a_path_and_clean_up(ranks, tmp_path):
    ranks(2).run(sharing, tmp_path)


def two_contexts(folder):
    config, halves = make_config(offload=folder), []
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
    wide = make_config(offload=folder)  # larger than the buffers are at first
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
    expected = logits(quantized())
    for damage, message in [
        (os.remove, "No such file"),
        (lambda f: os.truncate(f, 1024), "has 1024"),
    ]:
        engine = start(quantized(), make_config(offload=folder, zero={"max_reuse_distance": 0}))
        assert_runs_like(engine, expected)
        file = swap_files(engine)[2]
        shutil.copy(file, folder / "copy")
        damage(file)
        for _ in range(2):
            with pytest.raises(SwapError, match=f"{re.escape(str(file))}.*{message}"):
                logits(engine)
        shutil.copy(folder / "copy", file)
        assert_runs_like(engine, expected)


@needs_nvme
def test_a_missing_or_short_swap_file_is_named(ranks, tmp_path):
    ranks(1).run(damaged_files, tmp_path)


def test_a_killed_jobs_folder_is_removed_and_a_running_jobs_is_not(tmp_path):
    from dsquant.deepspeed.swap_folders import SwapFolder

    running = SwapFolder(tmp_path, "nvme_path")
    (running.path / "file").touch()
    abandoned = shutil.copytree(running.path, f"{running.path}x")  # nobody holds its lock
    (tmp_path / "other").mkdir()
    new = SwapFolder(tmp_path, "nvme_path")
    assert not os.path.exists(abandoned)
    assert set(tmp_path.iterdir()) == {running.path, new.path, tmp_path / "other"}
    assert (running.path / "file").exists()
