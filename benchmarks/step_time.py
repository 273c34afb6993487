"""Time `step()` beside the peers, interleaved in one run. Prints tables and draws a chart."""

import argparse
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

import torch
import torch.distributed as dist
import transformers
from peers import Factory, peer, unless_a_peer_fails
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import dsquant

ON_GPU = torch.accelerator.is_available()
DEVICE = torch.accelerator.current_accelerator().type if ON_GPU else "cpu"
Shapes = list[tuple[int, ...]]

LORA = [(16, 2048), (2048, 16)] * 224
WORK = ["flat", "flat bf16", "gpt2", "lora", "lora dtensor"]
WORK += ["llama", "llama bf16", "gpt2 dtensor"] if ON_GPU else []


def contenders(work: str, slow_peers: bool) -> dict[str, Factory]:
    """The first is the baseline."""
    found: dict[str, Factory] = {}
    if not ON_GPU and "dtensor" not in work:
        found["DeepSpeedCPUAdam"] = peer("deepspeed.ops.adam.DeepSpeedCPUAdam")
    found["torch fused AdamW"] = partial(torch.optim.AdamW, fused=True)
    found["dsquant 8-bit"] = dsquant.AdamW
    found["dsquant 4-bit"] = partial(dsquant.AdamW, bits=4)
    found["dsquant AdEMAMix 8-bit"] = dsquant.AdEMAMix
    if "bf16" in work:
        found["dsquant 8-bit, 24-bit masters"] = partial(dsquant.AdamW, master_bits=24)
    if ON_GPU:
        bits = 24 if "bf16" in work else None
        found["FlashOptim 8-bit"] = peer("flashoptim.FlashAdamW", master_weight_bits=bits)
    if slow_peers and "dtensor" not in work and (ON_GPU or work == "flat"):
        found["bitsandbytes 8-bit"] = peer("bitsandbytes.optim.AdamW8bit")
        found["bitsandbytes AdEMAMix 8-bit"] = peer("bitsandbytes.optim.AdEMAMix8bit")
    if slow_peers and work.startswith("flat") and (ON_GPU or work == "flat"):  # a compile a shape
        found["torchao 8-bit"] = peer("torchao.optim.AdamW8bit")
        found["torchao 4-bit"] = peer("torchao.optim.AdamW4bit")
    return found


def shapes_of(work: str) -> Shapes:
    if "flat" in work:
        return [(2**29 if ON_GPU else 2**26,)]
    if "lora" in work:
        return LORA
    llama = dict(vocab_size=128256, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16)
    llama.update(num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
    if DEVICE == "cuda" and torch.cuda.mem_get_info()[1] < 48e9:  # all contenders' state must fit
        llama.update(num_hidden_layers=4)
    config = transformers.GPT2Config() if "gpt2" in work else transformers.LlamaConfig(**llama)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    return [tuple(param.shape) for param in model.parameters()]


def shrunk(shapes: Shapes) -> Shapes:
    return [tuple(min(size, 2 ** (14 // len(shape))) for size in shape) for shape in shapes[:16]]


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
    if ON_GPU:
        torch.accelerator.synchronize()
    return time.perf_counter() - began


def medians(calls: dict[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """In milliseconds. Calls that take over two seconds drop out after three turns."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(-2, repeats):
        for name, call in calls.items():
            if turn < 3 or times[name][-1] < 2:
                times[name].append(seconds(call))
    return {name: 1e3 * statistics.median(taken[2:]) for name, taken in times.items()}


def stepped_once(factory: Factory, params: list[torch.nn.Parameter]) -> Callable[[], Any]:
    optimizer = factory(params)
    optimizer.step()
    return optimizer.step


def compare(work: str, shapes: Shapes, repeats: int, slow_peers: bool) -> dict[str, float]:
    params, calls = parameters(shapes, work), {}
    for name, factory in contenders(work, slow_peers).items():
        if step := unless_a_peer_fails(name, partial(stepped_once, factory, params)):
            calls[name] = step
    times = medians(calls, repeats)
    print(f"{work}: {', '.join(f'{name} {ms:.2f}' for name, ms in times.items())}", flush=True)
    return times


def names_in(results: dict[str, dict[str, float]]) -> list[str]:
    return list(dict.fromkeys(name for times in results.values() for name in times))


def print_table(results: dict[str, dict[str, float]]) -> None:
    print("\nMedian ms, and the ratio to the column's first.\n")
    print(f"| Optimizer | {' | '.join(results)} |\n|---|{'---:|' * len(results)}")
    for name in names_in(results):
        cells = [
            f"{times[name]:.1f} ({times[name] / next(iter(times.values())):.2f})"
            if name in times
            else ""
            for times in results.values()
        ]
        print(f"| {name} | {' | '.join(cells)} |")


def draw_chart(results: dict[str, dict[str, float]], chart: Path) -> None:
    import matplotlib.pyplot as plt

    names = names_in(results)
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


def bandwidth(flat: Shapes, repeats: int) -> None:
    (param,) = parameters(flat)
    optimizer, spare = dsquant.AdamW([param]), torch.empty_like(param)
    times = medians({"step": optimizer.step, "copy": lambda: spare.copy_(param.grad)}, repeats)
    moved = 3 * param.nbytes + 2 * dsquant.memory_report(optimizer).state
    step, copy = moved / times["step"] / 1e6, 2 * param.nbytes / times["copy"] / 1e6
    print(f"The flat 8-bit step moves {step:.0f} GB/s: {step / copy:.0%} of a copy's {copy:.0f}.")


def growth(flat: Shapes, lora: Shapes, repeats: int) -> None:
    size = flat[0][0] // 4
    for label, few, many in [("size", [(size,)], [(10 * size,)]), ("tensors", lora, lora * 10)]:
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


def host_time_by_mode(repeats: int) -> None:
    """Gradient release works in the backward pass, so that pass's own time is subtracted."""

    def one_step(**options: bool) -> Callable[[], None]:
        params = parameters([(2, 32)] * len(LORA))
        optimizer = dsquant.AdamW(params, min_8bit_size=0, **options)
        optimizer.zero_grad()

        def call() -> None:
            torch.cat(params).square().sum().backward()
            if options:
                optimizer.step()
            optimizer.zero_grad()

        return call

    modes = {"an ordinary step": {"paged": False}, "gradient release": {"gradient_release": True}}
    modes |= {"paged state": {"paged": True}} if ON_GPU else {}
    calls = {"backward": one_step()} | {name: one_step(**mode) for name, mode in modes.items()}
    times = medians(calls, 10 * repeats)
    shown = (f"{times[name] - times['backward']:.2f} ms with {name}" for name in modes)
    print(f"After a backward pass it is {', '.join(shown)}.")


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


def hardware() -> str:
    if ON_GPU:
        return torch.cuda.get_device_name() if DEVICE == "cuda" else DEVICE
    import cpuinfo

    processor = cpuinfo.get_cpu_info().get("brand_raw", platform.machine())
    return f"{processor}, {torch.get_num_threads()} threads"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="*", default=WORK, help=f"default: {WORK}")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--quick", action="store_true", help="the table alone, without slow peers")
    parser.add_argument("--tiny", action="store_true", help="tiny tensors, for a rehearsal")
    parser.add_argument("--chart", type=Path, default=Path("runs/step-time.png"))
    parser.add_argument("--no-chart", action="store_true", help="do without matplotlib")
    args = parser.parse_args()
    if args.tiny:  # torchao would compile
        torch.compiler.set_stance("force_eager")
    backend = dist.get_default_backend_for_device(DEVICE)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    kernels = dsquant.kernels.backend_for(torch.device(DEVICE)).NAME
    print(f"{hardware()}; torch {version('torch')}; backend {kernels}")
    print("The first run builds DeepSpeed's and torchao's kernels, which takes minutes.")
    sized = shrunk if args.tiny else list
    results = {w: compare(w, sized(shapes_of(w)), args.repeats, not args.quick) for w in args.work}
    if results:
        print_table(results)
    if results and not args.no_chart:
        draw_chart(results, args.chart)
    if not args.quick:
        print()
        bandwidth(sized(shapes_of("flat")), args.repeats)
        growth(sized(shapes_of("flat")), sized(LORA), args.repeats)
        host_time(args.repeats)
        host_time_by_mode(args.repeats)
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
