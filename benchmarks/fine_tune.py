"""Held-out loss after fine-tuning a real model on Python's language reference, by kind of state."""

import torch
from convergence import Size, train
from final_losses import argument_parser, compare
from peers import Factory

from dsquant.cli import data
from dsquant.hf import models
from dsquant.kernels.backends import fastest_device


def main() -> None:
    parser = argument_parser(__doc__, steps=500, results="runs/fine-tune")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    args = parser.parse_args()
    size = Size(0, 0, 0, 96, 1, args.steps, 5e-5, held_out=128, evaluations=1)
    device = fastest_device()
    tokens = models.token_stream(models.load_tokenizer(args.model), data.python_documentation())

    def final_loss(factory: Factory, seed: int) -> float:
        model = models.load_causal(args.model, format=None, dtype=torch.float32, device=device)
        return train(model, factory, tokens.long().to(device), size, seed)[-1]

    compare(final_loss, args)


if __name__ == "__main__":
    main()
