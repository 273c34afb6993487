"""The usual parameter groups of a model."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from dsquant.config import matching
from dsquant.errors import ConfigError
from dsquant.fsdp import flat_parameters
from dsquant.utils import names
from dsquant.utils.shapes import whole_shape

Group = dict[str, Any]
Patterns = str | Iterable[str]


def parameter_groups(
    model: nn.Module, *, float32: Patterns = (), no_decay: Patterns = ()
) -> list[Group]:
    """Groups in which norms and biases have no weight decay, and keep float32 state.

    Args:
        model: Its parameters that require a gradient are grouped.
        float32: Further modules or parameters that keep float32 state. Each is a class, such as
            "Embedding", or a glob over whole parts of a dotted name, such as "layers.0.*_proj".
        no_decay: Further ones without weight decay, named in the same way.
    """
    names.remember(model.named_parameters())
    trained = [param for param in model.parameters() if param.requires_grad]
    return split_groups(model, trained, float32=float32, no_decay=no_decay)


def split_groups(
    model: nn.Module, params: Iterable[Any], *, float32: Patterns = (), no_decay: Patterns = ()
) -> list[Group]:
    """Split what an optimizer would take. Each part keeps its group's other settings."""
    owned = list(_owned(model))
    if any(getattr(param, "_is_flat_param", False) for _, _, param in owned):
        raise ConfigError("parameter groups under FSDP1 need use_orig_params=True")
    small = {param for name, module, param in owned if is_norm_or_bias(name, module, param)}
    wide = small | matching_parameters(model, float32, "float32")
    undecayed = small | matching_parameters(model, no_decay, "no_decay")

    given = list(params)
    groups = []
    for group in given if given and isinstance(given[0], dict) else [{"params": given}]:
        parts: dict[tuple[bool, bool], list[Any]] = {}
        entries = group["params"]
        for entry in [entries] if torch.is_tensor(entries) else entries:
            param = entry[1] if isinstance(entry, tuple) else entry  # from named_parameters()
            parts.setdefault((param in undecayed, param in wide), []).append(entry)
        for (without_decay, in_float32), members in sorted(parts.items()):
            groups.append({**group, "params": members})
            groups[-1].update({"weight_decay": 0.0} if without_decay else {})
            groups[-1].update({"bits": 32} if in_float32 else {})
    return groups


def _owned(model: nn.Module) -> Iterable[tuple[str, nn.Module, torch.Tensor]]:
    """Each parameter under all of its names, without the parts that wrappers add to those."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, param in module.named_parameters(prefix, recurse=False):
            parts = (part for part in name.split(".") if not part.endswith("_wrapped_module"))
            yield ".".join(parts), module, param


def is_norm_or_bias(name: str, module: nn.Module, param: torch.Tensor) -> bool:
    if name.endswith("bias") or re.search(r"Norm(\dd|Gated)?$", type(module).__name__):
        return True
    # FSDP1 and ZeRO-3 show every parameter as a vector.
    return not flat_parameters.is_flattened(param) and len(whole_shape(param)) < 2


def matching_parameters(model: nn.Module, patterns: Patterns, argument: str) -> set[torch.Tensor]:
    params = {name: param for name, _, param in _owned(model)}
    classes: dict[str, set[torch.Tensor]] = {}
    for module in model.modules():
        for base in type(module).__mro__:
            classes.setdefault(base.__name__, set()).update(module.parameters())
    found: set[torch.Tensor] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if isinstance(pattern, str) and pattern in classes:
            found |= classes[pattern]
        else:
            found.update(params[name] for name in matching(params, [pattern], argument))
    return found
