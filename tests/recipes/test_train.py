import json

import pytest

from dsquant.cli.data import python_documentation
from tests.recipes.commands import (
    deepspeed_launch,
    losses,
    metrics,
    summary,
    train_in_rank,
)
from tests.support import ROOT

pytestmark = pytest.mark.slow


def test_deepspeed_launch_learns_on_two_ranks_through_the_compiled_kernel(tmp_path):
    config = "configs/zero2_adamw8bit.json"
    output = deepspeed_launch("--deepspeed_config", config, "--steps", 40, "--output", tmp_path)
    assert [record["step"] for record in metrics(tmp_path)] == list(range(1, 41))
    result = summary(tmp_path)
    assert result["held_out_loss"] < 3 < 5 < result["held_out_loss_before"]
    assert result["state_bytes_per_parameter"] < 2.1
    for text in ("2 rank(s)", "40/40", "Held-out loss", "tokens per second", "Memory saved"):
        assert text in output
    assert output.count("backend: cpu") == 1


def test_a_fine_tune_killed_while_saving_repeats_the_uninterrupted_losses(
    ranks, tmp_path, model_folder
):
    data = tmp_path / "data.jsonl"
    paragraphs = python_documentation()[0].split("\n\n")[:12]
    data.write_text("".join(json.dumps({"body": text}) + "\n" for text in paragraphs))
    common = ("--deepspeed_config", ROOT / "configs/zero3_adamw8bit.json", "--model", model_folder)
    common += ("--data", data, "--field", "body", "--sequence-length", 16, "--lr", 0.003)
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    for arguments in (
        ("--output", whole, "--steps", 12),
        ("--output", parts, "--steps", 6, "--save-every", 4),
    ):
        assert ranks(2).run(train_in_rank, *common, *arguments) == [None, None]

    # As if killed while saving step 6.
    (parts / "checkpoints/step-6").rename(parts / "checkpoints/partial-6")
    with (parts / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    assert ranks(2).run(train_in_rank, *common, "--output", parts, "--steps", 12, "--resume") == [
        None,
        None,
    ]
    assert losses(parts) == losses(whole)
    assert summary(parts)["held_out_loss"] == summary(whole)["held_out_loss"]
    assert metrics(whole)[-1]["lr"] == 0.003


def test_a_run_is_never_overwritten_nor_resumed_wrongly(ranks, tmp_path, short):
    def error(*arguments):
        first, second = ranks(2).run(train_in_rank, *short, "--output", tmp_path, *arguments)
        assert first == second
        return first

    assert "no complete checkpoint" in error("--resume")
    assert error("--steps", 2) is None
    before = losses(tmp_path)
    assert "already holds a run" in error("--steps", 2)
    assert "--seed 0, and this run has 1" in error("--resume", "--seed", 1)
    assert "is past it" in error("--resume", "--steps", 1)
    assert losses(tmp_path) == before


def test_a_model_that_cannot_be_used_is_named(ranks, tmp_path, model_folder):
    arguments = ("--output", tmp_path / "run", "--model")
    assert (
        f"cannot load the model '{tmp_path}'"
        in ranks(2).run(train_in_rank, *arguments, tmp_path)[0]
    )
    assert "exceeds the 16" in ranks(2).run(train_in_rank, *arguments, model_folder)[0]
