"""How far quantized updates are from float64 AdamW's, over a stream of real gradients.

A small Llama trains with PyTorch's AdamW. Every contender is fed the same gradients, from zeroed
weights at a learning rate of 1, so that its weights after a step are its update.
"""

import argparse
from collections import defaultdict
from functools import partial

import torch
import torchao.optim

import dsquant
from dsquant.hf import models
from dsquant.recipes import data

CONTENDERS = {
    "float64": torch.optim.AdamW,
    "dsquant 8-bit": dsquant.AdamW,
    "torchao 8-bit": torchao.optim.AdamW8bit,
    "dsquant 4-bit": partial(dsquant.AdamW, bits=4),
    "torchao 4-bit": torchao.optim.AdamW4bit,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    torch.compiler.set_stance("force_eager")  # torchao would compile; its arithmetic is the same
    model, tokenize = models.small_llama(128)
    corpus = data.Corpus(tokenize(data.python_documentation()), 128, seed=0)
    trainer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    watched = [
        p
        for name, p in model.named_parameters()
        if p.dim() == 2 and (".1." in name or "layers" not in name)
    ]

    shadows = {}
    for name, cls in CONTENDERS.items():
        dtype = torch.float64 if name == "float64" else torch.float32
        shadow = torch.nn.Parameter(torch.zeros(sum(p.numel() for p in watched), dtype=dtype))
        shadows[name] = shadow, cls([shadow], lr=1.0, weight_decay=0.0)

    sums: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(3, dtype=torch.float64))
    longest: dict[str, float] = defaultdict(float)
    for step in range(steps):
        trainer.zero_grad()
        models.next_token_loss(model, corpus.batch(4 * step, 4)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        trainer.step()
        for name, (shadow, optimizer) in shadows.items():
            shadow.data.zero_()
            shadow.grad = torch.cat([param.grad.flatten() for param in watched]).to(shadow)
            optimizer.step()
            update, exact = shadow.data.double(), shadows["float64"][0].data
            sums[name] += torch.stack(
                [exact @ exact, update @ exact, (update - exact).square().sum()]
            )
            longest[name] = max(longest[name], update.abs().max().item())

    print("| State | Relative error | Slope on the exact update | Longest step | Second moment |")
    print("|---|---:|---:|---:|---:|")
    squares = {name: optimizer.state[p]["exp_avg_sq"] for name, (p, optimizer) in shadows.items()}
    exact = squares["float64"]
    for name, (size, along, error) in sums.items():
        square = exact if name == "float64" else squares[name].dequantize()
        ratio = (square / exact)[exact > 0].mean()
        errors = f"{(error / size).sqrt():.3f} | {along / size:.3f}"
        print(f"| {name} | {errors} | {longest[name]:.1f} | {ratio:.3g} |")


if __name__ == "__main__":
    main()
