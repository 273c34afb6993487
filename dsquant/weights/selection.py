"""Which layers to quantize. Nothing here reads a weight's values."""

import math
from collections.abc import Iterable, Iterator, Mapping

from torch import nn

from dsquant.config import matching
from dsquant.errors import UnsupportedError
from dsquant.utils.log import announce

Patterns = str | Iterable[str] | None


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [inputs, outputs]."""
    return any(base.__name__ == "Conv1D" for base in type(module).__mro__)


def input_dim(layer: nn.Module) -> int:
    return 0 if is_conv1d(layer) else 1


def stored_weight(layer: nn.Module) -> nn.Parameter | None:
    """The registered parameter, read without making ZeRO-3 gather it."""
    return next((value for key, value in layer._parameters.items() if key == "weight"), None)


def select_layers(
    model: nn.Module,
    include: Patterns = None,
    exclude: Patterns = None,
    *,
    frozen_only: bool = False,
) -> dict[str, nn.Module]:
    """The layers that the patterns choose, with every layer that shares a weight with one.

    A pattern is a glob over whole components of a dotted name. Without `include`, the choice is
    every Linear and Conv1D but the output head. Excluding one side of a tie excludes both.
    """
    layers = dict(candidate_layers(model))
    if include is None:
        chosen, spared = set(layers), _ends(model, layers)
    else:
        chosen, spared = matching(layers, include, "include"), set()
    spared |= matching(layers, exclude or (), "exclude")

    def weights(names: Iterable[str]) -> set[int]:
        return {_identity(layers[name]) for name in names}

    wanted, selected = weights(chosen) - weights(spared), {}
    for name, layer in layers.items():
        if _identity(layer) not in wanted or layer in selected:
            continue
        if (weight := stored_weight(layer)) is None:
            raise UnsupportedError(
                f"{name}: its weight is not a parameter of the layer, as under a parametrization "
                "or FSDP1. Quantize before wrapping, or exclude the layer."
            )
        if not (frozen_only and weight.requires_grad):
            selected[layer] = name
    return {name: layer for layer, name in selected.items()}


def tied_groups(layers: Mapping[str, nn.Module]) -> dict[str, list[nn.Module]]:
    """The layers of each distinct weight, under the name of the first."""
    groups: dict[int, tuple[str, list[nn.Module]]] = {}
    for name, layer in layers.items():
        groups.setdefault(_identity(layer), (name, []))[1].append(layer)
    return dict(groups.values())


def _identity(layer: nn.Module) -> int:
    weight = stored_weight(layer)
    return id(layer if weight is None else weight)


def candidate_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Under each of their names. Adapters, which peft's layers list, are there to be trained."""
    adapters: set[nn.Module] = set()
    for name, module in model.named_modules(remove_duplicate=False):
        for child_name, child in module.named_children():
            if child_name in getattr(type(module), "adapter_layer_names", ()):
                adapters.update(child.modules())
        known = isinstance(module, nn.Linear | nn.Embedding) or is_conv1d(module)
        if known and module not in adapters:
            yield name, module


def announce_out_of_reach(model: nn.Module) -> None:
    """Say so if most of the model is in no layer that can be quantized, as stacked experts are."""
    reached = {id(stored_weight(layer)) for _, layer in candidate_layers(model)}
    sizes, others = {}, []
    for name, weight in model.named_parameters():
        layout = getattr(weight, "dsquant_layout", None)
        shape = layout.packing.shape if layout else getattr(weight, "ds_shape", weight.shape)
        sizes[name] = math.prod(shape)
        if id(weight) not in reached and len(shape) > 1:
            others.append(name)
    share = sum(sizes[name] for name in others) / max(1, sum(sizes.values()))
    if share > 0.5:
        largest = max(others, key=sizes.__getitem__)
        announce(
            f"{share:.0%} of the model stays unquantized, such as {largest}: only Linear, Conv1D "
            "and Embedding layers can be quantized"
        )


def _ends(model: nn.Module, layers: Mapping[str, nn.Module]) -> set[str]:
    """Embeddings and output heads, where rounding costs the most."""
    heads: set[nn.Module] = set()
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            head = module.get_output_embeddings()  # type: ignore[operator]
            heads.update(head.modules() if isinstance(head, nn.Module) else ())
    return {
        name
        for name, layer in layers.items()
        if isinstance(layer, nn.Embedding) or layer in heads or "lm_head" in name.split(".")
    }
