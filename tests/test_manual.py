import re

import pytest
import torch

import dsquant
from dsquant.weights import packing_of
from tests.hf.support import tiny
from tests.support import ROOT


@pytest.mark.parametrize("page", ["README.md", "docs/optimizers.md"])
def test_the_example_runs_and_quantizes(page):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    names = {}
    exec(example, names)
    assert dsquant.memory_report(names["optimizer"]).codes > 0


@pytest.mark.parametrize("page", ["weights", "observers", "models", "fp-quant"])
def test_the_examples_on_weights_run_and_quantize(page, tmp_path, monkeypatch):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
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
