"""Time a few tokens through one linear layer, packed and in bfloat16. Prints a Markdown table."""

import argparse
import platform
import statistics
import time
from importlib.metadata import version

import cpuinfo
import torch
from torch.nn.functional import linear

import dsquant


def timed(inputs: torch.Tensor, weight: torch.Tensor, calls: int) -> float:
    began = time.perf_counter()
    for _ in range(calls):
        linear(inputs, weight)
    if inputs.is_cuda:
        torch.cuda.synchronize()
    return (time.perf_counter() - began) / calls


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--outputs", type=int, default=32768)
    parser.add_argument("--inputs", type=int, default=8192, help="the defaults are 144 MiB at INT4")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--formats", nargs="+", default=["int4", "int8"])
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()

    options = {"device": args.device, "dtype": torch.bfloat16}
    dense = torch.randn(args.outputs, args.inputs, **options).div_(args.inputs**0.5)
    packed = {name: dsquant.QuantizedWeight.from_float(dense, name) for name in args.formats}
    weights = {"bf16": dense, **packed}
    sizes = {"bf16": dense.nbytes, **{name: w.packing.nbytes for name, w in packed.items()}}

    processor = cpuinfo.get_cpu_info().get("brand_raw", platform.machine())
    cpu = f"{processor}, {torch.get_num_threads()} threads"
    hardware = torch.cuda.get_device_name() if dense.is_cuda else cpu
    backend = dsquant.kernels.backend_for(dense.device).NAME
    print(f"{tuple(dense.shape)}, on {hardware}; torch {version('torch')}; backend {backend}\n")
    print(
        "| Tokens | Weight | MiB | Median ms | GB/s | Times bf16's speed | Error of the product |"
    )
    print("|---:|---|---:|---:|---:|---:|---:|")
    calls = 20 if dense.is_cuda else 1
    for tokens in args.tokens:
        inputs, errors = torch.randn(tokens, args.inputs, **options), {}
        for name, weight in weights.items():  # also compiles
            rows = weight[:256]
            exact = inputs.double() @ (rows.dequantize() if name in packed else rows).double().T
            errors[name] = (linear(inputs, weight)[:, :256] - exact).norm() / exact.norm()
        seconds: dict[str, list[float]] = {name: [] for name in weights}
        for _ in range(args.repeats):
            for name, weight in weights.items():
                seconds[name].append(timed(inputs, weight, calls))
        for name, times in seconds.items():
            median = statistics.median(times)
            speed = statistics.median(seconds["bf16"]) / median
            print(
                f"| {tokens} | {name} | {sizes[name] / 2**20:.0f} | {median * 1e3:.3f} "
                f"| {sizes[name] / median / 1e9:.1f} | {speed:.2f} | {errors[name]:.1e} |"
            )


if __name__ == "__main__":
    main()
