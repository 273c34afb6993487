"""LoRA over other libraries' checkpoints, sharded."""

import shutil

import pytest

from tests.experts.engine_jobs import Fsdp2, Zero3, trains_as_in_one_process
from tests.foreign.support import CASES, write
from tests.hf.support import save_with_tokenizer, tiny
from tests.recipes.commands import error_of, losses, summary
from tests.support import ROOT, exhaustive

pytestmark = pytest.mark.slow

# Between them these have every part that a format adds.
DAILY = ("gptq-act-order", "nf4-double", "nvfp4", "gpt-oss")
engines = pytest.mark.parametrize("kind", [Fsdp2, Zero3])


@engines
@pytest.mark.parametrize("name", [name if name in DAILY else exhaustive(name) for name in CASES])
def test_lora_steps(ranks, tmp_path, name, kind):
    ranks(2).run(trains_as_in_one_process, kind, write(name, tmp_path), None, 3, name in DAILY)


@engines
@pytest.mark.parametrize("name", ["gptq-act-order", exhaustive("awq"), exhaustive("fp8")])
def test_on_gpus(gpu_ranks, tmp_path, name, kind):
    gpu_ranks().run(trains_as_in_one_process, kind, write(name, tmp_path))


@pytest.mark.parametrize(
    "engine",
    [
        ("--config", ROOT / "configs/fsdp2_adamw8bit_lora_int4.yaml"),
        ("--deepspeed_config", ROOT / "configs/zero3_adamw8bit_lora_int4.json"),
    ],
    ids=["fsdp2", "zero3"],
)
def test_the_recipe_with_a_config_that_names_another_format(ranks, tmp_path, engine):
    folder, whole, parts, text = (tmp_path / name for name in ("base", "whole", "parts", "text"))
    save_with_tokenizer(tiny("llama"), folder)
    write("gptq-act-order", folder)
    text.write_text(" ".join(f"w{number % 7}" for number in range(400)))
    common = ("--model", folder, "--data", text, "--sequence-length", 8, "--steps", 4, "--lr", 0.01)
    assert error_of(ranks, *engine, *common, "--output", whole, "--save-every", 2) is None
    assert summary(whole)["held_out_loss"] < summary(whole)["held_out_loss_before"] - 0.1
    shutil.copytree(whole, parts, ignore=shutil.ignore_patterns("step-4"))
    assert error_of(ranks, *engine, *common, "--output", parts, "--resume") is None
    assert losses(parts) == losses(whole)
    assert "only adapters can be trained" in error_of(ranks, *common, "--output", tmp_path / "full")
