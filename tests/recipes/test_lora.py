"""LoRA over quantized weights in the recipe."""

import json
import shutil
import tarfile
from unittest import mock

import peft
import pytest
import torch

import dsquant
from dsquant.cli.train.corpus import Text
from dsquant.hf import lora, models
from tests.recipes.commands import (
    configs,
    edited,
    error_of,
    losses,
    summary,
    train_in_rank,
    with_flag,
)
from tests.support import ROOT

pytestmark = pytest.mark.slow

FSDP2 = ("--config", ROOT / "configs/fsdp2_adamw8bit_lora_int4.yaml")
ZERO3 = ("--deepspeed_config", ROOT / "configs/zero3_adamw8bit_lora_int4.json")


def train_and_weigh(*arguments):
    """Gives the bytes of the blocks' matrices that this rank held once the model was loaded."""
    add_adapters, held = lora.add_adapters, []

    def weigh(model, settings):
        for name, weight in model.named_parameters():
            if name.endswith("_proj.weight"):
                held.append(weight.packing.nbytes if hasattr(weight, "packing") else weight.nbytes)
        return add_adapters(model, settings)

    with mock.patch.object(lora, "add_adapters", weigh):
        return train_in_rank(*arguments) or sum(held)


@torch.no_grad()
def held_out_loss(base_folder, adapter, short):
    """By peft's own loader, in one process."""
    base = dsquant.load_model(base_folder, dtype=torch.bfloat16)
    model = peft.PeftModel.from_pretrained(base, adapter)
    tokens = models.token_stream(models.load_tokenizer(base_folder), [short[1].read_text()])
    return models.next_token_loss(model, *Text(tokens, short[3], 0).held_out(256)[0]).item()


def check_lora(ranks, tmp_path, short, base_folder, config):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    common = (*with_flag(config), "--model", base_folder, *short, "--steps", 5, "--lr", 0.01)
    held, *_ = ranks(2).run(train_and_weigh, *common, "--output", whole, "--save-every", 3)
    assert held == (0 if "zero3" in config.name else 9 * 64 * 64 * 4.5 / 8)
    shutil.copytree(whole, parts, ignore=shutil.ignore_patterns("step-5", "summary.json"))
    shutil.rmtree(parts / "adapter")
    assert error_of(ranks, *common, "--output", parts, "--resume") is None
    assert losses(parts) == losses(whole)
    files = [(run / "adapter/adapter_model.safetensors").read_bytes() for run in (whole, parts)]
    assert files[0] == files[1]

    result, saved = summary(whole), whole / "checkpoints/step-5"
    assert result["held_out_loss"] < result["held_out_loss_before"] - 0.05
    loss = held_out_loss(base_folder, whole / "adapter", short)
    assert loss == pytest.approx(result["held_out_loss"], abs=0.01)
    stored = b"".join(file.read_bytes() for file in saved.iterdir() if file.is_file())
    assert b"lora_A" in stored
    assert b"input_layernorm.weight" not in stored


@pytest.mark.parametrize("config", configs(lora=True), ids=lambda p: p.stem)
def test_every_config_trains_and_resumes_exactly(gpu_jobs, tmp_path, short, base_folder, config):
    check_lora(gpu_jobs, tmp_path, short, base_folder, config)


@pytest.mark.parametrize("engine", [FSDP2, ZERO3], ids=["fsdp2", "zero3"])
def test_a_resume_needs_the_same_frozen_weights(ranks, tmp_path, short, base_folder, engine):
    packed, other = tmp_path / "packed", tmp_path / "other"
    for folder, observer in ((packed, None), (other, dsquant.observers.MSEObserver)):
        model = dsquant.load_model(base_folder, dtype=torch.bfloat16, observer=observer)
        dsquant.save_model(model, folder)
        models.load_tokenizer(base_folder).save_pretrained(folder)
    common = (*short, "--output", tmp_path / "run", "--model")
    assert error_of(ranks, *engine, *common, base_folder, "--steps", 1) is None

    def error(config, model):
        return error_of(ranks, *config, *common, model, "--steps", 2, "--resume")

    assert "was trained with the frozen weights" in error(engine, other)
    assert "lora.alpha 32.0, and this run has 8" in error(
        edited(engine, tmp_path, "32}", "8}"), packed
    )
    assert error(engine, packed) is None


@pytest.mark.parametrize("config", ["fsdp2.yaml", "zero3.json"])
def test_a_run_on_deepspeeds_int8_codes_resumes_with_them(ranks, tmp_path, config):
    """The fixture holds runs saved before INT8 had other codes, and the steps that came next."""
    with tarfile.open(ROOT / "tests/fixtures/lora_int8_runs_v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    engine = with_flag(tmp_path / config)
    old, new = engine[1].with_suffix(""), tmp_path / "new"
    common = ("--model", tmp_path / "base", "--data", tmp_path / "text.txt", "--sequence-length", 4)

    def train(engine, output, steps, *more):
        return error_of(ranks, *engine, *common, "--output", output, "--steps", steps, *more)

    def checksum(run, step):
        manifest = json.loads((run / f"checkpoints/step-{step}/recipe.json").read_text())
        return manifest["settings"]["the frozen weights"]

    expected = [loss for _, loss in losses(old)]
    for steps in (2, 3):  # from the old checkpoint, and then from one of today's
        assert train(engine, old, steps, "--resume") is None
    assert [loss for _, loss in losses(old)] == pytest.approx(expected, abs=0.01)
    assert train(engine, new, 1) is None
    assert train(engine, new, 2, "--resume") is None
    assert checksum(old, 3) == checksum(old, 1) != checksum(new, 2)


def test_other_formats_and_models(ranks, tmp_path, short, model_folder):
    """The recipe's own Llama, and GPT-2, whose layers are Conv1D."""
    for engine, format, model in [
        (FSDP2, "nvfp4", ()),
        (ZERO3, "mxfp4", ("--model", model_folder)),
    ]:
        engine = edited(edited(engine, tmp_path, "int4", format), tmp_path, "64}", "null}")
        output = tmp_path / format
        assert (
            error_of(ranks, *engine, *model, *short, "--lr", 0.01, "--steps", 5, "--output", output)
            is None
        )
        assert summary(output)["held_out_loss"] < summary(output)["held_out_loss_before"] - 0.05


def test_a_model_that_does_not_fit_the_config_is_named(ranks, tmp_path, short, base_folder):
    def error(engine, model=base_folder):
        return error_of(ranks, *engine, *short, "--output", tmp_path / "run", "--model", model)

    targets = edited(FSDP2, tmp_path, "alpha: 32", "targets: [q_proj, up_prj]")
    assert "unknown layer 'up_prj'. Did you mean 'up_proj'" in error(targets)
    assert "q_proj: group_size=48" in error(edited(ZERO3, tmp_path, "64}", "48}"))
    dsquant.save_model(dsquant.load_model(base_folder), tmp_path / "packed")
    full = ("--config", ROOT / "configs/fsdp2_adamw8bit.yaml")
    assert "only adapters can be trained" in error(full, tmp_path / "packed")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("managed_gradient_accumulation", "false"),
        ("tensor_parallel", '{"autotp_size": 2}'),
        ("expert_parallel", '{"enabled": true, "autoep_size": 2}'),
    ],
)
def test_what_the_recipes_loop_cannot_serve_is_refused(ranks, tmp_path, short, key, value):
    engine = edited(ZERO3, tmp_path, '"lora"', f'"{key}": {value}, "lora"')
    message = error_of(ranks, *engine, *short, "--steps", 1, "--output", tmp_path / "run")
    assert f"Remove {key}" in message
