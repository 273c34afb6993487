import re

import pytest

import dsquant
from tests.support import ROOT


@pytest.mark.parametrize("page", ["README.md", "docs/optimizers.md"])
def test_the_example_runs_and_quantizes(page):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    names = {}
    exec(example, names)
    assert dsquant.memory_report(names["optimizer"]).codes > 0


def test_links_and_named_configs_exist():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = page.read_text()
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", text):
            assert (page.parent / target).exists(), (page.name, target)
        for config in re.findall(r"configs/\w+\.(?:json|yaml)", text):
            assert (ROOT / config).exists(), (page.name, config)
