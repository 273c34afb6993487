"""The recipe's data files, config files and arguments."""

import json
import re

import deepspeed
import pytest
import torch

from dsquant import DSQuantError, cli
from dsquant.cli.data import read_documents
from dsquant.cli.train.corpus import Text
from dsquant.deepspeed.config import block, config_keys, settings
from dsquant.deepspeed.config.misspellings import refuse_misspelt_keys

DOCUMENTS = ["naïve\u2028text", "two\nlines"]
SAVED_AS = [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-32", "\r")]
SAVED_AS += [("utf-16-le", "\n")]


@pytest.mark.parametrize(("encoding", "newline"), SAVED_AS)
def test_data_reads_alike_however_it_was_saved(tmp_path, encoding, newline):
    def save(name, text):
        (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
        return tmp_path / name

    lines = "\n \n".join(
        json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in DOCUMENTS
    )
    assert read_documents(save("a.JSONL", f"\n{lines}\n\n"), "text") == DOCUMENTS
    assert read_documents(save("a.txt", "\n".join(DOCUMENTS)), "text") == ["\n".join(DOCUMENTS)]
    records = [{"text": text} for text in DOCUMENTS]
    assert read_documents(save("a.json", json.dumps(records, indent=2)), "text") == DOCUMENTS
    joined = "".join(f"\ufeff{json.dumps(record)}\n" for record in records).removeprefix("\ufeff")
    assert read_documents(save("a.ndjson", joined), "text") == DOCUMENTS


def test_a_field_of_a_plain_text_file_is_not_passed_over_silently(tmp_path):
    (tmp_path / "a.csv").write_text("body\nsome text")
    with pytest.warns(UserWarning, match="--field has no effect"):
        assert read_documents(tmp_path / "a.csv", "body") == ["body\nsome text"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n\n{"body": "b"}', r"line 3: no field 'text' among \['body'\]"),
        (b'{"text": "a"}\n{"text": \n{"text": "c"}\n', "line 2: not valid JSON"),
        (b'{"text": "a"}\n' + b"[" * 100_000, "line 2: not valid JSON"),
        (b'{"text": "a"}\n"b"', "line 2: should be an object with 'text'"),
        (b'[\n {"text": "a"},\n {\n  "body": "b"\n }\n]', "line 3: no field 'text'"),
        (b'[{"text": "a"},\n{"text": "b"}', "line 2: .*cut short"),
        (b'[{"text": "a"}]\n[{"text": "b"}]', "line 2: .*more after the array"),
        (b'{"text": null}', "line 1: 'text' should be text, not None"),
        (b'{"text": "\\ud800"}', "line 1.*surrogate"),
        (b'{"text": "a"}\n{"text": "caf\xe9"}', "line 2: this is not UTF-8"),
        (b'{"text": ""}', "no text under"),
        (b" \n", "is empty"),
    ],
)
def test_bad_data_is_named_with_its_line(tmp_path, content, message):
    (tmp_path / "data.jsonl").write_bytes(content)
    with pytest.raises(DSQuantError, match=f"data.jsonl.*{message}"):
        read_documents(tmp_path / "data.jsonl", "text")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read .*config.json"),
        ('{"optimizer": {', "line 1: not valid JSON"),
        ("strategy: fsdp2", "as --config"),
        ("distributed_type: DEEPSPEED", "accelerate launch"),
        ('{"optimizer": {"params": {"lr": 1}}}', 'needs a "type"'),
        ('{"optimizer": {"type": "Adam"}, "gradient_clipping": null}', "gradient_clipping=None"),
        ('{"optimizer": {"type": "DSQuantAdamW", "params": {"bits": 3}}}', "bits=3"),
        ('{"optimizer": {"type": "Adam", "params": [1]}}', "params should be an object"),
        ('{"zero_optimization": null}', "zero_optimization=None"),
        ('{"zero_optimisation": {}}', "Did you mean 'zero_optimization'"),
        ('{"optimiser": {}}', "Did you mean 'optimizer'"),
        ('{"optimizer": {"type": "Adam", "param": {}}}', "Did you mean 'params'"),
        ('{\n\u00a0\u00a0"fp16": {}}', "Did you mean 'fp16'"),
        ("{\u201cbf16\u201d: {}}", "Did you mean 'bf16'"),
        ('{"BF16": {}}', "Did you mean 'bf16'"),
        ('{"bf16": {"enable": true}}', "bf16: .*Did you mean 'enabled'"),
        (
            '{"zero_optimization": {"offload_param": {"nvme-path": "a"}}}',
            "zero_optimization.offload_param: .*Did you mean 'nvme_path'",
        ),
        ('{"scheduler": {"type": "WarmUpLr"}}', "Did you mean 'WarmupLR'"),
        (
            '{"scheduler": {"type": "WarmupLR", "params": {"warmup_steps": 1}}}',
            "scheduler.params: .*Did you mean 'warmup_num_steps'",
        ),
        ('{"scheduler": {"type": "WarmupCosineLR"}}', "needs a value for total_num_steps"),
    ],
)
def test_a_bad_config_ends_the_command_with_one_line(tmp_path, capsys, content, message):
    config = tmp_path / "config.json"
    if content:
        config.write_text(content)
    arguments = ["train", "--deepspeed_config", str(config), "--output", str(tmp_path / "run")]
    assert cli.main(arguments) == 2
    assert re.fullmatch(f"dsquant: error: .*{message}.*\n", capsys.readouterr().err)
    assert not (tmp_path / "run").exists()


def test_other_programs_keys_pass_and_a_harmless_slip_warns():
    foreign = {"comment": "", "_optimizer": {}, "// fp16": {}, "gradient_checkpointing": True}
    with pytest.warns(UserWarning, match="Did you mean 'steps_per_print'") as caught:
        refuse_misspelt_keys({**foreign, "step_per_print": 1}, "config")
    assert len(caught) == 1


def test_deepspeed_itself_names_a_slip_in_a_config_for_dsquant_alone():
    config = {"train_batch_size": 1, "gradient_cliping": 2}
    deepspeed.DeepSpeedConfig(config)
    for more in ({"dsquant": {}}, {"optimizer": {"type": "DSQuantLion"}}):
        with pytest.raises(DSQuantError, match="Did you mean 'gradient_clipping'"):
            deepspeed.DeepSpeedConfig(config | more)


def test_deepspeed_itself_takes_quoted_values_in_a_file_or_a_config_that_asks_for_dsquant(tmp_path):
    config = {"train_batch_size": "2", "prescale_gradients": "false", "dsquant": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for source in (str(tmp_path / "config.json"), config):
        parsed = deepspeed.DeepSpeedConfig(source)
        assert (parsed.train_batch_size, parsed.prescale_gradients) == (2, False)


def in_quotes(value):
    if isinstance(value, dict):
        return {key: in_quotes(inner) for key, inner in value.items()}
    return list(map(in_quotes, value)) if isinstance(value, list) else str(value)


def test_numbers_and_booleans_may_be_quoted_in_every_block_and_names_stay_text(tmp_path):
    config = {
        "train_batch_size": 4,
        "steps_per_print": 5,
        "dump_state": False,
        "optimizer": {"type": "Adam", "params": {"betas": [0.9, 0.99], "adam_w_mode": False}},
        "scheduler": {
            "type": "WarmupLR",
            "params": {"warmup_num_steps": 10, "warmup_max_lr": 1e-5},
        },
        "zero_optimization": {"reduce_bucket_size": 1e20, "offload_param": {"nvme_path": "1"}},
        "aio": {"block_size": 2**20, "single_submit": False},
        "activation_checkpointing": {"partition_activations": False},
        "wandb": {"project": "2024"},
    }
    (tmp_path / "config.json").write_text(json.dumps(in_quotes(config)))
    assert settings.read(tmp_path / "config.json") == config
    theirs = in_quotes({"num_bits": 4, "group_size": 32, "group_dim": 1, "symmetric": False})
    weights = block.read_post_init({"weight_quantization": {"post_init_quant": {"0": theirs}}})
    assert (weights["0"].format, weights["0"].symmetric) == ("int4", False)


def test_every_key_that_deepspeed_reads_is_known():
    read = set()

    class Watched(dict):
        def __contains__(self, key):
            return read.add(key) or super().__contains__(key)

        def get(self, key, default=None):
            return self[key] if key in self else default  # noqa: SIM401

        def keys(self):
            return self

    deepspeed.DeepSpeedConfig(Watched(train_batch_size=1))
    assert "zero_optimization" in read
    for removed in read - {*config_keys.DECISIVE_KEYS, *config_keys.OTHER_KEYS, "dsquant"}:
        with pytest.raises(config_keys.Refusal):
            deepspeed.DeepSpeedConfig({"train_batch_size": 1, removed: {}})


def for_training(config, lr=None, bits=None):
    return settings.for_training(config, lr=lr, bits=bits, auto_lr=0.25, steps=70)


def test_auto_and_a_missing_optimizer_get_the_recipes_values():
    batches = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    schedule = ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps")
    config = dict.fromkeys((*batches, "gradient_clipping"), "auto") | {
        "bf16": {"enabled": "auto"},
        "scheduler": {"type": "WarmupDecayLR", "params": dict.fromkeys(schedule, "auto")},
    }
    assert for_training(config) == {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_clipping": 1.0,
        "bf16": {},
        "optimizer": {"type": "DSQuantAdamW", "params": {"lr": 0.25}},
        "scheduler": {
            "type": "WarmupDecayLR",
            "params": {"warmup_max_lr": 0.25, "warmup_num_steps": 10, "total_num_steps": 70},
        },
    }
    assert "train_micro_batch_size_per_gpu" not in for_training(config | {"train_batch_size": 4})


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("WarmupLR", {}),
        ("WarmupLR", {"warmup_max_lr": 1}),
        ("WarmupDecayLR", {"total_num_steps": 9000}),
        ("WarmupCosineLR", {"total_num_steps": "auto", "warmup_num_steps": "auto"}),
    ],
)
def test_lr_is_the_schedules_peak(name, params):
    config = for_training({"scheduler": {"type": name, "params": params}}, lr=0.5, bits=4)
    assert config["optimizer"]["params"] == {"lr": 0.5, "bits": 4}
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler = config_keys.schedulers()[name](optimizer, **config["scheduler"]["params"])
    rates = [scheduler.step() or optimizer.param_groups[0]["lr"] for _ in range(1001)]
    assert max(rates) == pytest.approx(0.5, rel=1e-3)


def test_bits_reach_the_block_and_so_a_stock_optimizer():
    for config in ({"optimizer": {"type": "AdamW"}}, {"dsquant": {"optimizer": {"bits": 8}}}):
        assert for_training(config, bits=4)["dsquant"] == {"optimizer": {"bits": 4}}


def test_an_lr_that_would_have_no_effect_is_refused():
    with pytest.raises(DSQuantError, match="--lr has no effect"):
        for_training({"scheduler": {"type": "LRRangeTest"}}, lr=1)


@pytest.mark.parametrize(
    "arguments", [["--steps", "0"], ["--lr", "nan"], ["--bits", "5"], ["--step", "3"]]
)
def test_wrong_arguments_are_named(capsys, arguments):
    with pytest.raises(SystemExit):
        cli.main(["train", *arguments])
    assert arguments[0] in capsys.readouterr().err.splitlines()[-1]


def test_each_epoch_covers_the_training_text_once_and_never_the_held_out():
    corpus = Text(torch.arange(403), 4, seed=0)
    first, second = corpus.batch(0, 95).tokens, corpus.batch(95, 95).tokens
    assert corpus.held_out(9)[0].tokens.flatten().tolist() == list(range(380, 400))
    assert sorted(first.flatten().tolist()) == sorted(second.flatten().tolist()) == list(range(380))
    assert not torch.equal(first, second)
    assert torch.equal(corpus.batch(90, 10).tokens, torch.cat([first[90:], second[:5]]))
    assert corpus.predictions(90, 10) == corpus.batch(90, 10).predictions
    with pytest.raises(DSQuantError, match="has 7 tokens"):
        Text(torch.arange(7), 4, seed=0)
