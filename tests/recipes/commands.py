"""Running the commands as a user does."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path

from tests.ranks import free_port
from tests.support import ROOT

BIN = Path(sys.executable).parent
ENVIRONMENT = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}


def run(*command, cwd=ROOT, **environment):
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**ENVIRONMENT, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stdout[-4000:]
    return done.stdout


def deepspeed_launch(*arguments):
    ranks = ("--num_accelerators", 2, "--master_port", free_port())
    return run(BIN / "deepspeed", *ranks, "launch", *arguments)


def configs(lora=False, nvme=False):
    """The training configs of one kind. Between them, the tests ask for every kind."""
    found = sorted((ROOT / "configs").glob("*.*"))
    return [path for path in found if ("lora" in path.name, "nvme" in path.name) == (lora, nvme)]


def generation_configs(nvme=False):
    found = sorted((ROOT / "configs/generate").iterdir())
    return [path for path in found if ("nvme" in path.name) == nvme]


def with_flag(config):
    return "--config" if config.suffix == ".yaml" else "--deepspeed_config", config


def train_in_rank(*arguments):
    return command_in_rank("train", *arguments)


def command_in_rank(*arguments):
    """`dsquant` inside a rank of a RankPool. Gives the error's text, or None."""
    import deepspeed

    from dsquant import DSQuantError, cli

    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    parsed = cli.parse(list(map(str, arguments)))
    try:
        parsed.run(parsed)
    except DSQuantError as error:
        return str(error)


def error_of(ranks, *arguments):
    first, *others = ranks(2).run(train_in_rank, *arguments)
    assert others == [first] * len(others)
    return first


def edited(engine, folder, old, new):
    flag, path = engine
    assert old in path.read_text()
    (folder / path.name).write_text(path.read_text().replace(old, new))
    return flag, folder / path.name


def printed_in_rank(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        error = command_in_rank(*arguments)
    return error or output.getvalue()


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def losses(folder):
    return [(record["step"], record["loss"]) for record in metrics(folder)]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())
