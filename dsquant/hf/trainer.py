"""Quantizing the optimizer that transformers' Trainer makes."""

from typing import Any

import torch
from transformers import Trainer, TrainingArguments

from dsquant.errors import ConfigError
from dsquant.optim.build import replace


def trainer_optimizer(
    args: TrainingArguments, model: torch.nn.Module | None = None, **settings: Any
) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    """For Trainer's `optimizer_cls_and_kwargs`: the optimizer that `args` describes, quantized.

    `settings` are the keys of a "dsquant" block's "optimizer". Only `float32` needs the model.
    """
    request = replace.read_block(settings, "trainer_optimizer")
    if request.float32 and model is None:
        raise ConfigError("trainer_optimizer: float32 names modules, so pass the model too")
    return _Maker, {"args": args, "request": request, "module": model}


class _Maker(torch.optim.Optimizer):
    """Trainer hands its groups only to a subclass of Optimizer. `args` are read as late as this."""

    def __new__(
        cls,
        groups: list[dict[str, Any]],
        args: TrainingArguments,
        request: replace.OptimizerBlock,
        module: Any,
    ) -> Any:
        theirs, arguments = Trainer.get_optimizer_cls_and_kwargs(args, module)
        replace.require_known(theirs)
        optimizer = theirs(groups, **arguments)
        replace.quantize(optimizer, request, module)
        return optimizer
