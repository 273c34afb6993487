"""`make smoke`: train, save and resume on two ranks under each engine, on this machine's GPUs.

Arguments name other files of configs/.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
# As modules, since a system's Python keeps their scripts in another folder than itself.
DEEPSPEED = sys.executable, "-m", "deepspeed.launcher.runner"
TORCHRUN = sys.executable, "-m", "torch.distributed.run"
CONFIGS = (
    "zero2_adamw8bit.json",
    "zero3_adamw8bit.json",
    "fsdp2_adamw8bit.yaml",
    "fsdp1_adamw8bit.yaml",
)
SAVED_AT, STEPS = 6, 12
GPU_TOLERANCE = 2e-3  # some GPU kernels sum in no fixed order
TIMEOUT = 600


class SmokeError(Exception):
    pass


def launch(config, gpus, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ("--master_addr", "127.0.0.1", "--master_port", probe.getsockname()[1])
    under_deepspeed = config.endswith(".json")
    if under_deepspeed and gpus != 1:  # this launcher starts no more ranks than there are GPUs
        # Given a count, it would also pass over CUDA_VISIBLE_DEVICES.
        launcher = (*DEEPSPEED, "--hostfile", os.devnull)
        launcher += () if gpus else ("--num_accelerators", 2)
    else:
        launcher = (*TORCHRUN, "--nproc_per_node", 2)
    flag = "--deepspeed_config" if under_deepspeed else "--config"
    command = (*launcher, *address, "launch", flag, f"configs/{config}", *arguments)
    with subprocess.Popen(
        list(map(str, command)),
        cwd=ROOT,
        env=environment(gpus),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=TIMEOUT)
        except subprocess.TimeoutExpired:
            process.terminate()  # the launcher then ends its ranks
            raise SmokeError(f"no end after {TIMEOUT} s") from None
    if process.returncode or "with 2 rank(s)" not in output:
        raise SmokeError(f"{' '.join(map(str, command))}\n{output[-6000:]}")
    return output


def environment(gpus):
    changes = {"DSQUANT_SHARE_GPU": "1" if gpus == 1 else "0"}
    if gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
        changes["CUDA_VISIBLE_DEVICES"] = ",".join(visible[:gpus])
    else:
        changes["DS_ACCELERATOR"] = "cpu"
    return {**os.environ, **changes}


def losses(folder):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["loss"] for line in lines]


def check(config, gpus, folder):
    whole, resumed = folder / "whole", folder / "resumed"
    common = ("--steps", STEPS, "--save-every", SAVED_AT, "--sequence-length", 32)
    launch(config, gpus, *common, "--output", whole)
    shutil.copytree(whole, resumed, ignore=shutil.ignore_patterns(f"step-{STEPS}", "summary.json"))
    if f"step-{SAVED_AT}" not in launch(config, gpus, *common, "--output", resumed, "--resume"):
        raise SmokeError(f"the second run did not resume from step {SAVED_AT}")

    expected, found = losses(whole), losses(resumed)
    difference = max(abs(a - b) for a, b in zip(expected, found, strict=True))
    if difference > (GPU_TOLERANCE if gpus else 0):
        raise SmokeError(f"the resumed losses differ:\n{found}\n{expected}")
    summary = json.loads((resumed / "summary.json").read_text())
    size, backend = summary["state_bytes_per_parameter"], summary["backend"]
    learnt = expected[-1] < expected[0] - 1
    if not learnt or size > 2.2 or backend != ("triton" if gpus else "cpu"):
        raise SmokeError(f"expected a falling loss, 8-bit state and a native kernel: {summary}")
    return (
        f"loss {expected[0]:.3f} to {expected[-1]:.3f}, resumed within {difference:.1g}, "
        f"{size:.2f} bytes per parameter, backend {backend}"
    )


def main():
    gpus = min(torch.cuda.device_count(), 2)
    modes = ("on the CPU, over gloo", "on one GPU, over gloo", "on two GPUs, over NCCL")
    print(f"Two ranks {modes[gpus]}", flush=True)
    failures = 0
    for config in sys.argv[1:] or CONFIGS:
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            try:
                result = f"ok: {check(config, gpus, Path(folder))}"
            except SmokeError as error:
                result, failures = f"FAILED: {error}", failures + 1
        print(f"{config:22}{time.monotonic() - began:4.0f} s  {result}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
