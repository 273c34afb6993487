"""Quantizing the optimizer that transformers' Trainer makes."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import Trainer, TrainingArguments

from dsquant.errors import ConfigError
from dsquant.optim import standin


def trainer_optimizer(
    args: TrainingArguments, model: torch.nn.Module | None = None, **settings: Any
) -> tuple[Callable[..., torch.optim.Optimizer], dict[str, Any]]:
    """For Trainer's `optimizer_cls_and_kwargs`: the optimizer that `args` describes, quantized.

    `settings` are the keys of a "dsquant" block's "optimizer". Only `float32` needs the model.
    """
    request = standin.read_request(settings, "trainer_optimizer")
    if request.float32 and model is None:
        raise ConfigError("trainer_optimizer: float32 names modules, so pass the model too")

    def build(groups: list[dict[str, Any]], **changes: Any) -> torch.optim.Optimizer:
        cls, arguments = Trainer.get_optimizer_cls_and_kwargs(args, model)
        standin.require_known(cls)
        optimizer: torch.optim.Optimizer = cls(groups, **arguments | changes)
        standin.quantize(optimizer, request, model)
        return optimizer

    return build, {}
