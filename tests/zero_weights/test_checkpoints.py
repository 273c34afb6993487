"""Packed weights in DeepSpeed's checkpoints."""

import copy

import pytest
import torch
import torch.distributed as dist

import dsquant
from dsquant.cli import main
from dsquant.errors import (
    CheckpointError,
    SwapError,
)
from tests.convert.support import fingerprint
from tests.engines.zero_weight_jobs import (
    BLOCK,
    assert_runs_like,
    logits,
    lora_engine,
    make_config,
    packed_bytes,
    quantized,
    start,
    swap_files,
    train,
)
from tests.nvme import file_size_limit, needs_nvme
from tests.support import ROOT, assert_identical

pytestmark = [pytest.mark.slow, pytest.mark.deepspeed_versions]


def resumes(stage, offload, folder):
    config = make_config(stage, offload=offload, trains=True)
    first = lora_engine(config, seed=1)
    train(first, range(2))
    first.save_checkpoint(folder, "whole")
    first.save_checkpoint(folder, "adapters", exclude_frozen_parameters=True)
    expected = train(first, range(2, 3))

    second = lora_engine(config, seed=2)
    _, client_state = second.load_checkpoint(folder, "whole")
    assert "dsquant_weights" not in client_state
    assert train(second, range(2, 3)) == expected
    second.load_checkpoint(folder, "adapters", load_module_strict=False)
    assert train(second, range(2, 3)) == expected

    other = lora_engine(config, include="blocks", group_dim=0)  # as many bytes, in another order
    before = packed_bytes(other.module)
    with pytest.raises(CheckpointError, match=r"blocks.0.base_layer.weight was saved as .*dim=1"):
        other.load_checkpoint(folder, "whole")
    assert_identical(packed_bytes(other.module), before)


@needs_nvme
def test_zero_3_resumes_exactly_into_an_engine_with_other_weights(ranks, tmp_path):
    ranks(2).run(resumes, 3, tmp_path / "nvme", str(tmp_path / "saved"))


@pytest.mark.parametrize("stage", [1, 2])
def test_lower_stages_resume_exactly(ranks, stage, tmp_path):
    ranks(2).run(resumes, stage, None, str(tmp_path))


def saves_16_bits(stage, offload, folder):
    zero = {"stage3_gather_16bit_weights_on_model_save": True}
    engine = start(quantized(), make_config(stage, offload=offload, trains=True, zero=zero))
    assert engine.save_16bit_model(folder)
    dist.barrier()
    saved = torch.load(folder / "pytorch_model.bin", weights_only=True)
    assert_identical(dict(saved), dict(dsquant.dequantize_weights(quantized()).state_dict()))
    assert saved["embed.weight"].data_ptr() == saved["lm_head.weight"].data_ptr()
    assert_runs_like(engine, logits(quantized()))


@pytest.mark.parametrize(
    ("count", "stage", "offload"),
    [(2, 2, None), (2, 3, None), pytest.param(1, 3, "nvme", marks=needs_nvme)],
    indirect=["offload"],
)
def test_a_16_bit_save_holds_the_decoded_weights(ranks, count, stage, offload, tmp_path):
    ranks(count).run(saves_16_bits, stage, offload, tmp_path)


def failed_saves(folder):
    config, saved = make_config(offload=folder / "nvme", trains=True), str(folder / "saved")
    engine = lora_engine(config)
    train(engine, range(1))
    engine.save_checkpoint(saved, "good")
    expected = train(engine, range(1, 3))
    before, limit = fingerprint(folder / "saved"), 4096 if dist.get_rank() == 1 else 2**40
    with (
        pytest.raises(CheckpointError, match="good/.*zero_pp_rank_1.*File too large"),
        file_size_limit(limit),
    ):
        engine.save_checkpoint(saved, "good")
    dist.barrier()
    assert fingerprint(folder / "saved") == before
    if dist.get_rank() == 1:
        swap_files(engine)[0].unlink()
    with pytest.raises(SwapError, match="rank1/.*swp"):
        engine.save_checkpoint(saved, "lost")
    for size in (limit, 4096):
        with pytest.raises(SwapError, match="cannot write"), file_size_limit(size):
            engine.load_checkpoint(saved)
    with pytest.raises(SwapError, match="No such file"):  # and not a mix of two weights
        logits(engine)
    engine.load_checkpoint(saved)
    assert train(engine, range(1, 3)) == expected


@needs_nvme
def test_the_last_checkpoint_outlives_a_failed_save_and_a_lost_swap_file(ranks, tmp_path):
    ranks(2).run(failed_saves, tmp_path)


def version_1():
    engine = start(torch.nn.Linear(64, 3).requires_grad_(False), make_config(dsquant=BLOCK))
    saved = torch.load(ROOT / "tests/fixtures/zero_weights_v1.pt", weights_only=True)
    engine.load_module_state_dict(copy.deepcopy(saved))
    ramp = torch.arange(64, dtype=torch.bfloat16) % 16
    assert torch.equal(engine(torch.eye(64).bfloat16()), ramp[:, None].expand(64, 3))
    saved["dsquant_weights"]["weight"]["version"] = 99
    with pytest.raises(CheckpointError, match="weight has format version 99"):
        engine.load_module_state_dict(saved)


def test_a_model_file_of_version_1_loads(ranks):
    ranks(1).run(version_1)


def saves(folder):
    engine = lora_engine(make_config(offload=folder / "nvme", trains=True), seed=1)
    train(engine, range(1))
    engine.save_checkpoint(str(folder / "two"))
    return logits(engine)


def loads(folder):
    engine = lora_engine(make_config(trains=True), seed=2)
    engine.load_checkpoint(str(folder / "one"))
    return logits(engine)


@needs_nvme
def test_a_checkpoint_is_converted_to_another_number_of_ranks(ranks, tmp_path):
    expected = ranks(2).run(saves, tmp_path)[0]
    assert main(["convert", str(tmp_path / "two"), str(tmp_path / "one"), "--world-size", "1"]) == 0
    assert torch.equal(ranks(1).run(loads, tmp_path)[0], expected)
