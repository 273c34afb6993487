"""A short quantization-aware fine-tune, which wins back part of what FP4 costs.

The model learns to match its own unquantized predictions, never the text. That teaches it nothing
that it did not know: without rounding the gradient would be zero. So the control is the model
rounded without training, and all of the gain is due to training through the rounding.
"""

import argparse
import copy
import dataclasses
import json
import sys
import time

import torch
from torch.nn import functional

import dsquant
from dsquant.cli.data import python_documentation
from dsquant.hf import models
from dsquant.hf.models import spread

HELD_OUT_LENGTH = 512
DEFAULT = {"forward_dtype": "mxfp4", "forward_method": "quest", "backward_dtype": "mxfp8"}


def distill(
    student: torch.nn.Module, teacher: torch.nn.Module, batches: list[torch.Tensor], lr: float
) -> None:
    layers = [part for part in student.modules() if isinstance(part, dsquant.FPQuantLinear)]
    student.requires_grad_(False)
    optimizer = dsquant.AdamW([layer.weight.requires_grad_() for layer in layers], weight_decay=0)
    for step, tokens in enumerate(batches):
        optimizer.param_groups[0]["lr"] = lr * min((step + 1) / 4, 1 - step / len(batches))
        with torch.no_grad():
            target = teacher(tokens).logits.flatten(0, 1).log_softmax(-1)
        predicted = student(tokens).logits.flatten(0, 1).log_softmax(-1)
        divergence = functional.kl_div(predicted, target, reduction="batchmean", log_target=True)
        divergence.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        spent = time.process_time()
        print(f"step {step + 1}: divergence {divergence:.3f}, {spent:.0f} s", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--config", type=json.loads, default=DEFAULT, help="FPQuantConfig, as JSON")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--length", type=int, default=128, help="tokens a step")
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--tokens", type=int, default=2048, help="held out, for the loss")
    arguments = parser.parse_args()
    tokens = models.token_stream(models.load_tokenizer(arguments.model), python_documentation())
    held_out = tokens[: arguments.tokens].long().split(HELD_OUT_LENGTH)
    batches = spread(
        tokens[arguments.tokens :], arguments.steps * arguments.length, arguments.length
    )

    losses: list[float] = []

    @torch.no_grad()
    def report(row: str, model: torch.nn.Module) -> None:
        sums = (models.next_token_loss(model, text[None]).item() * len(text) for text in held_out)
        losses.append(sum(sums) / sum(map(len, held_out)))
        print(f"| {row} | {losses[-1]:.3f} | {losses[-1] - losses[0]:+.3f} |", flush=True)

    training = dsquant.FPQuantConfig.from_dict({**arguments.config, "store_master_weights": True})
    packed = dataclasses.replace(training, store_master_weights=False, backward_dtype="bf16")
    teacher = dsquant.load_model(arguments.model, None, dtype=torch.float32)
    print("| Model | Held-out loss | Increase |\n|---|---:|---:|")
    report("float32", teacher)
    for method in dict.fromkeys(["abs_max", packed.forward_method]):
        untrained = dataclasses.replace(packed, forward_method=method)
        row = f"{packed.forward_dtype} {method}, packed without training"
        report(row, dsquant.to_fp_quant(copy.deepcopy(teacher), untrained))
    student = dsquant.to_fp_quant(copy.deepcopy(teacher), training)
    distill(student, teacher, batches, arguments.lr)
    row = f"{packed.forward_dtype} {packed.forward_method}, packed after {len(batches)} steps"
    report(row, dsquant.to_fp_quant(student, packed))
    best = min(losses[1:-1])
    print(
        f"\nTraining won back {(best - losses[-1]) / (best - losses[0]):.0%} of the best untrained "
        f"row's increase. The run took {time.process_time():.0f} s of CPU."
    )


if __name__ == "__main__":
    main()
