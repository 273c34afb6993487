"""Held-out loss after pretraining a Llama of 124M parameters, by kind of state. It needs a GPU.

The text is the source of Python's standard library, PyTorch and SymPy. Weights are float32, and
products bf16.
"""

from pathlib import Path

import sympy
import torch
from convergence import Size, library_source, new_model, token_stream, train, trained_tokenizer
from final_losses import argument_parser, compare
from peers import Factory

from dsquant.kernels.backends import fastest_device


def main() -> None:
    args = argument_parser(__doc__, steps=1000, results="runs/pretrain").parse_args()
    size, device = Size(25600, 768, 12, 1024, 16, args.steps, 6e-4, evaluations=1), fastest_device()
    source = library_source(*(Path(package.__file__).parent for package in (torch, sympy)))
    tokens = token_stream(trained_tokenizer(source, size), source).to(device)
    print(f"{len(tokens):,} tokens", flush=True)

    def final_loss(factory: Factory, seed: int) -> float:
        model = new_model(size, seed).to(device)
        model.forward = torch.autocast(device.type, torch.bfloat16)(model.forward)
        model.loss_function = torch.compile(model.loss_function)
        for layer in model.model.layers:
            layer.compile()
        return train(model, factory, tokens, size, seed)[-1]

    compare(final_loss, args)


if __name__ == "__main__":
    main()
