"""Every Python example in the manual runs, and its commands, configs and links are valid."""

import contextlib
import io
import json
import logging
import re
import shlex
import sys
import warnings
from unittest import mock

import pytest
import torch
import transformers

import dsquant
from dsquant import cli
from dsquant.weights import packing_of
from tests.engines.zero_weight_jobs import set_up, swap_files
from tests.hf.support import TOKENS, tiny
from tests.nvme import needs_nvme
from tests.support import ROOT

INDEX = ROOT / "docs/README.md"
FILES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
PAGES = {"index" if page == INDEX else page.stem: page for page in FILES}
ON_OPTIMIZERS = ["optimizers", "migrating", "muon"]
ON_WEIGHTS = ["weights", "observers", "models", "experts", "fp-quant", "export", "qlora"]
ON_TRAINER = ["README", "trainer"]
MODEL = "HuggingFaceTB/SmolLM2-135M"


def blocks(language, *pages):
    text = "".join(PAGES[page].read_text(encoding="utf-8") for page in pages or PAGES)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def test_no_page_with_python_is_left_out():
    tested = {*ON_OPTIMIZERS, *ON_WEIGHTS, *ON_TRAINER, "fsdp", "nvme", "tutorial"}
    assert {page for page in PAGES if blocks("python", page)} == tested


@pytest.mark.parametrize("page", ON_OPTIMIZERS)
def test_the_examples_on_optimizers_run_and_quantize(page):
    names, codes = {}, 0
    for example in blocks("python", page):
        exec(example, names)
        codes += dsquant.memory_report(names["optimizer"]).codes
    assert codes > 0


@pytest.mark.parametrize("page", ON_WEIGHTS)
def test_the_examples_on_weights_run_and_quantize(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny("llama").save_pretrained(MODEL)  # a folder outranks the hub
    names, quantized = {}, False
    for example in blocks("python", page):
        exec(example, names)
        modules = [each for each in names.values() if isinstance(each, torch.nn.Module)]
        quantized |= any(packing_of(layer) for module in modules for layer in module.modules())
    assert quantized


def in_a_training_script(page, folder):
    """What the examples take for granted is given to them."""
    from accelerate.state import AcceleratorState
    from torch.distributed.fsdp import fully_shard

    model = tiny("llama")
    data = [{"input_ids": tokens, "labels": tokens} for tokens in TOKENS]
    names = {"model": model, "data": data, "fully_shard": fully_shard, "dsquant": dsquant}
    if page in ON_TRAINER:
        names["args"] = transformers.TrainingArguments(folder, max_steps=1, use_cpu=True)
    sizes = []
    for example in blocks("python", page):
        exec(example, given := dict(names))
        if "trainer" in given:
            given["trainer"].train()
            given["optimizer"] = given["trainer"].optimizer
        elif page == "fsdp":
            model(TOKENS, labels=TOKENS).loss.backward()
            given["optimizer"].step()
        if "optimizer" in given:
            sizes.append(dsquant.memory_report(given["optimizer"]).codes)
        else:
            sizes.append(sum(bool(packing_of(layer)) for layer in given["model"].modules()))
    AcceleratorState._reset_state(reset_partial_state=True)
    return sizes


@pytest.mark.slow
@pytest.mark.parametrize("page", [*ON_TRAINER, "fsdp"])
def test_the_examples_for_training_scripts_run_and_quantize(ranks, page, tmp_path):
    tiny("llama").save_pretrained(tmp_path / MODEL)
    (sizes,) = ranks(1).run(from_folder, tmp_path, in_a_training_script, page, str(tmp_path))
    assert min(sizes) > 0


def from_folder(folder, function, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return function(*args)


def from_nvme(folder):
    set_up()
    (example,) = blocks("python", "nvme")
    names = {"prompt": TOKENS[:1, :2]}
    exec(example.replace("/local/nvme", folder), names)
    return len(swap_files(names["engine"])), names["tokens"].shape[1]


@pytest.mark.slow
@needs_nvme
def test_the_example_on_nvme_generates_from_swap_files(ranks, tmp_path):
    tiny("llama", eos_token_id=None, intermediate_size=2**15).save_pretrained(tmp_path / MODEL)
    for files, length in ranks(2).run(from_folder, tmp_path, from_nvme, str(tmp_path)):
        assert files
        assert length == 22


def as_launched(script, arguments):
    """What the script prints and logs, its warnings, and its weights at the end."""
    set_up()
    printed, names = io.StringIO(), {}
    with (
        mock.patch.object(sys, "argv", ["train.py", *arguments]),
        mock.patch.object(
            logging.getLogger("dsquant"), "handlers", [logging.StreamHandler(printed)]
        ),
        contextlib.redirect_stdout(printed),
        warnings.catch_warnings(record=True, action="always") as warned,
    ):
        exec(script, names)
    lines = re.findall(r"^(?:step |dsquant: ).*", printed.getvalue(), re.MULTILINE)
    weights = torch.cat([param.detach().flatten() for param in names["model"].parameters()])
    names["engine"].destroy()
    return lines, [str(each.message) for each in warned], weights


def words(lines):
    return [float(w) if re.fullmatch(r"\d+\.\d{3}", w) else w for w in " ".join(lines).split()]


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(ranks, tmp_path):
    plain, added = blocks("python", "tutorial")
    before, after = blocks("json", "tutorial")
    runs = []
    for session in blocks("console", "tutorial"):
        command, *shown = session.splitlines()
        (tmp_path / "ds.json").write_text(after if runs else before)
        job = added + plain if runs else plain, command.partition("train.py")[2].split()
        (lines, *results), _ = ranks(2).run(from_folder, tmp_path, as_launched, *job)
        assert words(lines) == pytest.approx(words(shown), abs=0.01)
        runs.append(results)
    _, _, (_, resumed), (_, uninterrupted), (warned, _) = runs
    assert torch.equal(resumed, uninterrupted)
    assert any("is converting" in message for message in warned)


def test_the_commands_parse(monkeypatch):
    monkeypatch.chdir(ROOT)
    lines = "".join(blocks("sh")).replace("\\\n", " ").replace("BITS", "8").splitlines()
    commands = [
        re.sub(r"^(.* )?launch(/\S+\.sh( HOSTFILE)?)? (?=--[cd])", "dsquant train ", line)
        for line in lines
        if "accelerate" not in line
    ]
    found = [re.search(r"(?:^|-m )dsquant (\w.*)", command) for command in commands]
    parsed = [cli.parse(shlex.split(match[1], comments=True)) for match in found if match]
    assert len({arguments.run for arguments in parsed}) == 7


def test_the_configs_are_valid():
    from dsquant.deepspeed.config import block
    from dsquant.deepspeed.config.misspellings import refuse_misspelt_keys
    from dsquant.deepspeed.optimizer import stock

    for config in map(json.loads, blocks("json")):
        refuse_misspelt_keys(config, "the example", own=["lora"])
        block.read_weights(config)
        stock.block_to_build(config)


def test_the_index_lists_every_page():
    assert len(PAGES) == len(FILES), "two pages have the same name"
    listed = {INDEX.parent / file for file in re.findall(r"\]\(([^)#]+)", INDEX.read_text())}
    assert set(FILES) - listed == {ROOT / "README.md", INDEX}


def test_pages_that_the_code_names_exist():
    for folder in ("dsquant", "tests", "benchmarks", "examples"):
        for source in (ROOT / folder).rglob("*.py"):
            for page in re.findall(r"docs/[\w/-]+\.md", source.read_text(encoding="utf-8")):
                assert (ROOT / page).exists(), (source, page)


def test_links_and_named_configs_exist():
    for page in PAGES.values():
        text = page.read_text(encoding="utf-8")
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                anchors = {re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles}
                assert anchor in anchors, (page.name, file, anchor)
        for config in re.findall(r"(?:configs|examples)/[\w/]+\.(?:json|yaml|py)", text):
            assert (ROOT / config).exists(), (page.name, config)
