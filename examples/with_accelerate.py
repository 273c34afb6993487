"""An ordinary accelerate loop, which never imports dsquant.

accelerate launch --config_file examples/zero3.yaml -m dsquant.run examples/with_accelerate.py
accelerate launch --config_file examples/fsdp2.yaml -m dsquant.run --bits 8 \
    examples/with_accelerate.py
"""

import argparse
from typing import Any

import torch
import transformers
from accelerate import Accelerator


def main(argv: list[str] | None = None) -> tuple[Any, Any, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", default="runs/accelerate")
    parser.add_argument("--resume", action="store_true", help="go on from the state in --output")
    args = parser.parse_args(argv)

    accelerator = Accelerator()
    transformers.set_seed(0)
    sizes = dict(hidden_size=64, intermediate_size=128, num_attention_heads=2, num_hidden_layers=2)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.LlamaConfig(vocab_size=256, **sizes)
    )
    counting = [(start + torch.arange(16)) % 256 for start in range(8 * accelerator.num_processes)]
    batches = torch.utils.data.DataLoader(counting, batch_size=8)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    model, optimizer, batches, scheduler = accelerator.prepare(model, optimizer, batches, scheduler)
    if args.resume:
        accelerator.load_state(args.output)

    losses = []
    for _ in range(args.steps):
        for tokens in batches:
            loss = model(input_ids=tokens, labels=tokens).loss
            accelerator.backward(loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    accelerator.print(f"loss {losses[0]:.3f} to {losses[-1]:.3f}")
    accelerator.save_state(args.output)
    return model, optimizer, losses


if __name__ == "__main__":
    main()
