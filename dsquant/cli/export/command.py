"""Export a model, and measure what that has cost."""

import gc
from argparse import Namespace
from typing import Any

import torch

from dsquant.cli import data
from dsquant.errors import ConfigError
from dsquant.hf import empty_model, files, lora, models
from dsquant.hf.export import ADAPTER, export_model, load_base
from dsquant.hf.loading import load_model
from dsquant.kernels.backends import fastest_device
from dsquant.optim.memory import format_bytes

_SETTINGS = ("adapter", "merge", "format", "group_size", "symmetric", "exclude")


def run(options: Namespace) -> None:
    batches = _batches(options) if options.data else []
    export_model(
        *(options.model, options.output, options.to),
        calibration=batches[::2] if batches and options.format else None,
        **{name: getattr(options, name) for name in _SETTINGS},
    )
    written = sum(file.stat().st_size for file in options.output.glob("*.safetensors"))
    print(f"Wrote {format_bytes(written)} of tensors to {options.output}")
    if batches:
        _measure(options, batches[1::2])


def _batches(options: Namespace) -> list[torch.Tensor]:
    documents = data.read_documents(options.data, options.field)
    config = empty_model.read_config(files.locate(options.model))
    tokenizer = models.load_tokenizer(options.model)
    batches = models.sample(tokenizer, documents, config, 2 * options.tokens, fastest_device())
    if len(batches) == 1:
        batches = list(batches[0].chunk(2, 1))
    if len(batches := [batch for batch in batches if batch.numel() > 1]) < 2:
        raise ConfigError(f"{options.data} has too few tokens to measure on")
    return batches


def _measure(options: Namespace, batches: list[torch.Tensor]) -> None:
    @torch.no_grad()
    def loss_of(model: Any) -> float:
        total = sum(models.next_token_loss(model, each).item() * each.numel() for each in batches)
        return total / sum(map(torch.numel, batches))

    model = load_base(options.model, options.adapter, device=batches[0].device)
    before = trained = loss_of(model)
    if options.adapter:
        trained = loss_of(lora.load_adapters(model, options.adapter))
    del model
    gc.collect()  # peft's wrappers are cycles, and two models may not fit
    model = load_model(options.output, None, device=batches[0].device)
    exported = loss_of(
        model if options.merge else lora.load_adapters(model, options.output / ADAPTER)
    )
    adapted = f", with the adapters {trained:.4f}" if options.adapter else ""
    print(f"Loss on {options.data}: the model {before:.4f}{adapted}, the export {exported:.4f}")
    if trained < before:
        print(
            f"The export keeps {(before - exported) / (before - trained):.1%} of the adapters' gain"
        )
