"""The recipe under each file in configs/, and under configs as people write them."""

import json
import shutil
import types
from unittest import mock

import pytest

from dsquant.config import read_config
from tests.recipes.commands import configs, error_of, losses, printed_in_rank, summary, with_flag
from tests.simulated_gpu.device import triton_kernels
from tests.simulated_gpu.ranks import ddp_resume_tolerance, on_cards
from tests.support import ROOT, backend, exhaustive

pytestmark = pytest.mark.slow

# A third of the configs, with every engine and precision.
REPRESENTATIVE = (
    *("ddp_adamw8bit", "fsdp1_adamw8bit_flat_bf16", "hsdp_adamw8bit", "fsdp2_adamw8bit_offload"),
    *("fsdp2_adamw8bit_fp16", "fsdp2_sgd8bit", "zero0_adamw8bit", "zero1_adamw8bit"),
    *("zero2_adamw8bit_bf16_master24", "zero2_ademamix8bit", "zero2_lion8bit"),
    *("zero3_adamw4bit_groups", "zero3_muon8bit"),
)
CONFIGS = [path if path.stem in REPRESENTATIVE else exhaustive(path) for path in configs()]
ON_CPUS = [
    *map(exhaustive, ("ddp_adamw8bit.yaml", "fsdp2_adamw8bit_offload.yaml")),
    *("fsdp1_adamw8bit.yaml", exhaustive("zero2_adamw8bit_bf16.json")),
    "zero3_adamw4bit_offload.json",
]
# Of the model's 70,336 parameters, those in embeddings, norms and biases.
WIDE_SHARE = (316 * 64 + 960) / 70_336
MOMENTS = {"DSQuantAdEMAMix": 3, "DSQuantLion": 1, "DSQuantSGD": 1, "DSQuantMuon": 1 + WIDE_SHARE}


def least_state_bytes(optimizer):
    settings = optimizer["params"]
    wide = WIDE_SHARE if "groups" in settings else 0
    moment = wide * 4 + (1 - wide) * settings["bits"] / 8
    return moment * MOMENTS.get(optimizer["type"], 2) + (settings.get("master_bits", 16) - 16) / 8


@pytest.mark.parametrize("config", CONFIGS, ids=lambda p: p.stem)
def test_every_config_trains_and_resumes_exactly(gpu_jobs, tmp_path, short, model_folder, config):
    check_config(gpu_jobs, tmp_path, short, model_folder, config)


@pytest.mark.parametrize("name", ON_CPUS)
def test_each_engine_trains_and_resumes_without_a_gpu(ranks, tmp_path, short, model_folder, name):
    check_config(ranks, tmp_path, short, model_folder, ROOT / "configs" / name)


@pytest.mark.parametrize(
    "count", [exhaustive(()), (1,)], ids=["all", "one"]
)  # one rank shards nothing
def test_fsdp1_offloads_from_the_gpu(gpu_ranks, tmp_path, short, model_folder, count):
    jobs = types.SimpleNamespace(run=gpu_ranks(*count).run_script)
    config = tmp_path / "fsdp1_adamw8bit.yaml"
    config.write_text((ROOT / "configs" / config.name).read_text() + "cpu_offload: true\n")
    check_config(lambda _: jobs, tmp_path, short, model_folder, config)


@pytest.mark.parametrize("name", ["zero2_adamw8bit_offload.json", "zero3_adamw4bit_offload.json"])
def test_offload_to_pinned_memory(gpu_jobs, tmp_path, short, model_folder, name):
    """Copies are asynchronous there, so the host must wait for them."""
    config, pinned = read_config(ROOT / "configs" / name), {"device": "cpu", "pin_memory": True}
    zero = config["zero_optimization"]
    zero.update(offload_optimizer=pinned, overlap_comm=True)
    if zero["stage"] == 3:
        zero.update(offload_param=pinned, param_persistence_threshold=100)
    config.update(bf16={"enabled": True}, gradient_accumulation_steps=2)
    (tmp_path / name).write_text(json.dumps(config))
    check_config(gpu_jobs, tmp_path, short, model_folder, tmp_path / name)


def check_config(ranks, tmp_path, short, model_folder, config):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    common = (*with_flag(config), "--model", model_folder, *short, "--steps", 5, "--save-every", 3)
    assert error_of(ranks, *common, "--output", whole) is None
    shutil.copytree(whole, parts, ignore=shutil.ignore_patterns("step-5", "summary.json"))
    assert error_of(ranks, *common, "--output", parts, "--resume") is None
    tolerance = ddp_resume_tolerance() if config.name.startswith("ddp") else 0
    for resumed, expected in zip(losses(parts), losses(whole), strict=True):
        assert resumed == pytest.approx(expected, abs=tolerance)
    result, optimizer = summary(whole), read_config(config)["optimizer"]
    assert summary(parts)["held_out_loss"] == pytest.approx(result["held_out_loss"], abs=tolerance)
    assert result["held_out_loss"] < result["held_out_loss_before"] - 0.05
    assert f"{optimizer['type'][7:].lower()}{optimizer['params']['bits']}bit" in config.name
    least = least_state_bytes(optimizer)
    # Outside ZeRO, small tensors stay in float32.
    slack = 0.15 if config.name.startswith(("zero1", "zero2", "zero3")) else 0.45
    assert least <= summary(parts)["state_bytes_per_parameter"] < least + slack


def printed_through_triton(*arguments):
    from dsquant.kernels import triton

    # The interpreter takes a tenth of a second for a tile of any size.
    tile = triton._TILE_ELEMENTS if on_cards() else 16384
    with triton_kernels(), mock.patch.object(triton, "_TILE_ELEMENTS", tile):
        with mock.patch.object(triton, "update", wraps=triton.update) as update:
            printed = printed_in_rank(*arguments)
        return printed, update.called


@pytest.mark.parametrize("name", ["zero2_adamw8bit_bf16.json", exhaustive("fsdp2_adamw4bit.yaml")])
def test_the_triton_kernels_train_as_the_others_do(gpu_ranks, tmp_path, short, model_folder, name):
    common = ("train", *with_flag(ROOT / "configs" / name), "--model", model_folder, *short)
    common += ("--steps", 4, "--output")
    for printed, stepped in gpu_ranks().run_script(printed_through_triton, *common, tmp_path / "a"):
        assert stepped, printed
    gpu_ranks().run_script(printed_otherwise, *common, tmp_path / "b")
    actual, expected = summary(tmp_path / "a"), summary(tmp_path / "b")
    assert actual["held_out_loss"] < actual["held_out_loss_before"] - 0.03
    tolerance = 2e-3 if on_cards() else 0  # a card's root and quotient are approximate
    assert actual["held_out_loss"] == pytest.approx(expected["held_out_loss"], abs=tolerance)


def printed_otherwise(*arguments):
    """Through the C++ kernels on the simulated GPU, and the reference on a card."""
    with backend("reference" if on_cards() else ""):
        return printed_in_rank(*arguments)


def test_no_config_is_where_no_test_looks():
    folders = {path.parent.name for path in (ROOT / "configs").rglob("*") if path.is_file()}
    assert folders == {"configs", "generate", "quantize"}
    assert {path.stem for path in configs()} > set(REPRESENTATIVE)


CLEAN = """{
  "train_micro_batch_size_per_gpu": 8, "gradient_clipping": 1.0, "bf16": {"enabled": true},
  "optimizer": {"type": "DSQuantAdamW", "params": {"lr": 5e-5, "bits": 4}},
  "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": 5e-5, "warmup_num_steps": 2,
                                                    "total_num_steps": 4}},
  "zero_optimization": {"stage": 3, "reduce_bucket_size": 10000000}
}"""
AS_WRITTEN = """// for Trainer
{
  "train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto",
  "gradient_accumulation_steps": "auto", "gradient_clipping": "auto",
  "prescale_gradients": "false", "wall_clock_breakdown": "False", "comment": "déjà vu",
  "bf16": {"enabled": "True"}, "fp16": {"enabled": "auto"},
  "optimizer": {"type": "adamw", "params": {"lr": "auto", "eps": "auto", "weight_decay": 1e-2,},},
  "dsquant": {"optimizer": {"bits": "4"}},
  "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": 2,
                                                    "total_num_steps": "auto"}},
  "zero_optimization": {
    "stage": "3", /* no offload */ "offload_param": null, "offload_optimizer": {"device": "none"},
    "reduce_bucket_size": "auto", "stage3_max_live_parameters": 1e9,
  },
}"""


def test_a_config_as_people_write_it_trains_and_generates_as_a_clean_one(
    ranks, tmp_path, short, base_folder
):
    texts = []
    for name, text, encoding in (("clean", CLEAN, "utf-8"), ("written", AS_WRITTEN, "utf-16")):
        (path := tmp_path / f"{name}.json").write_text(text, encoding, newline="\r\n")
        common = ("--deepspeed_config", path, "--model", base_folder)
        assert error_of(ranks, *common, *short, "--steps", 4, "--output", tmp_path / name) is None
        prompt = ("--prompt", "The", "--max-new-tokens", 2)
        printed, _ = ranks(2).run(printed_in_rank, "generate", *common, *prompt)
        texts += [line for line in printed.splitlines() if line.startswith("The")]
    assert losses(tmp_path / "written") == losses(tmp_path / "clean")
    first, second = texts
    assert first == second
