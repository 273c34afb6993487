"""Time `step()` beside the peers, interleaved in one run. Prints tables and draws a chart."""

import argparse
import importlib
import multiprocessing
import os
import platform
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cpuinfo
import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import dsquant

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Factory = Callable[[list[torch.nn.Parameter]], torch.optim.Optimizer]
Shapes = list[tuple[int, ...]]

LORA = [(16, 2048), (2048, 16)] * 224
WORK = {
    "cpu": ["flat", "flat bf16", "gpt2", "lora", "lora dtensor"],
    "cuda": [
        "flat",
        "llama",
        "flat bf16",
        "llama bf16",
        "gpt2",
        "gpt2 dtensor",
        "lora",
        "lora dtensor",
    ],
}


def peer(path: str, **settings: Any) -> Factory:
    module, _, name = path.rpartition(".")
    return lambda params: getattr(importlib.import_module(module), name)(params, **settings)


def contenders(work: str, slow_peers: bool) -> dict[str, Factory]:
    """The first is the baseline."""
    found: dict[str, Factory] = {}
    if DEVICE == "cpu" and "dtensor" not in work:
        found["DeepSpeedCPUAdam"] = peer("deepspeed.ops.adam.DeepSpeedCPUAdam")
    found["torch fused AdamW"] = partial(torch.optim.AdamW, fused=True)
    found["dsquant 8-bit"] = dsquant.AdamW
    found["dsquant 4-bit"] = partial(dsquant.AdamW, bits=4)
    found["dsquant AdEMAMix 8-bit"] = dsquant.AdEMAMix
    if "bf16" in work:
        found["dsquant 8-bit, 24-bit masters"] = partial(dsquant.AdamW, master_bits=24)
    if DEVICE == "cuda":
        bits = 24 if "bf16" in work else None
        found["FlashOptim 8-bit"] = peer("flashoptim.FlashAdamW", master_weight_bits=bits)
    if slow_peers and "dtensor" not in work and (DEVICE == "cuda" or work == "flat"):
        found["bitsandbytes 8-bit"] = peer("bitsandbytes.optim.AdamW8bit")
        found["bitsandbytes AdEMAMix 8-bit"] = peer("bitsandbytes.optim.AdEMAMix8bit")
        found["torchao 8-bit"] = peer("torchao.optim.AdamW8bit")
        found["torchao 4-bit"] = peer("torchao.optim.AdamW4bit")
    return found


def shapes_of(work: str) -> Shapes:
    if "flat" in work:
        return [(2**30 if DEVICE == "cuda" else 2**26,)]
    if "lora" in work:
        return LORA
    llama = dict(vocab_size=128256, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16)
    llama.update(num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
    config = transformers.GPT2Config() if "gpt2" in work else transformers.LlamaConfig(**llama)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    return [tuple(param.shape) for param in model.parameters()]


def parameters(shapes: Shapes, work: str = "") -> list[torch.nn.Parameter]:
    dtype, params = torch.bfloat16 if "bf16" in work else torch.float32, []
    mesh = init_device_mesh(DEVICE, (1,)) if "dtensor" in work else None
    for shape in shapes:
        pair = [torch.randn(shape, device=DEVICE, dtype=dtype) / scale for scale in (1, 100)]
        weight, grad = (distribute_tensor(t, mesh, [Shard(0)]) if mesh else t for t in pair)
        params.append(torch.nn.Parameter(weight))
        params[-1].grad = grad
    return params


def seconds(call: Callable[[], Any]) -> float:
    began = time.perf_counter()
    call()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - began


def medians(calls: dict[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """In milliseconds. Calls that take over two seconds drop out after three turns."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(-2, repeats):
        for name, call in calls.items():
            if turn < 3 or times[name][-1] < 2:
                times[name].append(seconds(call))
    return {name: 1e3 * statistics.median(taken[2:]) for name, taken in times.items()}


def compare(work: str, repeats: int, slow_peers: bool) -> dict[str, float]:
    print(f"Timing {work}.", flush=True)
    params, calls = parameters(shapes_of(work), work), {}
    for name, factory in contenders(work, slow_peers).items():
        try:
            calls[name] = factory(params).step
        except ImportError as error:
            print(f"{name} is left out: {error}")
    return medians(calls, repeats)


def table_and_chart(results: dict[str, dict[str, float]], chart: Path) -> None:
    names = list(dict.fromkeys(name for times in results.values() for name in times))
    print("\nMedian ms, and the ratio to the column's first.\n")
    print(f"| Optimizer | {' | '.join(results)} |\n|---|{'---:|' * len(results)}")
    for name in names:
        cells = [
            f"{times[name]:.1f} ({times[name] / next(iter(times.values())):.2f})"
            if name in times
            else ""
            for times in results.values()
        ]
        print(f"| {name} | {' | '.join(cells)} |")
    size, shape = (2.2 + 1.8 * len(results), 3.6), (1, len(results))
    figure, grid = plt.subplots(
        *shape, figsize=size, sharey=True, layout="constrained", squeeze=False
    )
    for axes, (work, times) in zip(grid[0], results.items(), strict=True):
        longest = 2.5 * next(iter(times.values()))
        for name, taken in times.items():
            color = "tab:blue" if name.startswith("dsquant") else "tab:gray"
            bar = axes.barh(names.index(name), min(taken, longest), color=color)
            axes.bar_label(bar, [f" {taken:.3g}" if taken < 1e3 else f" {taken:.0f}"], fontsize=8)
        axes.set(title=work, xlabel="ms a step", xlim=(0, 1.3 * longest), xticks=[])
        axes.set_yticks(range(len(names)), names)
    grid[0, 0].invert_yaxis()
    chart.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(chart, dpi=80)


def bandwidth(repeats: int) -> None:
    (param,) = parameters(shapes_of("flat"))
    optimizer, spare = dsquant.AdamW([param]), torch.empty_like(param)
    times = medians({"step": optimizer.step, "copy": lambda: spare.copy_(param.grad)}, repeats)
    moved = 3 * param.nbytes + 2 * dsquant.memory_report(optimizer).state
    step, copy = moved / times["step"] / 1e6, 2 * param.nbytes / times["copy"] / 1e6
    print(f"The flat 8-bit step moves {step:.0f} GB/s: {step / copy:.0%} of a copy's {copy:.0f}.")


def growth(repeats: int) -> None:
    size = shapes_of("flat")[0][0] // 4
    for label, few, many in [("size", [(size,)], [(10 * size,)]), ("tensors", LORA, LORA * 10)]:
        calls = {
            key: dsquant.AdamW(parameters(shapes)).step for key, shapes in enumerate((few, many))
        }
        times = medians(calls, repeats)
        print(f"Ten times the {label} takes {times[1] / times[0]:.1f} times as long.")


def host_time(repeats: int) -> None:
    """On tensors so small that only the work around the kernel is left."""
    for work in ("tensors", "dtensors"):
        params = parameters([(2, 32)] * len(LORA), work)
        ours, theirs = dsquant.AdamW(params, min_8bit_size=0), torch.optim.AdamW(params, fused=True)
        times = medians({"ours": ours.step, "theirs": theirs.step}, 10 * repeats)
        print(
            f"The host's time for {len(params)} {work} is {times['ours']:.2f} ms, and torch's "
            f"fused AdamW's {times['theirs']:.2f}."
        )


def first_step(cache: str) -> None:
    """In a new process, since compiled kernels stay loaded."""
    os.environ.update(DSQUANT_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
    taken = seconds(dsquant.AdamW(parameters([(768, 768), (768,)])).step)
    files = set(Path(cache).rglob("*"))
    later = dsquant.AdamW(parameters([(4099,), (333, 77), (2048, 16), (5,)]), lr=0.5)
    for _ in range(3):
        later.step()
    new = len(set(Path(cache).rglob("*")) - files)
    print(f"The first step takes {taken:.1f} s; other shapes and rates then compile {new} files.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="*", default=WORK[DEVICE], help=f"default: {WORK[DEVICE]}")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--quick", action="store_true", help="the table alone, without slow peers")
    parser.add_argument("--chart", type=Path, default=Path("runs/step-time.png"))
    args = parser.parse_args()
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    processor = cpuinfo.get_cpu_info().get("brand_raw", platform.machine())
    cpu = f"{processor}, {torch.get_num_threads()} threads"
    hardware = torch.cuda.get_device_name() if DEVICE == "cuda" else cpu
    kernels = dsquant.kernels.backend_for(torch.device(DEVICE)).NAME
    print(f"{hardware}; torch {version('torch')}; backend {kernels}")
    print("The first run builds DeepSpeed's and torchao's kernels, which takes minutes.")
    table_and_chart({w: compare(w, args.repeats, not args.quick) for w in args.work}, args.chart)
    if not args.quick:
        print()
        for measure in (bandwidth, growth, host_time):
            measure(args.repeats)
        with (
            tempfile.TemporaryDirectory() as cache,
            multiprocessing.get_context("spawn").Pool(1) as pool,
        ):
            pool.apply(first_step, (cache,))
            pool.close()
            pool.join()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
