"""The configs that offload to NVMe, on real files."""

import json
import shutil

import pytest

from tests.nvme import needs_nvme
from tests.recipes.commands import (
    configs,
    edited,
    error_of,
    generation_configs,
    losses,
    printed_in_rank,
    summary,
)
from tests.recipes.test_lora import check_lora
from tests.recipes.test_weight_commands import expected_on_a_gpu

pytestmark = [pytest.mark.slow, needs_nvme, pytest.mark.deepspeed_versions]


def swapping_to(folder, config):
    path = f'"nvme_path": {json.dumps(str(folder / "nvme"))}'
    return edited(("--deepspeed_config", config), folder, '"nvme_path": "nvme"', path)


@pytest.mark.parametrize("config", configs(nvme=True), ids=lambda p: p.stem)
def test_optimizer_state_on_nvme_resumes_exactly(gpu_jobs, tmp_path, short, config):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    common = (*swapping_to(tmp_path, config), *short, "--steps", 3, "--save-every", 2)
    assert error_of(gpu_jobs, *common, "--output", whole) is None
    shutil.copytree(whole, parts, ignore=shutil.ignore_patterns("step-3", "summary.json"))
    assert error_of(gpu_jobs, *common, "--output", parts, "--resume") is None
    assert losses(parts) == losses(whole)
    result = summary(parts)
    assert result["held_out_loss"] == summary(whole)["held_out_loss"]
    assert result["held_out_loss"] < summary(whole)["held_out_loss_before"] - 0.1
    assert 2 <= result["state_bytes_per_parameter"] < 2.15


@pytest.mark.parametrize("config", configs(lora=True, nvme=True), ids=lambda p: p.stem)
def test_lora_over_weights_on_nvme(gpu_jobs, tmp_path, short, base_folder, config):
    check_lora(gpu_jobs, tmp_path, short, base_folder, swapping_to(tmp_path, config)[1])


@pytest.mark.parametrize("path", generation_configs(nvme=True), ids=lambda p: p.stem)
def test_generating_from_nvme(gpu_jobs, tmp_path, wide_model_folder, path):
    config = swapping_to(tmp_path, path)
    arguments = ("--model", wide_model_folder, "--prompt", "The", "--max-new-tokens", 3)
    printed, *_ = gpu_jobs(2).run(printed_in_rank, "generate", *config, *arguments)
    assert gpu_jobs(2).run(expected_on_a_gpu, wide_model_folder, "The", 3)[0] in printed
