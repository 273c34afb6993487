"""`dsquant train` from a model's folder to a folder that transformers and `generate` open."""

import contextlib
import datetime
import gc
import io
import json
import types
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers

from dsquant import cli
from dsquant.cli.data import read_examples
from dsquant.cli.train import loop
from dsquant.cli.train.corpus import Chats
from dsquant.hf import chat, models
from tests.hf.support import tiny
from tests.recipes.commands import edited, error_of, losses, summary, train_in_rank, with_flag
from tests.recipes.measuring import WholePeak, live_storages
from tests.recipes.test_chat_data import TEMPLATE, byte_tokenizer
from tests.support import ROOT, assert_identical, exhaustive

pytestmark = pytest.mark.slow

ANSWERS = {"up": "down", "left": "right, of course", "in": "out"}


def config(name):
    return with_flag(ROOT / "configs" / name)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A base model without a template, whose head is tied and whose rows do not divide evenly."""
    folder = tmp_path_factory.mktemp("job")
    tiny("tied", vocab_size=259, eos_token_id=0).save_pretrained(folder / "base")
    byte_tokenizer(None).save_pretrained(folder / "base")
    (folder / "chat.jinja").write_text(TEMPLATE)
    records = [{"prompt": prompt, "completion": answer} for prompt, answer in ANSWERS.items()]
    (folder / "chats.json").write_text(json.dumps(records * 20))
    data = ("--data", folder / "chats.json", "--chat-template", folder / "chat.jinja")
    return "--model", folder / "base", *data


def train(pool, *arguments):
    assert set(pool.run(train_in_rank, *arguments)) == {None}


@torch.no_grad()
def assert_is_the_trained_model(run, job):
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        run / "model", output_loading_info=True
    )
    assert not any(loading.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    (batch,) = Chats(
        chat.Template(tokenizer, datetime.date.today()), read_examples(job[3], "text"), 99, 0
    ).held_out(99)
    result, tolerance = summary(run), 1e-5 if model.dtype == torch.float32 else 2e-3
    assert result["held_out_loss"] < 0.98 * result["held_out_loss_before"]
    loss = models.next_token_loss(model, *batch).item()
    assert loss == pytest.approx(result["held_out_loss"], rel=tolerance)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "name",
    [
        *("zero3_adamw8bit.json", "fsdp2_adamw8bit.yaml", "zero2_adamw8bit_bf16.json"),
        *("zero3_adamw4bit_offload.json", "hsdp_adamw8bit.yaml", "fsdp1_adamw8bit.yaml"),
        *("fsdp1_adamw8bit_flat_bf16.yaml", "ddp_adamw8bit.yaml", "fsdp2_adamw8bit_offload.yaml"),
        "fsdp2_adamw8bit_bf16_master24.yaml",
    ],
)
def test_a_full_fine_tune_ends_in_the_model_that_it_trained(ranks, tmp_path, job, name):
    train(ranks(2), *config(name), *job, "--output", tmp_path, "--steps", 5, "--lr", 0.01)
    assert_is_the_trained_model(tmp_path, job)


@pytest.mark.parametrize(
    "name",
    [
        "zero3_adamw8bit.json",
        "fsdp2_adamw8bit_offload.yaml",
        exhaustive("fsdp2_adamw8bit.yaml"),
        exhaustive("zero3_adamw4bit_offload.json"),
        exhaustive("fsdp1_adamw8bit.yaml"),
    ],
)
def test_on_gpus_too(gpu_jobs, tmp_path, job, name):
    options = ("--output", tmp_path, "--steps", 3, "--lr", 0.02, "--gradient-checkpointing")
    train(gpu_jobs(2), *config(name), *job, *options)
    assert_is_the_trained_model(tmp_path, job)


@pytest.mark.parametrize(
    "name", ["fsdp2_adamw8bit.yaml", exhaustive("zero3_adamw8bit_lora_int4.json")]
)
def test_generate_answers_from_the_output_folder_and_stops(ranks, tmp_path, job, capsys, name):
    engine = config(name)
    if "lora" in name:  # over a random model, adapters need a head to say anything
        engine = edited(
            engine, tmp_path, '"rank"', '"targets": ["lm_head", "v_proj", "down_proj"], "rank"'
        )
    train(ranks(2), *engine, *job, "--output", tmp_path / "run", "--steps", 70, "--lr", 0.01)
    for prompt, answer in ANSWERS.items():
        asked = ["generate", "--model", str(tmp_path / "run"), "--chat", "--prompt", prompt]
        assert cli.main(asked) == 0
        assert capsys.readouterr().out == f"{answer}\n"


def printed_by_training(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert train_in_rank(*arguments) is None
    return printed.getvalue()


def test_adapters_that_cannot_learn_a_borrowed_templates_tokens_are_named(ranks, tmp_path, job):
    for name, is_said in (("fsdp2_adamw8bit_lora_int4", True), ("fsdp2_adamw8bit", False)):
        arguments = (*config(f"{name}.yaml"), *job, "--output", tmp_path / name, "--steps", 1)
        printed = ranks(2).run(printed_by_training, *arguments)[0]
        assert ("lora.targets includes the head" in printed) == is_said


def test_every_answer_token_counts_the_same_however_a_batch_is_divided(ranks, tmp_path, job):
    def run(count, micro):
        output, path = tmp_path / f"run-{count}", tmp_path / "config.yaml"
        optimizer = {"type": "DSQuantSGD", "params": {"lr": 0.1, "bits": 32}}
        batch = {"batch_size": 8, "micro_batch_size": micro}
        path.write_text(json.dumps({"strategy": "fsdp2", "optimizer": optimizer, **batch}))
        train(ranks(count), "--config", path, *job, "--output", output, "--steps", 3)
        return [loss for _, loss in losses(output)]

    assert run(2, 1) == pytest.approx(run(1, 8), rel=1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "name",
    [
        *("zero3_adamw8bit_lora_int4.json", "fsdp2_adamw8bit.yaml", "zero3_adamw8bit.json"),
        *("zero2_adamw8bit.json", "fsdp2_adamw8bit_lora_int4.yaml", "fsdp1_adamw8bit.yaml"),
        "ddp_adamw8bit.yaml",
    ],
)
def test_checkpointing_and_resuming_change_no_loss(ranks, tmp_path, job, name):
    common = (*config(name), *job, "--output")
    train(ranks(2), *common, tmp_path / "plain", "--steps", 4)
    train(ranks(2), *common, tmp_path / "parts", "--steps", 2, "--gradient-checkpointing")
    train(ranks(2), *common, tmp_path / "parts", "--steps", 4, "--resume")
    assert losses(tmp_path / "parts") == losses(tmp_path / "plain")


def train_on(day, *arguments):
    dates = types.SimpleNamespace(today=lambda: day, fromisoformat=datetime.date.fromisoformat)
    with mock.patch.object(loop, "datetime", types.SimpleNamespace(date=dates)):
        return train_in_rank(*arguments)


def test_a_template_that_writes_the_date_resumes_on_another_day(ranks, tmp_path, job):
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%d %b') }}" + TEMPLATE)
    common = (*config("ddp_adamw8bit.yaml"), *job[:-1], tmp_path / "dated.jinja", "--output")
    first, second = datetime.date(2001, 2, 3), datetime.date(2001, 2, 4)
    for day, *options in (
        (first, tmp_path / "parts", "--steps", 1),
        (second, tmp_path / "parts", "--steps", 2, "--resume"),
        (first, tmp_path / "whole", "--steps", 2),
        (second, tmp_path / "later", "--steps", 2),
    ):
        assert ranks(1).run(train_on, day, *common, *options) == [None]
    assert losses(tmp_path / "parts") == losses(tmp_path / "whole") != losses(tmp_path / "later")


def test_experts_are_written_as_the_hub_stores_them(ranks, tmp_path, job):
    tiny("mixtral", vocab_size=259, num_local_experts=3).save_pretrained(tmp_path / "base")
    byte_tokenizer().save_pretrained(tmp_path / "base")
    options = ("--model", tmp_path / "base", *job[2:], "--output", tmp_path / "run", "--lr", 0)
    train(ranks(2), *config("fsdp2_adamw8bit.yaml"), *options, "--steps", 1)
    (written,) = (tmp_path / "run/model").glob("*.safetensors")
    read = safetensors.torch.load_file
    assert_identical(read(written), read(tmp_path / "base/model.safetensors"))


def peak_while_loading(*arguments):
    """Of all tensors on this rank, until the engine is made."""
    peaks, load = [], loop._in_full

    def watched(*args):
        gc.collect()
        with WholePeak({}, live_storages()) as mode:
            model = load(*args)
        peaks.append(mode.peak)
        return model

    with mock.patch.object(loop, "_in_full", watched):
        assert train_in_rank(*arguments) is None
    return peaks[0]


@pytest.mark.parametrize("name", ["zero3_adamw8bit.json", "fsdp2_adamw8bit.yaml"])
def test_no_rank_holds_the_whole_model(ranks, tmp_path, job, name):
    model = tiny("llama", vocab_size=259, num_hidden_layers=6)
    model.save_pretrained(tmp_path / "base")
    byte_tokenizer().save_pretrained(tmp_path / "base")
    options = ("--model", tmp_path / "base", *job[2:], "--output", tmp_path / "run", "--steps", 1)
    peaks = ranks(2).run(peak_while_loading, *config(name), *options)
    assert 0.5 < max(peaks) / (4 * model.num_parameters()) < 0.7


def test_what_a_chat_run_lacks_is_named(ranks, tmp_path, job):
    common = (*config("fsdp2_adamw8bit.yaml"), *job[:4], "--output", tmp_path)
    assert "no chat template. Give --chat-template" in error_of(ranks, *common)
    assert "is no file" in error_of(ranks, *common, "--chat-template", tmp_path / "chat.jinja")


def test_a_model_that_cannot_be_written_stops_every_rank_and_is_written_by_a_resume(
    ranks, tmp_path, job
):
    common = (*config("fsdp2_adamw8bit.yaml"), *job, "--output", tmp_path, "--lr", 0.01)
    (obstacle := tmp_path / "model/model.safetensors.index.json").mkdir(parents=True)
    assert "cannot write" in error_of(ranks, *common, "--steps", 3)
    before = summary(tmp_path)
    obstacle.rmdir()
    train(ranks(2), *common, "--steps", 3, "--resume")
    (tmp_path / "summary.json").write_text(json.dumps(before))
    assert_is_the_trained_model(tmp_path, job)
