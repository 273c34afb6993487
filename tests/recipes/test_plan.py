"""`dsquant plan` against real engines: its configs train, and take the bytes that it says."""

import json
import shutil

import pytest
import torch

from dsquant import cli
from dsquant.cli.data import python_documentation
from dsquant.cli.plan import fsdp, muon, zero
from dsquant.kernels.newton_schulz import product_dtype
from tests.hf.support import tiny
from tests.nvme import needs_nvme
from tests.recipes.commands import losses
from tests.recipes.measuring import measure_training
from tests.support import exhaustive

pytestmark = pytest.mark.slow

RANKS = 2
MACHINE = ("--gpus", RANKS, "--gpu-memory", "1GB", "--host-memory", "8GB", "--disk", "8GB")
MODELS = {
    # Only the MLP is too large to stay gathered under ZeRO-3, and the embedding's rows are odd.
    "llama": ("llama", {"vocab_size": 301, "intermediate_size": 1600}),
    "gpt2": ("gpt2", {"vocab_size": 301, "n_embd": 96, "n_positions": 16}),  # tied, transposed
    "experts": ("mixtral", {"vocab_size": 301, "intermediate_size": 256}),
    # Its MLP and its embedding are large enough to be swapped.
    "wide": ("tied", {"vocab_size": 2**14 + 3, "intermediate_size": 2**14}),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory, model_folder):
    found = {}
    for name, (family, changes) in MODELS.items():
        found[name] = tmp_path_factory.mktemp(name)
        shutil.copytree(model_folder, found[name], dirs_exist_ok=True)
        tiny(family, **changes).save_pretrained(found[name])
    return found


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("model", "setup"),
    [
        ("llama", "zero1-32bit"),
        ("gpt2", "zero2-8bit"),
        ("llama", "zero3-4bit --optimizer AdEMAMix"),
        ("gpt2", "fsdp2-8bit --amsgrad"),
        ("llama", "zero2-4bit-bf16master"),
        ("llama", "zero3-8bit-bf16master"),
        ("gpt2", "fsdp2-32bit-bf16master"),
        ("llama", "zero2-8bit-cpu"),
        ("llama", "zero3-8bit-cpu-all"),
        ("llama", "fsdp2-4bit-cpu-all"),
        ("llama", "zero2-lora-int8"),
        ("llama", "zero3-lora-int4-cpu --lora-rank 8"),
        ("gpt2", "fsdp2-lora-int4"),
        ("llama", "zero2-8bit --optimizer Muon"),
        exhaustive("llama", "zero1-8bit --optimizer Muon"),
        exhaustive("gpt2", "zero3-8bit --optimizer Muon"),
        exhaustive("llama", "zero2-8bit-cpu --optimizer Muon"),
        exhaustive("experts", "fsdp2-8bit --optimizer Muon"),
        ("experts", "fsdp2-lora-int4"),
        ("experts", "zero3-lora-int4"),
        pytest.param("wide", "zero3-8bit-nvme", marks=needs_nvme),
        ("llama", "zero3-4bit-cpu-bf16master"),
        pytest.param("wide", "zero3-8bit-nvme-bf16master", marks=needs_nvme),
        pytest.param("wide", "zero3-4bit-nvme-all", marks=needs_nvme),
        pytest.param("wide", "zero3-lora-int4-nvme", marks=needs_nvme),
    ],
)
def test_the_config_trains_in_the_planned_bytes(
    ranks, folders, tmp_path, capsys, monkeypatch, model, setup
):
    # In proportion to these models, so that there are several of each.
    monkeypatch.setattr(zero, "SUB_GROUP_SIZE", 600_000 if model == "wide" else 100_000)
    monkeypatch.setattr(zero, "BUCKET_SIZE", 150_000)
    monkeypatch.setattr(muon, "PRODUCTS", product_dtype(torch.device("cpu")).itemsize)
    for engine in (fsdp, zero):
        monkeypatch.setattr(engine, "ACCUMULATION_STEPS", 2)
    name, *options = setup.split()
    flag, file = ("--config", "c.yaml") if "fsdp" in name else ("--deepspeed_config", "c.json")
    options += ["--only", name, "--output", tmp_path / file, "--nvme-path", tmp_path / "nvme"]
    arguments = ["plan", "--model", folders[model], *MACHINE, *options, "--json"]
    assert cli.main(list(map(str, arguments))) == 0
    plan = json.loads(capsys.readouterr().out)["setups"][name]

    (tmp_path / "text").write_text(python_documentation()[0][:80], encoding="utf-8")
    job = (flag, tmp_path / file, "--model", folders[model], "--output", tmp_path / "run")
    job += ("--data", tmp_path / "text", "--sequence-length", 4)
    measured = ranks(RANKS).run(measure_training, tmp_path / "nvme", *job)
    assert len(losses(tmp_path / "run")) == 2

    # On CPU ranks the two memories are one.
    memory = {kind: plan["gpu"][kind] + plan["host"][kind] / RANKS for kind in plan["disk"]}
    most = {kind: max(each["memory"][kind] for each in measured) for kind in measured[0]["memory"]}
    memory["peak"] = memory["gradients"] + memory.pop("temporaries")
    for kind, on_disk in measured[0]["disk"].items():
        assert memory[kind] == pytest.approx(most[kind], rel=0.05), kind
        assert plan["disk"][kind] == pytest.approx(on_disk, rel=0.05), f"{kind} on disk"
    # The plan has Muon's ranks gather equal shares, and these models have few matrices.
    assert memory["peak"] == pytest.approx(most["peak"], rel=0.1 if "Muon" in setup else 0.05)
    assert ("nvme" in name) == (measured[0]["disk"]["weights"] > 0)
    assert most["buffers"] <= plan["host"]["buffers"] / RANKS <= 1.2 * most["buffers"]
