"""Quantized experts and their adapters under ZeRO-3, on NVMe and under FSDP2."""

import json
import shutil
import tarfile

import pytest
import torch

import dsquant
from tests.engines import zero_weight_jobs
from tests.experts.engine_jobs import Fsdp2, Zero3, trains_as_in_one_process
from tests.experts.support import FAMILIES, tiny, with_lora
from tests.nvme import needs_nvme
from tests.recipes.commands import error_of, losses, with_flag
from tests.support import ROOT

pytestmark = pytest.mark.slow

# In turn on each rank: the router's choice, two experts, two others, and none (there are five).
ROUTES = [None, (0, 1), (3, 4), (5, 5)]
ENGINES = [
    pytest.param(Fsdp2, False, id="fsdp2", marks=pytest.mark.torch_versions),
    pytest.param(Zero3, False, id="zero3", marks=pytest.mark.deepspeed_versions),
    pytest.param(Zero3, True, id="nvme", marks=[needs_nvme, pytest.mark.deepspeed_versions]),
]


@pytest.mark.sampled
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("kind", "nvme"), ENGINES)
def test_ranks_that_route_apart_train_and_resume(ranks, tmp_path, kind, nvme, family):
    tiny(family).save_pretrained(tmp_path)
    ranks(2).run(trains_as_in_one_process, kind, tmp_path, ROUTES, 5, True, nvme)


@pytest.mark.parametrize(("kind", "nvme"), ENGINES)
def test_on_gpus(gpu_ranks, tmp_path, kind, nvme):
    tiny("gpt_oss").save_pretrained(tmp_path)
    gpu_ranks().run(trains_as_in_one_process, kind, tmp_path, ROUTES, 4, True, nvme, format="nf4")


def test_fewer_experts_than_ranks(ranks, tmp_path):
    tiny("qwen3", num_local_experts=2).save_pretrained(tmp_path)
    ranks(3).run(trains_as_in_one_process, Fsdp2, tmp_path, None, 3, True, format="nvfp4")


def quantized_by_the_block(stage, freezes):
    config = zero_weight_jobs.make_config(stage, trains=True, dsquant={"weights": {}})
    model = tiny("qwen3", torch.bfloat16)
    if freezes:
        model = with_lora(model)
    else:
        model.model.layers[0].self_attn.requires_grad_(False)
    engine = zero_weight_jobs.start(model, config)
    tokens = torch.arange(24)[None]
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
    stacks = [param for name, param in model.named_parameters() if name.endswith("down_proj")]
    return {(hasattr(param, "dsquant_layout"), param.requires_grad) for param in stacks}


@pytest.mark.parametrize("stage", [2, 3])
def test_the_weights_block_takes_experts_only_if_they_are_frozen(ranks, stage):
    assert ranks(2).run(quantized_by_the_block, stage, True)[0] == {(True, False)}
    assert ranks(2).run(quantized_by_the_block, stage, False)[0] == {(False, True)}


def resumed_with(folder, experts):
    def started(**settings):
        model = with_lora(dsquant.quantize_weights(tiny("mixtral", torch.bfloat16), **settings))
        return zero_weight_jobs.start(model, zero_weight_jobs.make_config(trains=True))

    started(experts=False).save_checkpoint(folder, exclude_frozen_parameters=True)
    try:
        started(experts=experts).load_checkpoint(folder, load_module_strict=False)
    except dsquant.DSQuantError as error:
        return str(error)


def test_a_scripts_checkpoint_with_unquantized_experts_says_how_to_resume(ranks, tmp_path):
    assert "experts=False" in ranks(1).run(resumed_with, tmp_path / "a", None)[0]
    assert ranks(1).run(resumed_with, tmp_path / "b", False) == [None]


@pytest.mark.parametrize("config", ["fsdp2.yaml", "zero3.json"])
def test_a_released_run_resumes_with_its_experts_unquantized(ranks, tmp_path, config):
    """The fixture holds runs from before experts were quantized, and the steps that came next."""
    with tarfile.open(ROOT / "tests/fixtures/lora_moe_runs_v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    engine = with_flag(tmp_path / config)
    old, new, resumed = engine[1].with_suffix(""), tmp_path / "new", tmp_path / "resumed"
    common = ("--model", tmp_path / "base", "--data", tmp_path / "text.txt", "--sequence-length", 4)

    def train(output, steps, *more):
        assert (
            error_of(ranks, *engine, *common, "--output", output, "--steps", steps, *more) is None
        )
        manifest = json.loads((output / f"checkpoints/step-{steps}/recipe.json").read_text())
        return manifest["settings"]["weights"]["experts"]

    expected = [loss for _, loss in losses(old)]
    assert [train(old, steps, "--resume") for steps in (2, 3)] == [False, False]
    assert [loss for _, loss in losses(old)] == pytest.approx(expected, abs=0.01)
    assert train(new, 3, "--save-every", 2)
    shutil.copytree(new, resumed, ignore=shutil.ignore_patterns("step-3"))
    assert train(resumed, 3, "--resume")
    assert losses(resumed) == losses(new)
