"""Which weights to quantize. Nothing here reads a weight's values."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping

from torch import nn

from dsquant.config import matching
from dsquant.errors import UnsupportedError
from dsquant.utils.log import announce
from dsquant.utils.shapes import whole_shape
from dsquant.weights.experts import stacks_of
from dsquant.weights.flat_parameter import layout_of
from dsquant.weights.slots import Slot, is_conv1d

Patterns = str | Iterable[str] | None

_ROUTERS = ("gate", "router", "shared_expert_gate")  # beside the experts, in every family


def select_weights(
    model: nn.Module,
    include: Patterns = None,
    exclude: Patterns = None,
    *,
    experts: bool | None = None,
    frozen_only: bool = False,
) -> dict[str, Slot]:
    """The slots that the patterns choose, and every slot that is tied to one of them.

    A pattern is a glob over whole components of a dotted name. Without `include`, the choice is
    all but embeddings and output heads. Excluding one side of a tie excludes both. Routers are
    never taken, except that `experts=False` knows nothing of mixtures.
    """
    slots = {n: slot for n, slot in candidates(model) if experts is not False or not slot.is_stack}
    if include is None:
        chosen, spared = set(slots), _embeddings_and_heads(model, slots)
        if not frozen_only:  # engines' checkpoints hold peft's frozen copy of a head packed
            heads = task_heads(model)
            spared |= {name for name, slot in slots.items() if slot.module in heads}
    else:
        chosen, spared = matching(slots, include, "include"), set()
    spared |= matching(slots, exclude or (), "exclude") | _routers(slots)

    def weights(names: Iterable[str]) -> set[object]:
        return {_identity(slots[name]) for name in names}

    wanted, selected = weights(chosen) - weights(spared), {}
    for name, slot in slots.items():
        if _identity(slot) not in wanted or slot in selected:
            continue
        if slot.parameter is None:
            raise UnsupportedError(
                f"{name}: its weight is not a parameter of the layer, as under a parametrization "
                "or FSDP1. Quantize before wrapping, or exclude the layer."
            )
        if not (frozen_only and slot.parameter.requires_grad):
            selected[slot] = name
    return {name: slot for slot, name in selected.items()}


def distinct(slots: Mapping[str, Slot]) -> dict[str, Slot]:
    """Of slots that are tied, only the first."""
    first: dict[object, tuple[str, Slot]] = {}
    for name, slot in slots.items():
        first.setdefault(_identity(slot), (name, slot))
    return dict(first.values())


def _identity(slot: Slot) -> object:
    return slot if slot.parameter is None else id(slot.parameter)


def candidates(model: nn.Module) -> Iterator[tuple[str, Slot]]:
    """What can be quantized, under each of its names. peft's adapters are left to be trained."""
    adapters: set[nn.Module] = set()
    for name, module in model.named_modules(remove_duplicate=False):
        for child_name, child in module.named_children():
            if child_name in getattr(type(module), "adapter_layer_names", ()):
                adapters.update(child.modules())
        known = isinstance(module, nn.Linear | nn.Embedding) or is_conv1d(module)
        if known and module not in adapters:
            yield name, Slot(module)
        for attribute in stacks_of(module):
            yield f"{name}.{attribute}".lstrip("."), Slot(module, attribute)


def _routers(slots: Mapping[str, Slot]) -> set[str]:
    """A rounded router would send tokens to other experts, and it is too small to save much."""
    paths = {name: f".{name}.".replace(".base_layer", "") for name in slots}  # as without peft
    blocks = {paths[name].rsplit(".", 3)[0] for name, slot in slots.items() if slot.is_stack}
    routers = tuple(f"{block}.{router}." for block in blocks for router in _ROUTERS)
    return {name for name, path in paths.items() if path.startswith(routers)}


def announce_out_of_reach(model: nn.Module) -> None:
    """Say so if most of the model is in no layer that can be quantized."""
    reached = {id(slot.parameter) for _, slot in candidates(model)}
    sizes, others = {}, []
    for name, weight in model.named_parameters():
        layout = layout_of(weight)
        shape = layout.packing.shape if layout else whole_shape(weight)
        sizes[name] = math.prod(shape)
        if id(weight) not in reached and len(shape) > 1:
            others.append(name)
    share = sum(sizes[name] for name in others) / max(1, sum(sizes.values()))
    if share > 0.5:
        largest = max(others, key=sizes.__getitem__)
        announce(
            f"{share:.0%} of the model stays unquantized, such as {largest}: only Linear, Conv1D "
            "and Embedding layers, and the experts of transformers' registry, can be quantized"
        )


def task_heads(model: nn.Module) -> set[nn.Module]:
    """What a classifier, a reward model or the like adds to its backbone in transformers."""
    heads: set[nn.Module] = set()
    for module in filter(_is_pretrained, model.modules()):
        is_for_task = re.search("For[A-Z]", type(module).__name__)
        if is_for_task and module.get_output_embeddings() is None:  # type: ignore[operator]
            children = list(module.children())
            added = [each for each in children if not any(map(_is_pretrained, each.modules()))]
            if len(added) < len(children):
                heads.update(part for child in added for part in child.modules())
    return heads


def _is_pretrained(module: nn.Module) -> bool:
    return hasattr(type(module), "get_output_embeddings")


def _embeddings_and_heads(model: nn.Module, slots: Mapping[str, Slot]) -> set[str]:
    """Rounding costs the most in these."""
    heads: set[nn.Module] = set()
    for module in filter(_is_pretrained, model.modules()):
        head = module.get_output_embeddings()  # type: ignore[operator]
        heads.update(head.modules() if isinstance(head, nn.Module) else ())
    return {
        name
        for name, (layer, _) in slots.items()
        if isinstance(layer, nn.Embedding) or layer in heads or "lm_head" in name.split(".")
    }
