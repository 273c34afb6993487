"""Held-out loss beside float32 state, torchao and bitsandbytes, over several seeds.

A Llama is pretrained from scratch on Python's standard library. The model that float32 AdamW made
is then fine-tuned on Python's language reference. Prints tables and draws a plot. Finished runs
are kept in --results, so the benchmark can be interrupted.
"""

import argparse
import json
import math
import statistics
import sysconfig
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
import torch
import transformers
from peers import peer, unless_a_peer_fails

import dsquant
from dsquant.cli import data
from dsquant.hf import models


class Size(NamedTuple):
    vocabulary: int
    width: int
    layers: int
    length: int
    batch: int
    steps: int
    lr: float
    held_out: int = 256  # sequences
    evaluations: int = 5


SIZES = {
    "tiny": Size(512, 96, 1, 8, 4, 25, 1e-3),  # for a rehearsal
    "short": Size(2048, 96, 3, 64, 8, 200, 1e-3),
    "small": Size(2048, 96, 3, 64, 8, 1000, 3e-3),
    "full": Size(8192, 256, 4, 256, 32, 3000, 1e-3),
}
# The first of a family is its baseline.
FAMILIES = {
    "AdamW": {
        "torch fp32": torch.optim.AdamW,
        "dsquant 32-bit": partial(dsquant.AdamW, bits=32),  # what the order of rounding alone does
        "dsquant 8-bit": dsquant.AdamW,
        "dsquant 4-bit": partial(dsquant.AdamW, bits=4),
        "torchao 4-bit": peer("torchao.optim.AdamW4bit"),
        "bitsandbytes 8-bit": peer("bitsandbytes.optim.AdamW8bit"),
    },
    "AdEMAMix": {
        "dsquant fp32": partial(dsquant.AdEMAMix, bits=32),
        "dsquant 8-bit": dsquant.AdEMAMix,
        "dsquant 4-bit": partial(dsquant.AdEMAMix, bits=4),
    },
}
TASKS = ("pretraining", "fine-tuning")


def token_streams(size: Size) -> dict[str, torch.Tensor]:
    source = library_source()
    tokenizer, texts = trained_tokenizer(source, size), (source, data.python_documentation())
    return {task: token_stream(tokenizer, text) for task, text in zip(TASKS, texts, strict=True)}


def library_source(*packages: Path) -> list[str]:
    """The text of each file of the standard library, and of these packages."""
    return [
        file.read_text(encoding="utf-8", errors="replace")
        for folder in (Path(sysconfig.get_path("stdlib")), *packages)
        for file in sorted(folder.rglob("*.py"))
        if not _is_left_out(file.relative_to(folder))
    ]


def trained_tokenizer(source: list[str], size: Size) -> Any:
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(source[::4], size.vocabulary, show_progress=False)
    return tokenizer


def token_stream(tokenizer: Any, texts: list[str]) -> torch.Tensor:
    return torch.tensor([token for part in tokenizer.encode_batch(texts) for token in part.ids])


def _is_left_out(file: Path) -> bool:
    return bool({"site-packages", "test", "tests", "pydoc_data", "encodings"} & set(file.parts))


def new_model(size: Size, seed: int) -> torch.nn.Module:
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=size.vocabulary,
        hidden_size=size.width,
        intermediate_size=size.width * 8 // 3 // 64 * 64,
        num_hidden_layers=size.layers,
        num_attention_heads=size.width // 32,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def train(
    model: torch.nn.Module, factory: Any, tokens: torch.Tensor, size: Size, seed: int
) -> list[float]:
    """The held-out losses along the way. The rate warms up and then follows a cosine to a tenth."""
    sequences = tokens[: len(tokens) // size.length * size.length].view(-1, size.length)
    sequences = sequences[torch.randperm(len(sequences), generator=torch.manual_seed(0))]
    held_out, rest = sequences[: size.held_out], sequences[size.held_out :]
    order = torch.randint(len(rest), (size.steps, size.batch), generator=torch.manual_seed(seed))
    optimizer, losses = factory(model.parameters(), lr=size.lr, weight_decay=0.1), []
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: (
            min((step + 1) * 20 / size.steps, 1)
            * (0.55 + 0.45 * math.cos(math.pi * step / size.steps))
        ),
    )
    for step, rows in enumerate(order, 1):
        optimizer.zero_grad()
        models.next_token_loss(model, rest[rows]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % (size.steps // size.evaluations) == 0:
            with torch.no_grad():
                parts = [models.next_token_loss(model, part).item() for part in held_out.split(32)]
            losses.append(statistics.mean(parts))
    return losses


def run_all(size: Size, seeds: range, device: str, folder: Path) -> dict[str, list[float]]:
    record, streams = folder / "losses.json", None
    losses = json.loads(record.read_text()) if record.exists() else {}
    sizes = {TASKS[0]: size, TASKS[1]: size._replace(steps=size.steps // 5, lr=size.lr / 3)}
    runs = [(family, *run) for family, members in FAMILIES.items() for run in members.items()]
    for seed in seeds:
        pretrained = folder / f"pretrained-{seed}.pt"
        for task in TASKS:
            for family, name, factory in runs:
                if (key := f"{task}/{family}/{name}/{seed}") in losses:
                    continue
                streams, model = streams or token_streams(size), new_model(size, seed).to(device)
                if task == "fine-tuning":
                    model.load_state_dict(torch.load(pretrained, weights_only=True))
                if family == "AdEMAMix":
                    steps = sizes[task].steps
                    factory = partial(factory, t_alpha=steps, t_beta3=steps)
                run = partial(train, model, factory, streams[task].to(device), sizes[task], seed)
                if (curve := unless_a_peer_fails(name, run)) is None:
                    continue
                losses[key] = curve
                if not pretrained.exists():
                    torch.save(model.state_dict(), pretrained)
                record.write_text(json.dumps(losses))
                print(f"{key}: {losses[key][-1]:.4f}", flush=True)
    return losses


Curves = dict[tuple[str, str], dict[str, torch.Tensor]]  # by task and family: [seeds, evaluations]


def finished_curves(losses: dict[str, list[float]], seeds: range) -> Curves:
    return {
        (task, family): {
            name: torch.tensor([losses[f"{task}/{family}/{name}/{seed}"] for seed in seeds])
            for name in members
            if all(f"{task}/{family}/{name}/{seed}" in losses for seed in seeds)
        }
        for task in TASKS
        for family, members in FAMILIES.items()
    }


def percent_above_fp32(members: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    baseline = next(iter(members.values()))
    return {name: 100 * (curve / baseline - 1) for name, curve in members.items()}


def print_table(curves: Curves) -> None:
    print("\n| Task | Optimizer | State | Held-out loss, mean | Above fp32, mean | By seed |")
    print("|---|---|---|---:|---:|---|")
    for (task, family), members in curves.items():
        for name, above in percent_above_fp32(members).items():
            last = members[name][:, -1]
            shown = f"{above[:, -1].mean():+.2f}% | " + ", ".join(
                f"{x:+.2f}%" for x in above[:, -1]
            )
            if name.endswith("fp32"):
                shown = "| " + ", ".join(f"{loss:.4f}" for loss in last)
            print(f"| {task} | {family} | {name} | {last.mean():.4f} | {shown} |")


def draw_chart(curves: Curves, seeds: int, plot: Path) -> None:
    import matplotlib.pyplot as plt

    figure, grid = plt.subplots(2, 2, figsize=(10, 6.5), sharex=True, layout="constrained")
    for ((task, family), members), axes in zip(curves.items(), grid.flat, strict=True):
        for name, above in percent_above_fp32(members).items():
            progress = torch.arange(1, above.shape[1] + 1) / above.shape[1]
            axes.plot(progress, above.mean(0), marker="o", label=name)
            axes.fill_between(progress, above.amin(0), above.amax(0), alpha=0.15)
        axes.set(title=f"{family}, {task}", ylabel="held-out loss above fp32, %")
        axes.legend(fontsize=8)
    figure.supxlabel(f"share of the run; mean and range of {seeds} seeds", fontsize=10)
    figure.savefig(plot, dpi=80)


def require_within(curves: Curves, percent: float) -> None:
    for (task, family), members in curves.items():
        for name, above in percent_above_fp32(members).items():
            if name.startswith("dsquant") and not above[:, -1].mean() <= percent:
                raise SystemExit(f"{task}: {family}, {name} ends more than {percent}% above fp32")


def main() -> None:
    on_gpu = torch.accelerator.is_available()
    device = torch.accelerator.current_accelerator().type if on_gpu else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="full" if on_gpu else "small")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--results", type=Path, default=Path("runs/convergence"))
    parser.add_argument("--no-chart", action="store_true", help="do without matplotlib")
    parser.add_argument("--within", type=float, metavar="PERCENT", help="of fp32's loss, or fail")
    args = parser.parse_args()
    if not on_gpu or args.size in (
        "tiny",
        "short",
    ):  # torchao would compile; its arithmetic is the same
        torch.compiler.set_stance("force_eager")
    folder, seeds = args.results / args.size, range(args.seeds)
    folder.mkdir(parents=True, exist_ok=True)
    curves = finished_curves(run_all(SIZES[args.size], seeds, device, folder), seeds)
    print_table(curves)
    if not args.no_chart:
        draw_chart(curves, args.seeds, folder / "convergence.png")
    if args.within is not None:
        require_within(curves, args.within)


if __name__ == "__main__":
    main()
