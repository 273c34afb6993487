"""Muon's held-out loss with quantized state beside float32 state, over several seeds.

The model, the text and the schedule are those of convergence.py's pretraining. Finished runs are
kept in --results, so the benchmark can be interrupted.
"""

import argparse
import functools
import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import convergence
import pydantic
import torch

import dsquant
from dsquant.config import MuonSettings

# The bits of Muon's momentum, and of AdamW's moments. Float32 moments isolate the momentum's
# part, and the last pair shows why 4 bits are refused.
ARMS = [(32, 32), (8, 8), (8, 32), (4, 32)]


class AnyBits(MuonSettings):
    @pydantic.model_validator(mode="after")
    def _momentum_has_8_bits(self) -> Self:
        return self


class Muon(dsquant.Muon):
    _schema = AnyBits


def make_optimizer(
    arm: tuple[int, int], params: Iterable[torch.Tensor], **settings: float
) -> dsquant.Muon:
    optimizer = Muon(params, adjust_lr_fn="match_rms_adamw", **settings)
    for group in optimizer.param_groups:
        group["bits"] = arm[0] if group["use_muon"] else arm[1]
    return optimizer


def print_table(losses: dict[tuple[int, int], list[float]]) -> None:
    baseline = losses[ARMS[0]]
    print("\n| Momentum, bits | AdamW, bits | Held-out loss, mean | Above fp32, mean | By seed |")
    print("|---:|---:|---:|---:|---|")
    for arm, found in losses.items():
        above = [100 * (ours / theirs - 1) for ours, theirs in zip(found, baseline, strict=True)]
        shown = f"{statistics.mean(above):+.2f}% | " + ", ".join(f"{x:+.2f}%" for x in above)
        if arm == ARMS[0]:
            shown = "| " + ", ".join(f"{loss:.4f}" for loss in found)
        print(f"| {arm[0]} | {arm[1]} | {statistics.mean(found):.4f} | {shown} |")
    spread = 100 * (max(baseline) - min(baseline)) / statistics.mean(baseline)
    print(f"\nThe float32 runs span {spread:.2f}% of their mean.")


def main() -> None:
    on_gpu = torch.accelerator.is_available()
    device = torch.accelerator.current_accelerator().type if on_gpu else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=convergence.SIZES, default="full" if on_gpu else "small")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--results", type=Path, default=Path("runs/muon_loss"))
    args = parser.parse_args()
    size, record = convergence.SIZES[args.size], args.results / f"{args.size}.json"
    args.results.mkdir(parents=True, exist_ok=True)
    done = json.loads(record.read_text()) if record.exists() else {}
    tokens = convergence.token_streams(size)["pretraining"].to(device)
    losses: dict[tuple[int, int], list[float]] = {arm: [] for arm in ARMS}
    for seed in range(args.seeds):
        for arm in ARMS:
            if (key := f"{arm}/{seed}") not in done:
                model = convergence.new_model(size, seed).to(device)
                factory = functools.partial(make_optimizer, arm)
                done[key] = convergence.train(model, factory, tokens, size, seed)
                record.write_text(json.dumps(done))
                print(f"{key}: {done[key][-1]:.4f}", flush=True)
            losses[arm].append(done[key][-1])
    print_table(losses)


if __name__ == "__main__":
    main()
