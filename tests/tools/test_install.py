"""The package as users get it: installed away from the checkout, with what it declares."""

import ast
import configparser
import re
import shutil
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dsquant import cli
from tests.recipes.commands import run, summary
from tests.support import ROOT, exhaustive

# The installed script, and then where each of the package's modules came from.
SCRIPT = """
import runpy, sys
try:
    runpy.run_path(sys.argv.pop(1), run_name="__main__")
finally:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "dsquant":
            print("imported", module.__file__)
"""
HELP = """
import contextlib, sys
from dsquant import cli
for command in ["", *sys.argv[1:]]:
    with contextlib.suppress(SystemExit):
        cli.main(f"{command} --help".split())
print("imported", {"deepspeed", "transformers", "peft", "torch._dynamo"} & sys.modules.keys())
"""


def files_of(package):
    found = (path for path in package.rglob("*") if path.is_file())
    return {path.relative_to(package) for path in found if "__pycache__" not in path.parts}


def wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", source)  # by way of the sdist
    (built,) = source.glob("dist/*.whl")
    return built


def git_url(source):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run("git", *identity, *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("distribute", "engine"),
    [(wheel, ()), exhaustive(git_url, ("--config", ROOT / "configs/fsdp2_adamw8bit.yaml"))],
    ids=["wheel", "git"],
)
def test_an_installed_copy_trains_on_the_compiled_kernel(tmp_path, distribute, engine):
    source, target = tmp_path / "source", tmp_path / "target"
    shutil.copytree(ROOT / "dsquant", source / "dsquant", ignore=lambda *_: ["__pycache__"])
    for name in ("setup.cfg", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-compile")
    run(sys.executable, "-m", "pip", "install", *offline, "--target", target, distribute(source))
    shutil.rmtree(source)
    assert files_of(target / "dsquant") == files_of(ROOT / "dsquant")

    (tmp_path / "text").write_text("the quick brown fox " * 20)
    arguments = ("--data", "text", "--sequence-length", 8, "--steps", 2, "--output", "run")
    command = (sys.executable, "-c", SCRIPT, target / "bin/dsquant", "train", *engine, *arguments)
    printed = run(*command, cwd=tmp_path, PYTHONPATH=str(target), DSQUANT_BACKEND="")
    imported = [Path(file) for file in re.findall(r"^imported (.+)", printed, re.MULTILINE)]
    assert target / "dsquant/kernels/cpu/build.py" in imported
    assert all(file.is_relative_to(target) for file in imported)
    assert summary(tmp_path / "run")["backend"] == "cpu"


def test_every_import_is_declared():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lines = setup["options"]["install_requires"] + setup["options.extras_require"]["lora"]
    declared = {canonicalize_name(Requirement(line).name) for line in lines.strip().splitlines()}
    imported = set()
    for path in (ROOT / "dsquant").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    owners = metadata.packages_distributions()
    # torch brings its own Triton, and accelerate is joined only once the user has imported it.
    for name in imported - sys.stdlib_module_names - {"dsquant", "triton", "accelerate"}:
        assert declared & set(map(canonicalize_name, owners[name])), name


@pytest.mark.slow
def test_help_imports_no_engine():
    commands = ["train", "generate", "quantize", "convert", "plan", "doctor"]
    printed = run(sys.executable, "-c", HELP, *commands)
    assert all(f"usage: dsquant {command}" in printed for command in commands)
    assert "imported set()" in printed


def test_the_rank_that_deepspeed_puts_before_the_command_is_taken():
    assert cli.parse(["--local_rank=1", "train", "--steps", "3"]).steps == 3
