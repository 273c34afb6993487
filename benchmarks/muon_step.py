"""Muon's step beside torch.optim.Muon's, and how a rank's share of it falls with the ranks.

The parameters are the hidden matrices of a Llama's layers. On a CPU without bfloat16 arithmetic
PyTorch's Muon emulates it, so it is also timed with its products in float32, as dsquant's then are.
CPU ranks may share cores, so their time is the processor's, and not the clock's.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.utils.flop_counter import FlopCounterMode

import dsquant
from dsquant.kernels.backends import fastest_device
from dsquant.kernels.newton_schulz import product_dtype

DEVICE = fastest_device()
ON_CPU = DEVICE.type == "cpu"
Place = Callable[[torch.Tensor], torch.Tensor]


def matrices(width: int, layers: int, place: Place = lambda x: x) -> list[torch.nn.Parameter]:
    torch.manual_seed(0)
    inner, params = width * 11 // 4, []
    for shape in ([(width, width)] * 4 + [(inner, width)] * 2 + [(width, inner)]) * layers:
        params.append(torch.nn.Parameter(place(torch.randn(shape, device=DEVICE))))
        params[-1].grad = place(torch.randn(shape, device=DEVICE))
    return params


def seconds(step: Callable[[], None], clock: Callable[[], float] = time.perf_counter) -> float:
    if not ON_CPU:
        torch.accelerator.synchronize()
    start = clock()
    step()
    if not ON_CPU:
        torch.accelerator.synchronize()
    return clock() - start


def compare(label: str, width: int, layers: int, repeats: int, in_float32: bool = False) -> None:
    """The two take turns, so that a change in the machine's load hits both."""
    theirs = torch.optim.Muon(matrices(width, layers))
    ours = dsquant.Muon(matrices(width, layers), use_muon=True)
    cast = torch.clone if in_float32 else torch.Tensor.bfloat16
    with mock.patch.object(torch.Tensor, "bfloat16", lambda tensor: cast(tensor)):
        pairs = [(seconds(theirs.step), seconds(ours.step)) for _ in range(1 + repeats)][1:]
    slow, fast = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
    print(f"| {label} | {width} | {layers} | {slow:.1f} | {fast:.1f} | {fast / slow:.2f} |")


def on_rank(rank: int, ranks: int, store: str, args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    if not ON_CPU:
        torch.accelerator.set_device_index(rank)
    backend = dist.get_default_backend_for_device(DEVICE)
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=ranks)
    mesh = init_device_mesh(DEVICE.type, (ranks,))
    params = matrices(
        args.width,
        args.layers,
        lambda whole: distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None),
    )
    optimizer = dsquant.Muon(params, use_muon=True)
    optimizer.step()
    with FlopCounterMode(display=False) as counter:
        optimizer.step()
    clock = time.process_time if ON_CPU else time.perf_counter
    took = statistics.median(seconds(optimizer.step, clock) for _ in range(args.repeats))
    found = [None] * ranks
    dist.all_gather_object(found, (counter.get_total_flops(), took))
    if rank == 0:
        flops, times = zip(*found, strict=True)
        print(f"| {ranks} | {max(flops) / sum(flops):.1%} | {1000 * max(times):.0f} |", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=256 if ON_CPU else 2048)
    parser.add_argument("--layers", type=int, default=4 if ON_CPU else 16)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    print("| torch.optim.Muon | Width | Layers | Its step, ms | dsquant 8-bit, ms | Ratio |")
    print("|---|---:|---:|---:|---:|---:|")
    if product_dtype(DEVICE) == torch.bfloat16:
        compare("as it is", args.width, args.layers, args.repeats)
    else:
        compare("as it is", args.width // 2, 1, 2)  # smaller, since emulating is slow
        compare("products in float32", args.width, args.layers, args.repeats, in_float32=True)

    print("\n| Ranks | Busiest rank's share of the products | Its step, ms |")
    print("|---:|---:|---:|", flush=True)
    most = 4 if ON_CPU else torch.accelerator.device_count()
    for ranks in (2**n for n in range(most.bit_length())):
        with tempfile.TemporaryDirectory() as folder:
            given = ranks, str(Path(folder) / "store"), args
            method = "fork" if ON_CPU else "spawn"  # a fork spares each rank its imports
            torch.multiprocessing.start_processes(on_rank, given, ranks, start_method=method)


if __name__ == "__main__":
    main()
