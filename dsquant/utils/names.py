"""Parameters' names, for errors that are raised where only the tensor is at hand."""

from collections.abc import Iterable

import torch


def remember(named: Iterable[tuple[str, torch.Tensor]]) -> None:
    """As an attribute: a weak reference would make `torch.utils.swap_tensors` fail."""
    for name, tensor in named:
        vars(tensor)["dsquant_label"] = name


def name_of(tensor: torch.Tensor) -> str | None:
    return getattr(tensor, "dsquant_label", None)
