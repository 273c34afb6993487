"""How far quantized updates and moments are from exact ones, over a stream of real gradients.

A small Llama trains with PyTorch's AdamW. Every contender is fed the same gradients, from zeroed
weights at a learning rate of 1, so that its weights after a step are its update.
"""

import argparse
from functools import partial
from typing import Any

import bitsandbytes
import torch
import torchao.optim

import dsquant
from dsquant.cli import data
from dsquant.cli.train.corpus import Text
from dsquant.hf import models
from dsquant.optim.state import foreign


def ours(cls: Any, widths: tuple[int, ...] = (32, 8, 4)) -> dict[str, Any]:
    return {f"dsquant {bits}-bit": partial(cls, bits=bits) for bits in widths}


# The first of a family is the exact one.
FAMILIES = {
    dsquant.AdamW: {
        "float64": torch.optim.AdamW,
        "dsquant 8-bit": dsquant.AdamW,
        "torchao 8-bit": torchao.optim.AdamW8bit,
        "bitsandbytes 8-bit": bitsandbytes.optim.AdamW8bit,
        "dsquant 4-bit": partial(dsquant.AdamW, bits=4),
        "torchao 4-bit": torchao.optim.AdamW4bit,
    },
    dsquant.AdEMAMix: {
        **ours(dsquant.AdEMAMix),
        "bitsandbytes 8-bit": bitsandbytes.optim.AdEMAMix8bit,
    },
    dsquant.Lion: {
        **ours(dsquant.Lion, (32, 8)),
        "bitsandbytes 8-bit": bitsandbytes.optim.Lion8bit,
    },
    dsquant.SGD: ours(dsquant.SGD, (32, 8)),
}


class Shadow:
    def __init__(self, factory: Any, size: int, dtype: torch.dtype) -> None:
        self.update = torch.nn.Parameter(torch.zeros(size, dtype=dtype))
        self.optimizer = factory([self.update], lr=1.0, weight_decay=0.0)
        self.path = torch.zeros(size, dtype=torch.float64)  # the sum of the updates
        self.error = self.size = self.longest = 0.0

    def step(self, grad: torch.Tensor, exact: "Shadow") -> None:
        self.update.data.zero_()
        self.update.grad = grad.to(self.update)
        self.optimizer.step()
        update = self.update.data.double()
        self.path += update
        self.error += (update - exact.update.data).square().sum().item()
        self.size += update.square().sum().item()
        self.longest = max(self.longest, update.abs().max().item())

    def moments(self, kinds: Any) -> list[torch.Tensor]:
        state = foreign.translate(self.optimizer.state[self.update], kinds, self.update.shape, "")
        return [state[kind.name] + torch.zeros(1, dtype=torch.float64) for kind in kinds]


def relative(values: torch.Tensor, exact: torch.Tensor) -> str:
    return f"{(values - exact).norm() / exact.norm():.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    torch.compiler.set_stance("force_eager")  # torchao would compile; its arithmetic is the same
    model, _, tokenize = models.small_llama(128)
    corpus = Text(tokenize(data.python_documentation()), 128, seed=0)
    trainer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    watched = ("embed_tokens", "1.self_attn.q_proj", "1.mlp.down_proj", "lm_head")
    params = [p for name, p in model.named_parameters() if any(part in name for part in watched)]
    size = sum(param.numel() for param in params)
    shadows = {
        family: {
            name: Shadow(factory, size, torch.float64 if name == "float64" else torch.float32)
            for name, factory in members.items()
        }
        for family, members in FAMILIES.items()
    }
    for step in range(steps):
        trainer.zero_grad()
        models.next_token_loss(model, *corpus.batch(2 * step, 2)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        trainer.step()
        grad = torch.cat([param.grad.flatten() for param in params])
        for members in shadows.values():
            for shadow in members.values():
                shadow.step(grad, next(iter(members.values())))

    print("| Optimizer | State | Each update | Their sum | Final moments | Longest step |")
    print("|---|---|---:|---:|---|---:|")
    for family, members in shadows.items():
        (_, exact), *others = members.items()
        for name, shadow in others:
            moments = map(
                relative,
                shadow.moments(family.moments_of({})),
                exact.moments(family.moments_of({})),
            )
            errors = (
                f"{(shadow.error / exact.size) ** 0.5:.3f} | {relative(shadow.path, exact.path)}"
            )
            longest = shadow.longest / exact.longest
            print(
                f"| {family.__name__} | {name} | {errors} | {', '.join(moments)} | {longest:.2f} |"
            )


if __name__ == "__main__":
    main()
