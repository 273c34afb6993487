"""An installation that lacks DeepSpeed, transformers or both."""

import sys
from pathlib import Path

import pytest

from tests.recipes.commands import run
from tests.support import ROOT

pytestmark = pytest.mark.slow

PRELUDE = """
import contextlib, io, pathlib, pytest, torch
from dsquant import *
from dsquant import cli

def fails(*command):
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        assert cli.main(command) == 2
    return printed.getvalue()

pathlib.Path("mp_rank_00_model_states.pt").touch()
assert "pip install 'deepspeed" in fails("convert", ".", "../converted")
with pytest.raises(DSQuantError, match="pip install 'deepspeed"):
    import dsquant.deepspeed
"""
WITHOUT_BOTH = """
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
import dsquant.fsdp

store = torch.distributed.HashStore()
torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
fully_shard(quantize_weights(model, include="0"))
optimizer = AdamW([each for each in model.parameters() if each.requires_grad], lr=0.01)
inputs, losses = torch.randn(8, 64), []
for _ in range(3):
    losses.append(model(inputs).square().mean())
    losses[-1].backward()
    optimizer.step()
    optimizer.zero_grad()
assert losses[2] < losses[0] / 2 and memory_report(optimizer).codes == 2 * 64 * 64
dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id="saved")
assert cli.main(["convert", "saved", "smaller", "--bits", "4"]) == 0

for name in ("load_model", "save_model", "trainer_optimizer"):
    with pytest.raises(DSQuantError, match=f"{name} needs transformers. Run: pip install"):
        getattr(dsquant, name)(None, None)
for command in (
    "train",
    "generate --model m --prompt p",
    "quantize --model m --output o",
    "plan --model m --gpu-memory 80GB",
):
    assert "pip install 'transformers>=5.1'" in fails(*command.split())
with contextlib.redirect_stdout(io.StringIO()) as report:
    assert cli.main(["doctor"]) == 1
for library in ("deepspeed", "transformers"):
    assert f"pip install '{library}" in report.getvalue(), report.getvalue()
"""
WITHOUT_DEEPSPEED = """
import sys
assert "without --config needs deepspeed" in fails("train")
pathlib.Path("text").write_text("the quick brown fox " * 20)
arguments = "--data text --sequence-length 8 --steps 2 --output run".split()
assert cli.main(["train", "--config", sys.argv[1], *arguments]) == 0
"""
WITH_ACCELERATE = """
import accelerate

model = torch.nn.Linear(64, 64)
model, optimizer = accelerate.Accelerator(cpu=True).prepare(model, AdamW(model.parameters()))
model(torch.ones(64)).sum().backward()
optimizer.step()
assert memory_report(optimizer.optimizer).codes == 2 * 64 * 64
"""


def python_without(folder, libraries, script, *arguments):
    """Run `script` on a copy of this environment, made of links, that lacks `libraries`."""
    packages, work = folder / "packages", folder / "work"
    packages.mkdir(), work.mkdir()
    for site in (Path(entry) for entry in sys.path if entry.endswith("site-packages")):
        for entry in site.iterdir():
            link = packages / entry.name
            if entry.name.partition("-")[0] not in libraries and not link.exists():
                link.symlink_to(entry)
    command = (sys.executable, "-S", "-c", PRELUDE + script, *arguments)
    run(*command, cwd=work, PYTHONPATH=f"{ROOT}:{packages}")


def test_optimizers_fsdp_and_weights_work_and_the_rest_names_what_to_install(tmp_path):
    absent = ("deepspeed", "transformers", "peft", "accelerate", "huggingface_hub", "tokenizers")
    python_without(tmp_path, absent, WITHOUT_BOTH)


def test_accelerate_prepares_an_optimizer_without_deepspeed(tmp_path):
    python_without(tmp_path, ["deepspeed"], WITH_ACCELERATE)


@pytest.mark.exhaustive
def test_the_recipe_trains_under_fsdp_without_deepspeed(tmp_path):
    config = ROOT / "configs/fsdp2_adamw8bit.yaml"
    python_without(tmp_path, ["deepspeed"], WITHOUT_DEEPSPEED, config)
