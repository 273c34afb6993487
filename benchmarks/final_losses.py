"""One held-out loss for each kind of state and seed. Each is kept in a file of its own, so runs
can be interrupted, or shared between processes.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from peers import Factory, peer, unless_a_peer_fails

import dsquant

BASELINE = "torch fp32"
OPTIMIZERS: dict[str, Factory] = {
    BASELINE: partial(torch.optim.AdamW, fused=True),
    "dsquant 32-bit": partial(dsquant.AdamW, bits=32),  # what the order of rounding alone does
    "dsquant 8-bit": dsquant.AdamW,
    "dsquant 4-bit": partial(dsquant.AdamW, bits=4),
    "torchao 8-bit": peer("torchao.optim.AdamW8bit"),
    "torchao 4-bit": peer("torchao.optim.AdamW4bit"),
}


def argument_parser(description: str, steps: int, results: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="*", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--results", type=Path, default=Path(results), help="keeps finished runs")
    return parser


def compare(final_loss: Callable[[Factory, int], float], args: argparse.Namespace) -> None:
    args.results.mkdir(parents=True, exist_ok=True)
    for seed in args.seeds:
        for name in args.only:
            if not (record := args.results / f"{name}, seed {seed}.json").exists():
                loss = unless_a_peer_fails(name, partial(final_loss, OPTIMIZERS[name], seed))
                if loss is not None:
                    record.write_text(json.dumps(loss))
                    print(f"{record.stem}: {loss:.5f}", flush=True)
    print_table({name: recorded(args.results, name) for name in OPTIMIZERS})


def recorded(results: Path, name: str) -> dict[str, float]:
    paths = sorted(results.glob(f"{name}, seed *.json"))
    return {path.stem.split()[-1]: json.loads(path.read_text()) for path in paths}


def print_table(losses: dict[str, dict[str, float]]) -> None:
    exact = losses[BASELINE]
    print("| State | Held-out loss, by seed | Above fp32, by seed | Mean |\n|---|---|---|---:|")
    for name, by_seed in losses.items():
        if above := [100 * (by_seed[seed] / exact[seed] - 1) for seed in by_seed if seed in exact]:
            shown = ", ".join(f"{loss:.4f}" for loss in by_seed.values())
            percents = ", ".join(f"{percent:+.3f}%" for percent in above)
            print(f"| {name} | {shown} | {percents} | {statistics.mean(above):+.3f}% |")
