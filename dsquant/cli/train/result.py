"""What a run leaves for other programs to open: the model, or the adapters."""

import collections
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from dsquant.cli import ranks
from dsquant.cli.train.engines import Trainer
from dsquant.hf import empty_model, files, saving
from dsquant.hf.export.stored_names import StoredNames


def save_model(trainer: Trainer, module: Any, tokenizer: Any, folder: Path) -> None:
    """Under the hub's names, in the dtype that it computed in. Rank 0 holds a file at a time."""
    config = saving.saved_config(module, trainer.dtype)
    texts, gathered = saving.config_texts(module, config), trainer.whole_tensors()

    def write() -> None:
        try:
            if dist.get_rank() == 0:
                save_tokenizer(tokenizer, folder)
                names = StoredNames(empty_model.build(config, trainer.dtype), None, {})
                tensors = names.each_reverted(_cast(gathered, module, trainer.dtype))
                with saving.naming_failures(folder):
                    saving.write_files(folder / files.INDEX, tensors, texts)
        finally:
            collections.deque(gathered, maxlen=0)  # every rank must take part in every gather

    ranks.on_every_rank(write)


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    with saving.naming_failures(folder):
        tokenizer.save_pretrained(folder)


def _cast(
    tensors: Iterator[tuple[str, torch.Tensor]], module: Any, dtype: torch.dtype
) -> Iterator[tuple[str, torch.Tensor]]:
    buffers = dict(module.named_buffers())
    for name, tensor in tensors:
        yield name, tensor.to("cpu", tensor.dtype if name in buffers else dtype, copy=True)
