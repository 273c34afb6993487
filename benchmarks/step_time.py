"""Time `step()` beside the peers, interleaved in one run. Prints a Markdown table."""

import argparse
import importlib
import platform
import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import cpuinfo
import torch
import transformers

import dsquant

Factory = Callable[[list[torch.nn.Parameter]], torch.optim.Optimizer]


def peer(path: str, **settings: Any) -> Factory:
    module, _, name = path.rpartition(".")
    return lambda params: getattr(importlib.import_module(module), name)(params, **settings)


def contenders(device: str) -> dict[str, Factory]:
    """The first is the baseline."""
    cpu_adam = {"DeepSpeedCPUAdam fp32": peer("deepspeed.ops.adam.DeepSpeedCPUAdam")}
    flash = {"FlashOptim AdamW 8-bit": peer("flashoptim.FlashAdamW", master_weight_bits=None)}
    return {
        **(cpu_adam if device == "cpu" else {}),
        "torch fused AdamW": partial(torch.optim.AdamW, fused=True),
        "dsquant AdamW 8-bit": dsquant.AdamW,
        "dsquant AdamW 4-bit": partial(dsquant.AdamW, bits=4),
        "dsquant AdEMAMix 8-bit": dsquant.AdEMAMix,
        **({} if device == "cpu" else flash),
        "bitsandbytes AdamW 8-bit": peer("bitsandbytes.optim.AdamW8bit"),
        "bitsandbytes AdEMAMix 8-bit": peer("bitsandbytes.optim.AdEMAMix8bit"),
        "torchao AdamW 8-bit": peer("torchao.optim.AdamW8bit"),
        "torchao AdamW 4-bit": peer("torchao.optim.AdamW4bit"),
    }


def shapes_of(work: str, power: int) -> list[tuple[int, ...]]:
    if work == "flat":
        return [(2**power,)]
    if work == "lora":
        return [(16, 2048), (2048, 16)] * 224
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    return [tuple(param.shape) for param in model.parameters()]


def timed_step(optimizer: torch.optim.Optimizer, device: str) -> float:
    began = time.perf_counter()
    optimizer.step()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--work", choices=("flat", "gpt2", "lora"), default="flat")
    parser.add_argument("--power", type=int, default=26, help="flat: 2**power elements")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--skip", nargs="*", default=[], help="leave out names that start so")
    args = parser.parse_args()

    dtype, shapes = getattr(torch, args.dtype), shapes_of(args.work, args.power)
    grads = [torch.randn(shape, device=args.device, dtype=dtype) / 100 for shape in shapes]
    optimizers = {}
    print("The first run builds DeepSpeed's and torchao's kernels, which takes minutes.\n")
    for name, factory in contenders(args.device).items():
        if name.startswith(tuple(args.skip)):
            continue
        params = [torch.nn.Parameter(torch.randn_like(grad)) for grad in grads]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.clone()
        try:
            optimizers[name] = factory(params)
        except ImportError as error:
            print(f"{name} is left out: {error}")
            continue
        for _ in range(2):
            timed_step(optimizers[name], args.device)

    seconds: dict[str, list[float]] = {name: [] for name in optimizers}
    for _ in range(args.repeats):
        for name, optimizer in optimizers.items():
            seconds[name].append(timed_step(optimizer, args.device))

    processor = cpuinfo.get_cpu_info().get("brand_raw", platform.machine())
    cpu = f"{processor}, {torch.get_num_threads()} threads"
    hardware = torch.cuda.get_device_name() if args.device == "cuda" else cpu
    backend = dsquant.kernels.backend_for(torch.device(args.device)).NAME
    print(
        f"{args.work}, {args.dtype}, on {hardware}; torch {version('torch')}; backend {backend}\n"
    )
    baseline = next(iter(seconds))
    print(f"| Optimizer | Median ms | Fastest ms | Against {baseline} |\n|---|---:|---:|---:|")
    for name, times in seconds.items():
        median = statistics.median(times)
        ratio = median / statistics.median(seconds[baseline])
        print(f"| {name} | {median * 1e3:.1f} | {min(times) * 1e3:.1f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
