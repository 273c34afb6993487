"""`dsquant.run`, in processes of its own, and under DeepSpeed's launcher."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ranks import free_port
from tests.support import ROOT

pytestmark = pytest.mark.slow

REPORT = """
import json, sys
import neighbour
loaded = [name for name in ("deepspeed", "accelerate", "transformers") if name in sys.modules]
main = vars(sys.modules["__main__"]) is globals()
print(json.dumps([__name__, main, __file__, sys.argv[1:], sys.path[0], loaded]))
"""
STEP = """
import torch
torch.optim.Adam([torch.zeros(1)]).step()
print("stepped")
"""
# DeepSpeed's shared-memory op takes a long build on CPUs, and leaves files in /dev/shm.
WITHOUT_SHARED_MEMORY = """
import runpy
import deepspeed
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
runpy.run_path({example!r}, run_name="__main__")
"""


def run(*command, cwd):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    program = Path(sys.executable).with_name(command[0])
    command = [str(word) for word in (program, *command[1:])]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def test_the_script_starts_as_under_python_and_a_run_without_dsquant_fails(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "neighbour.py").touch()
    (folder / "train.py").write_text(REPORT + "sys.exit(0)")
    flags = ["--bits", "3", "--", "-m", "a b"]
    ours = ["python", "-m", "dsquant.run", "--local_rank=1"]
    done = run(*ours, "project/train.py", *flags, cwd=tmp_path)
    plain = run("python", "project/train.py", "--local_rank=1", *flags, cwd=tmp_path)
    assert json.loads(done.stdout) == json.loads(plain.stdout)
    assert done.returncode == 1
    assert "dsquant took no part" in done.stderr


def test_a_module_is_stopped_before_its_first_unquantized_step(tmp_path):
    (tmp_path / "train.py").write_text("import sys; print(__name__, sys.argv[1:])" + STEP)
    done = run("python", "-m", "dsquant.run", "-m", "train", "--x", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "__main__ ['--x']\n")
    assert "this Adam is about to step with its state unquantized" in done.stderr


@pytest.mark.exhaustive
def test_deepspeed_launches_the_trainer_example(tmp_path):
    launcher = ["deepspeed", "--num_accelerators", 1, "--master_port", free_port()]
    example = str(ROOT / "examples/with_trainer.py")
    (tmp_path / "train.py").write_text(WITHOUT_SHARED_MEMORY.format(example=example))
    flags = ["--deepspeed", ROOT / "examples/zero2_offload.json", "--max_steps", 2]
    done = run(*launcher, "--module", "dsquant.run", "train.py", *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "8-bit AdamW state takes" in done.stdout + done.stderr
    assert (tmp_path / "runs/trainer/model.safetensors").exists()
