"""The compiler, the GPUs, and a real step of the optimizer on each kind of device."""

import os
import shutil
import subprocess
import warnings
from collections.abc import Iterator

import torch

from dsquant import AdamW, kernels
from dsquant.cli.doctor import packages
from dsquant.cli.doctor.findings import Finding
from dsquant.kernels.cpu import build
from dsquant.optim.memory import format_bytes

COMPILER_CURE = "Install g++ or clang++ with OpenMP, or name it in CXX. Check DSQUANT_CXXFLAGS."
GPU_CURE = "Install a CUDA build of torch that suits the driver, with the Triton that it pins."


def on_cpu() -> Iterator[Finding]:
    try:
        compiler = build.toolchain().command[0]
    except build.BuildError as error:
        yield Finding("FAIL", "compiler", str(error), COMPILER_CURE)
    else:
        yield Finding("ok", "compiler", f"{compiler}: {_first_line(compiler, '--version')}")
    if (folder := build.configured_cache_folder()) == build.cache_folder():
        yield Finding("ok", "kernel cache", str(folder))
    else:
        detail = f"cannot write to {folder}, so every process compiles its kernels anew"
        yield Finding("warn", "kernel cache", detail, "Set DSQUANT_CACHE_DIR to a writable folder.")
    yield check_step(torch.device("cpu"), "CPU kernels", COMPILER_CURE)


def on_gpu() -> Iterator[Finding]:
    if not torch.cuda.is_available():
        yield _without_gpu()
        return
    for number in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(number)
        detail = f"{gpu.name}, {format_bytes(gpu.total_memory)}, sm_{gpu.major}{gpu.minor}"
        yield Finding("ok", f"GPU {number}", detail)
    if triton := packages.requirements().get("triton"):
        yield packages.version(triton)
    yield check_step(torch.device("cuda"), "GPU kernels", GPU_CURE)


def _without_gpu() -> Finding:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return Finding("note", "GPU", "CUDA_VISIBLE_DEVICES hides any, so training runs on the CPU")
    listed = shutil.which("nvidia-smi") and _first_line("nvidia-smi", "--list-gpus")
    if not (listed and listed.startswith("GPU")):
        return Finding("note", "GPU", "none, so training runs on the CPU and needs no Triton")
    detail = (
        f"the driver lists {listed.partition(' (')[0]}, and torch {torch.__version__} sees none"
    )
    return Finding("FAIL", "GPU", detail, f"Check CUDA_VISIBLE_DEVICES. {GPU_CURE}")


def _first_line(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    return done.stdout.partition("\n")[0]


def check_step(device: torch.device, subject: str, cure: str) -> Finding:
    """Under a constant gradient, each step of Adam moves every weight by the learning rate."""
    weight = torch.nn.Parameter(torch.zeros(8192, device=device))
    weight.grad = torch.linspace(1, 2, len(weight), device=device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        backend = kernels.backend_for(device).NAME
    optimizer = AdamW([weight], lr=1.0, weight_decay=0.0, bits=8)
    optimizer.step()
    optimizer.step()
    if not (error := (weight.detach() + 2).abs().max().item()) < 0.1:
        detail = f"the {backend} backend's 8-bit AdamW steps are wrong by {error:.3g}"
        return Finding("FAIL", subject, detail, cure)
    if backend != "reference":
        return Finding("ok", subject, f"the {backend} backend built and ran 8-bit AdamW steps")
    if caught:
        return Finding("FAIL", subject, str(caught[-1].message), cure)
    detail = "the reference backend ran 8-bit AdamW steps, and is many times slower"
    return Finding("warn", subject, detail, "Unset DSQUANT_BACKEND.")
