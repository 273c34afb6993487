"""The tensors of a model's state dict, of which tied ones have several names."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from dsquant.errors import UnsupportedError
from dsquant.tensors import QuantizedWeight
from dsquant.weights.flat_parameter import layout_of
from dsquant.weights.slots import is_sharded


def slots(model: nn.Module) -> list[list[str]]:
    """The names of each distinct tensor."""
    names: dict[int, list[str]] = {}
    tensors = model.state_dict(keep_vars=True)
    for name, tensor in tensors.items():
        names.setdefault(id(tensor), []).append(name)
    return list(names.values())


def owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def keep_in_float32(model: Any, dtype: torch.dtype) -> None:
    """The model names the parts that would overflow or lose too much in 16 bits."""
    patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and any(re.search(pattern, name) for pattern in patterns):
            tensor.data = tensor.data.float()


def own_names(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """The model's names for tensors that another class has saved, such as a whole for its part."""
    from transformers import conversion_mapping, core_model_loading  # which import our quantizer

    loading: Any = core_model_loading
    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    own, prefix, names = model.state_dict(), model.base_model_prefix, {}
    for key in keys:
        name = key if key in own else loading.rename_source_key(key, renamings, [], prefix, own)[0]
        names[key] = name if name in own else key
    return names


def distinct(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor under its first name, without the hooks that engines put on `state_dict`."""
    yield from model.named_parameters()
    for name, buffer in model.named_buffers():
        module, attribute = owner(model, name)
        if attribute not in module._non_persistent_buffers_set:
            yield name, buffer


def to_be_saved(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor under its first name."""
    for name, parameter in model.named_parameters():
        if parameter.is_meta or is_sharded(parameter):
            raise UnsupportedError(
                f"{name} is sharded or offloaded, and saving needs the whole model. Save it "
                "before an engine takes it, or use the engine's checkpoint."
            )
    state = model.state_dict(keep_vars=True)
    for name, *_ in slots(model):
        tensor = state[name]
        if layout := layout_of(tensor):
            tensor = QuantizedWeight.from_flat(layout.packing, tensor)
        yield name, tensor.detach()
