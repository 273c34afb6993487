"""Resuming on other ranks, and the checkpoints that both engines must refuse."""

import contextlib
import io
import json
import shutil
import sys

import pytest
import torch.distributed as dist

from dsquant import cli
from tests.ranks import RankPool
from tests.recipes.commands import edited, error_of, losses, train_in_rank
from tests.support import ROOT

pytestmark = pytest.mark.slow

FSDP2 = ("--config", ROOT / "configs/fsdp2_adamw8bit.yaml")
ZERO2 = ("--deepspeed_config", ROOT / "configs/zero2_adamw8bit.json")


def train_without_deepspeed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(["train", *map(str, arguments)]) == 0
    assert "deepspeed" not in sys.modules
    return output.getvalue()


def test_one_rank_continues_the_run_of_two_and_never_imports_deepspeed(ranks, tmp_path, short):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    config = edited(FSDP2, tmp_path, "accumulation_steps: 1", "batch_size: 16")
    common = (*config, *short, "--steps", 6, "--save-every", 3)
    assert error_of(ranks, *common, "--output", whole) is None
    shutil.copytree(whole, parts, ignore=shutil.ignore_patterns("step-6"))
    fresh = RankPool(1)
    (output,) = fresh.run(train_without_deepspeed, *common, "--output", parts, "--resume")
    fresh.stop()
    assert "1 rank(s)" in output
    assert "step-3" in output
    assert dict(losses(parts)) == pytest.approx(dict(losses(whole)), abs=1e-4)


@pytest.mark.parametrize(
    ("engine", "other", "shard"),
    [(FSDP2, ZERO2, "__1_0.distcp"), (ZERO2, FSDP2, "zero_pp_rank_1_mp_rank_00_optim_states.pt")],
    ids=["fsdp2", "zero2"],
)
def test_a_faulty_checkpoint_is_named_on_every_rank(
    ranks, tmp_path, short, model_folder, base_folder, engine, other, shard
):
    output = tmp_path / "run"
    folder = output / "checkpoints/step-2"
    common = ("--model", model_folder, *short, "--output", output)
    assert error_of(ranks, *engine, *common, "--steps", 2) is None
    before = losses(output)

    def error(*arguments):
        return error_of(ranks, *common, "--resume", "--steps", 3, *arguments)

    def error_with(name, change):
        intact = (folder / name).read_bytes()
        (folder / name).unlink()
        if change:
            (folder / name).write_bytes(change(intact))
        message = error(*engine)
        (folder / name).write_bytes(intact)
        assert str(folder / name) in message
        return message

    assert "has 1000 bytes" in error_with(shard, lambda data: data[:1000])
    assert "has changed" in error_with(shard, lambda data: data[:-9000] + bytes(9000))
    assert "is missing" in error_with(shard, None)
    assert "cannot read" in error_with("recipe.json", None)
    assert "cannot read" in error_with("recipe.json", lambda data: data[:100])
    assert "newer format" in error_with("recipe.json", lambda _: b'{"version": 2}')
    assert f"{folder} was saved under" in error(*other)
    assert "model.embed_tokens.weight is absent there" in error(*engine, "--model", base_folder)
    assert "weight_decay 0.01, and this run has 0.1" in error(
        *edited(engine, tmp_path, "0.01", "0.1")
    )
    for key, value in (("master_bits", 24), ("groups", "true")):
        old = "bits: 8" if engine is FSDP2 else '"bits": 8'
        config = edited(engine, tmp_path, old, f'{old}, "{key}": {value}')
        assert f"was trained with optimizer.params.{key}" in error(*config)
    if engine is ZERO2:
        for stage in (0, 3):
            config = edited(engine, tmp_path, '"stage": 2', f'"stage": {stage}')
            assert f"ZeRO-1 or 2 on 2 rank(s), and this run is ZeRO-{stage}" in error(*config)
    assert losses(output) == before
    assert error(*engine) is None
    assert json.loads((output / "checkpoints/step-3/recipe.json").read_text())["version"] == 1


def train_in_a_folder_of_its_own(parent, *arguments):
    (parent / str(dist.get_rank())).mkdir()
    with contextlib.chdir(parent / str(dist.get_rank())):
        return train_in_rank(*arguments)


def test_an_output_folder_that_a_node_cannot_see_is_refused(ranks, tmp_path, short):
    errors = ranks(2).run(train_in_a_folder_of_its_own, tmp_path, *FSDP2, *short, "--steps", 1)
    assert all("rank 1 cannot see" in error for error in errors)
