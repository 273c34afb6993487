import re

import pytest
import torch

import dsquant
from dsquant.weights import packing_of
from tests.hf.support import tiny
from tests.support import ROOT


def python_examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/optimizers.md", "docs/migrating.md"])
def test_the_examples_on_optimizers_run_and_quantize(page):
    names, codes = {}, 0
    for example in python_examples(page):
        exec(example, names)
        codes += dsquant.memory_report(names["optimizer"]).codes
    assert codes > 0


@pytest.mark.parametrize("page", ["weights", "observers", "models", "fp-quant"])
def test_the_examples_on_weights_run_and_quantize(page, tmp_path, monkeypatch):
    examples = python_examples(f"docs/{page}.md")
    monkeypatch.chdir(tmp_path)
    tiny("llama").save_pretrained("HuggingFaceTB/SmolLM2-135M")  # a folder outranks the hub
    names, quantized = {}, False
    for example in examples:
        exec(example, names)
        modules = [each for each in names.values() if isinstance(each, torch.nn.Module)]
        quantized |= any(packing_of(layer) for module in modules for layer in module.modules())
    assert quantized


def test_links_and_named_configs_exist():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = page.read_text()
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", text):
            assert (page.parent / target).exists(), (page.name, target)
        for config in re.findall(r"configs/[\w/]+\.(?:json|yaml)", text):
            assert (ROOT / config).exists(), (page.name, config)
