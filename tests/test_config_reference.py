"""docs/reference/config.md against the schemas."""

import inspect
import re

import pytest
import yaml

from dsquant import config
from dsquant.cli.train import fsdp_settings
from dsquant.config import syntax
from dsquant.formats import packing
from dsquant.hf.lora import LoraSettings
from dsquant.optim.build import registry, replace
from dsquant.weights.settings import WeightSettings
from tests.support import ROOT

PAGE = (ROOT / "docs/reference/config.md").read_text()
REQUIRED = inspect.Parameter.empty


def defaults(schema):
    fields = schema.model_fields.items()
    return {key: REQUIRED if field.is_required() else field.default for key, field in fields}


def format_options():
    return {
        key: argument.default
        for format in packing.FORMATS
        for key, argument in inspect.signature(
            packing._implementation(format).create
        ).parameters.items()
        if argument.default is not REQUIRED
    }


def documented(heading):
    """A default in words stands for None."""
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    words = {"required": REQUIRED}
    return {
        key: yaml.safe_load(default.strip("`")) if "`" in default else words.get(default)
        for key, default in re.findall(r"^\| `(\w+)` \| ([^|]*?) ?\|", section, re.MULTILINE)
    }


BLOCKS = {
    "`dsquant.optimizer`": defaults(replace.OptimizerBlock),
    "`optimizer`": dict.fromkeys(registry._BLOCK_KEYS) | {"type": REQUIRED, "params": {}},
    "`groups`": defaults(config.GroupPatterns),
    "`weights`": defaults(WeightSettings) | format_options(),
    "`lora`": defaults(LoraSettings),
    "YAML": defaults(fsdp_settings.Settings),
}


@pytest.mark.parametrize("heading", BLOCKS)
def test_every_key_is_there_with_its_default(heading):
    assert documented(heading) == BLOCKS[heading]


def test_the_limits_are_stated():
    assert f"larger than {syntax.MOST_BYTES // 1024} KiB" in PAGE
    assert f"more than {syntax.MOST_LEVELS} deep" in PAGE


def test_the_examples_are_accepted(tmp_path):
    from dsquant.deepspeed.config import block
    from dsquant.deepspeed.config.settings import read

    for kind, text in re.findall(r"```(json|yaml)\n(.*?)```", PAGE, re.DOTALL):
        (tmp_path / f"example.{kind}").write_text(text)
    assert block.read_optimizer(read(tmp_path / "example.json")).bits == 8
    assert fsdp_settings.read_config(tmp_path / "example.yaml").accumulation_on(2) == 4
