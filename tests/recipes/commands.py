"""Running the commands as a user does."""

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


def train_in_rank(*arguments):
    """`dsquant train` inside a rank of a RankPool. Gives the error's text, or None."""
    import deepspeed

    from dsquant import DSQuantError, cli

    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    parsed = cli.parse(["train", *map(str, arguments)])
    try:
        parsed.run(parsed)
    except DSQuantError as error:
        return str(error)


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def losses(folder):
    return [(record["step"], record["loss"]) for record in metrics(folder)]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())
