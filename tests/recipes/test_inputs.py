"""The recipe's data files, config files and arguments."""

import json
import re

import pytest
import torch

from dsquant import DSQuantError, cli
from dsquant.deepspeed.trainer import override, read_config
from dsquant.recipes.data import Corpus, read_documents
from tests.support import ROOT

DOCUMENTS = ["naïve\u2028text", "two\nlines"]
SAVED_AS = [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-32", "\r")]


@pytest.mark.parametrize(("encoding", "newline"), SAVED_AS)
def test_files_read_alike_however_they_were_saved(tmp_path, encoding, newline):
    def save(name, text):
        (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
        return tmp_path / name

    lines = "\n \n".join(
        json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in DOCUMENTS
    )
    assert read_documents(save("a.JSONL", f"\n{lines}\n\n"), "text") == DOCUMENTS
    assert read_documents(save("a.txt", "\n".join(DOCUMENTS)), "text") == ["\n".join(DOCUMENTS)]
    clean = (ROOT / "configs/zero2_adamw8bit.json").read_text()
    commented = "// 8 bits\n" + clean.replace("\n}", ",\n}")
    assert read_config(save("a.json", commented)) == json.loads(clean)
    assert read_config(save("a.json", clean.replace("1.0", '"1.0"'))) == json.loads(clean)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n\n{"body": "b"}', r"line 3: no field 'text' among \['body'\]"),
        (b'{"text": "a"}\n{"text": ', "line 2: each line must be one JSON object"),
        (b'[{"text": "a"}]', "line 1: each line must be one JSON object"),
        (b'{"text": null}', "line 1: 'text' should be text, not None"),
        (b'{"text": "\\ud800"}', "line 1.*surrogate"),
        (b'{"text": "a"}\n{"text": "caf\xe9"}', "line 2: this is not UTF-8"),
        ('{"text": "a"}'.encode("utf-16-le"), "zero bytes"),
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
        ('{"optimizer": {', "not valid JSON"),
        ('{"optimizer": {}, "optimizer": {}}', "Duplicate"),
        ('{"train_batch_size": 8}', 'needs an "optimizer" block'),
        ('{"optimizer": {"params": {"lr": 1}}}', 'needs a "type"'),
        ('{"optimizer": {"type": "Adam"}, "gradient_clipping": null}', "gradient_clipping=None"),
        ('{"optimizer": {"params": {"lr": "auto"}}}', "optimizer.params.lr"),
        ('{"optimizer": {"type": "DSQuantAdamW", "params": {"bits": 3}}}', "bits=3"),
        (
            '{"optimizer": {"type": "DSQuantAdamW"}, "zero_optimisation": {}}',
            "Did you mean 'zero_optimization'",
        ),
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


def test_lr_reaches_the_scheduler_too():
    config = {"optimizer": {"type": "DSQuantAdamW"}, "scheduler": {"params": {"warmup_max_lr": 1}}}
    changed = override(config, lr=0.5, bits=4)
    assert changed["optimizer"]["params"] == {"lr": 0.5, "bits": 4}
    assert changed["scheduler"]["params"] == {"warmup_max_lr": 0.5}
    with pytest.raises(DSQuantError, match="--bits needs a DSQuant optimizer"):
        override({"optimizer": {"type": "AdamW"}}, lr=None, bits=4)


@pytest.mark.parametrize(
    "arguments", [["--steps", "0"], ["--lr", "nan"], ["--bits", "5"], ["--step", "3"]]
)
def test_wrong_arguments_are_named(capsys, arguments):
    with pytest.raises(SystemExit):
        cli.main(["train", *arguments])
    assert arguments[0] in capsys.readouterr().err.splitlines()[-1]


def test_each_epoch_covers_the_training_text_once_and_never_the_held_out():
    corpus = Corpus(torch.arange(403), 4, seed=0)
    first, second = corpus.batch(0, 95), corpus.batch(95, 95)
    assert corpus.held_out.flatten().tolist() == list(range(380, 400))
    assert sorted(first.flatten().tolist()) == sorted(second.flatten().tolist()) == list(range(380))
    assert not torch.equal(first, second)
    assert torch.equal(corpus.batch(90, 10), torch.cat([first[90:], second[:5]]))
    with pytest.raises(DSQuantError, match="has 7 tokens"):
        Corpus(torch.arange(7), 4, seed=0)
