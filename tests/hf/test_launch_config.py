"""The block in accelerate's YAML. A waiting process with its command line plays the launcher."""

import inspect
import os
import subprocess
import sys

import pytest

from dsquant import DSQuantError
from dsquant.hf import launch_config
from tests.support import ROOT

pytestmark = pytest.mark.slow


def block_under(monkeypatch, folder, program, *arguments):
    (folder / program).write_text("print(flush=True); input()")
    command = [sys.executable, str(folder / program), "launch", *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=ROOT / "examples", **pipes) as launcher:
        launcher.stdout.readline()
        monkeypatch.setattr(os, "getppid", lambda: launcher.pid)
        monkeypatch.setenv("ACCELERATE_CONFIG_DS_FIELDS", "zero_stage,dsquant")
        try:
            return launch_config.block()
        finally:
            launch_config._read_from_launcher.cache_clear()


@pytest.mark.parametrize("flags", [["--config_file", "zero3.yaml"], ["--config-file=zero3.yaml"]])
def test_the_block_is_read_from_the_launchers_file(monkeypatch, tmp_path, flags):
    assert block_under(monkeypatch, tmp_path, "accelerate", *flags) == {"optimizer": {"bits": 8}}


def test_a_block_out_of_reach_is_an_error(monkeypatch, tmp_path):
    with pytest.raises(DSQuantError, match="cannot find"):
        block_under(monkeypatch, tmp_path, "other", "--config_file", "zero3.yaml")


def test_the_launcher_still_passes_on_the_keys():
    from accelerate.utils import launch

    assert "ACCELERATE_CONFIG_DS_FIELDS" in inspect.getsource(launch.prepare_deepspeed_cmd_env)
