"""`Slot`: the address of a weight, as a module and the name of one of its parameters."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from dsquant.weights.experts import stacks_of

WEIGHT = "weight"


class Slot(NamedTuple):
    """Tied slots hold the same parameter, and one module may have several that are quantized."""

    module: nn.Module
    attribute: str = WEIGHT

    @property
    def parameter(self) -> Any:
        """The registered parameter, or None. Indexing `_parameters` would make ZeRO-3 gather it."""
        registered = self.module._parameters.items()
        return next((value for key, value in registered if key == self.attribute), None)

    @property
    def is_stack(self) -> bool:
        """Whether this is one projection of all the experts of a mixture."""
        return self.attribute in stacks_of(self.module)

    @property
    def input_dim(self) -> int:
        """The dimension of the weight that a product sums over."""
        if self.is_stack:
            return 1 if self.module.is_transposed else 2
        return 0 if is_conv1d(self.module) else 1

    def parameter_name(self, name: str) -> str:
        """The inverse of `layer_name`."""
        return f"{name}.{WEIGHT}" if self.attribute == WEIGHT else name


def layer_name(parameter_name: str) -> str:
    """What patterns and errors call a weight: its parameter's name, without a final "weight"."""
    return f".{parameter_name}".removesuffix(f".{WEIGHT}")[1:]


def slots_in(module: nn.Module) -> list[Slot]:
    """The module's own, without those of its children."""
    return [Slot(module, key) for key, value in module._parameters.items() if value is not None]


def named_slots(model: nn.Module) -> Iterator[tuple[str, Slot]]:
    """Every slot of the model, under its `layer_name`."""
    for path, module in model.named_modules():
        for slot in slots_in(module):
            yield layer_name(f"{path}.{slot.attribute}".lstrip(".")), slot


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [inputs, outputs]."""
    return any(base.__name__ == "Conv1D" for base in type(module).__mro__)


def is_sharded(parameter: Any) -> bool:
    """Whether ZeRO-3 has partitioned it, or it is a DTensor."""
    return hasattr(parameter, "ds_id") or hasattr(parameter, "_local_tensor")
