"""Quantizing the optimizer that transformers' Trainer makes."""

from typing import Any

import torch
from transformers import Trainer, TrainingArguments

from dsquant.errors import ConfigError
from dsquant.optim import standin


def trainer_optimizer(
    args: TrainingArguments, model: torch.nn.Module | None = None, **settings: Any
) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    """For Trainer's `optimizer_cls_and_kwargs`: the optimizer that `args` describes, quantized.

    `settings` are the keys of a "dsquant" block's "optimizer". Only `float32` needs the model.
    """
    request = standin.read_request(settings, "trainer_optimizer")
    if request.float32 and model is None:
        raise ConfigError("trainer_optimizer: float32 names modules, so pass the model too")
    return _Maker, {"args": args, "request": request, "module": model}


class _Maker(torch.optim.Optimizer):
    """Trainer hands its groups only to a subclass of Optimizer. `args` are read as late as this."""

    def __new__(
        cls,
        groups: list[dict[str, Any]],
        args: TrainingArguments,
        request: standin.Request,
        module: Any,
    ) -> Any:
        theirs, arguments = Trainer.get_optimizer_cls_and_kwargs(args, module)
        standin.require_known(theirs)
        optimizer = theirs(groups, **arguments)
        standin.quantize(optimizer, request, module)
        return optimizer
