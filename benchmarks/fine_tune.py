"""Held-out loss after fine-tuning a real model on Python's language reference, by kind of state.

Finished runs are kept in --results, so the benchmark can be interrupted.
"""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path

import torch
from convergence import Size, train
from peers import peer, unless_a_peer_fails

import dsquant
from dsquant.cli import data
from dsquant.hf import models
from dsquant.kernels.backends import fastest_device

OPTIMIZERS = {
    "torch fp32": partial(torch.optim.AdamW, fused=True),
    "dsquant 8-bit": dsquant.AdamW,
    "dsquant 4-bit": partial(dsquant.AdamW, bits=4),
    "torchao 4-bit": peer("torchao.optim.AdamW4bit"),
}


def run(model: str, name: str, size: Size, seed: int) -> float:
    device = fastest_device()
    module = models.load_causal(model, format=None, dtype=torch.float32, device=device)
    tokens = models.token_stream(models.load_tokenizer(model), data.python_documentation())
    return train(module, OPTIMIZERS[name], tokens.long().to(device), size, seed)[-1]


def print_table(losses: dict[str, dict[str, float]]) -> None:
    exact = losses.get("torch fp32", {})
    print("| State | Held-out loss, by seed | Above fp32, by seed | Mean |\n|---|---|---|---:|")
    for name, by_seed in losses.items():
        if above := [100 * (by_seed[seed] / exact[seed] - 1) for seed in by_seed if seed in exact]:
            shown = ", ".join(f"{loss:.4f}" for loss in by_seed.values())
            percents = ", ".join(f"{percent:+.3f}%" for percent in above)
            print(f"| {name} | {shown} | {percents} | {statistics.mean(above):+.3f}% |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--only", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--results", type=Path, default=Path("runs/fine-tune"))
    args = parser.parse_args()
    size = Size(0, 0, 0, 96, 1, args.steps, 5e-5, held_out=128, evaluations=1)
    args.results.mkdir(parents=True, exist_ok=True)
    for name in args.only:
        for seed in args.seeds:
            if not (record := args.results / f"{name}, seed {seed}.json").exists():
                loss = unless_a_peer_fails(name, partial(run, args.model, name, size, seed))
                if loss is not None:
                    record.write_text(json.dumps(loss))
    print_table(
        {
            name: {
                path.stem.split()[-1]: json.loads(path.read_text())
                for path in sorted(args.results.glob(f"{name}, seed *.json"))
            }
            for name in OPTIMIZERS
        }
    )


if __name__ == "__main__":
    main()
