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

    Args:
        args: the `TrainingArguments`. They are read when Trainer makes its optimizer.
        model: needed only by the setting `float32`.
        settings: the keys of a "dsquant" block's "optimizer", such as `bits`.
    """
    block = replace.read_block(settings, "trainer_optimizer")
    if block.float32 and model is None:
        raise ConfigError("trainer_optimizer: float32 names modules, so pass the model too")
    return _Factory, {"args": args, "block": block, "module": model}


class _Factory(torch.optim.Optimizer):
    """Trainer passes its parameter groups only to a subclass of Optimizer."""

    def __new__(cls, groups: list[Any], args: TrainingArguments, block: Any, module: Any) -> Any:
        theirs, arguments = Trainer.get_optimizer_cls_and_kwargs(args, module)
        replace.require_known(theirs)
        optimizer = theirs(groups, **arguments)
        replace.quantize(optimizer, block, module)
        return optimizer
