"""The parameters that a task adds to a checkpoint of another task, which start at random."""

from typing import Any

import torch
from torch import nn

from dsquant.errors import CheckpointError
from dsquant.hf import model_tensors
from dsquant.weights.selection import task_heads


def names_in(model: Any) -> set[str]:
    """The head's parameters, and the pooler's, which BERT's masked language model lacks."""
    heads = task_heads(model)
    return {
        name
        for name, _ in model.named_parameters()
        if model_tensors.owner(model, name)[0] in heads or (heads and "pooler" in name.split("."))
    }


def initialize(model: Any, names: list[str]) -> dict[str, torch.Tensor]:
    """The values that transformers would give these. The model stays empty."""
    empty = {name: model.get_parameter(name) for name in names}
    values = {}
    for name, parameter in empty.items():
        values[name] = nn.Parameter(torch.full_like(parameter, torch.nan, device="cpu"))
        setattr(*model_tensors.owner(model, name), values[name])
    owners = {model_tensors.owner(model, name)[0] for name in names}
    for module in reversed(list(model.modules())):  # a parent may overrule its children
        if not owners.isdisjoint(module.modules()):
            model._init_weights(module)
    for name, parameter in empty.items():
        setattr(*model_tensors.owner(model, name), parameter)
        if values[name].isnan().any():
            raise CheckpointError(f"{name} is not in the checkpoint, and has no initializer")
    return {name: value.detach() for name, value in values.items()}
