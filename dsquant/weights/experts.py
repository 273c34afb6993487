"""The forward pass of a mixture's experts, for transformers' registry of implementations.

transformers stacks the experts of a projection into one 3-D parameter. Its own implementations
multiply by the whole stack, which would decode all of it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsquant.errors import UnsupportedError
from dsquant.kernels.weights import FEW_TOKENS
from dsquant.tensors.weight_stacks import grouped_product
from dsquant.utils.heap import release_free_memory

IMPLEMENTATION = "dsquant"
_KNOWN_FLAGS = {
    *("has_gate", "has_bias", "has_post_expert_norm", "is_transposed", "is_concatenated"),
    *("_is_expert_parallel", "_is_hf_initialized"),
}


class Adapter(NamedTuple):
    """Adds `scaling * b[expert] @ a[expert]` to each expert of a stack."""

    attribute: str
    a: Tensor  # [experts, rank, inputs]
    b: Tensor  # [experts, outputs, rank]
    scaling: float


class QuantizedExpertsConfig:
    """Replaces one module's `config`, so that it alone runs `forward` below.

    The model's config is shared with layers that are not quantized, and `generate` changes it.
    """

    _experts_implementation = IMPLEMENTATION

    def __init__(self, model_config: Any) -> None:
        self.model_config = model_config
        self.adapters: tuple[Adapter, ...] = ()  # of the call in progress

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # copying and pickling ask before `model_config` is there
            raise AttributeError(name)
        return getattr(self.model_config, name)


def stacks_of(module: nn.Module) -> tuple[str, ...]:
    """The names of the module's stacked weights, if transformers' registry serves it."""
    if "is_transposed" not in vars(module) or not hasattr(module, "_apply_gate"):
        return ()
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def expert_name(stack: str, index: int) -> str:
    return f"{stack}[{index}]"


def require_understood(module: nn.Module) -> None:
    """A flag from a later transformers asks for arithmetic that `forward` would leave out."""
    for flag in sorted(vars(module).keys() - _KNOWN_FLAGS):
        if flag.startswith(("has_", "is_")) and getattr(module, flag) is True:
            raise UnsupportedError(
                f"{type(module).__name__} has {flag}, which dsquant does not implement. "
                "Pass experts=False."
            )


def choose_forward(module: Any, quantized: bool) -> None:
    if quantized != isinstance(config := module.config, QuantizedExpertsConfig):
        module.config = QuantizedExpertsConfig(config) if quantized else config.model_config


class _Routes:
    """Each pair of a token and one of its experts, sorted by expert. An index past the last
    expert stands for none."""

    def __init__(self, top_k_index: Tensor, experts: int) -> None:
        self.tokens, self.top_k = top_k_index.shape
        chosen, order = top_k_index.reshape(-1).sort(stable=True)
        self.counts: list[int] = chosen.bincount(minlength=experts)[:experts].tolist()
        self.experts, self.order = chosen[: sum(self.counts)], order[: sum(self.counts)]

    def spread(self, hidden: Tensor) -> Tensor:
        # Indexing with repeated tokens would add up their gradients in no fixed order.
        repeated = hidden.unsqueeze(1).expand(-1, self.top_k, -1)
        return repeated[self.order // self.top_k, self.order % self.top_k]

    def combine(self, rows: Tensor, top_k_weights: Tensor) -> Tensor:
        width = rows.shape[1]
        pairs = rows.new_zeros(self.tokens * self.top_k, width).index_copy_(0, self.order, rows)
        return (pairs.view(self.tokens, self.top_k, width) * top_k_weights.unsqueeze(-1)).sum(1)


@torch._disable_dynamo  # the loops over experts depend on the data
def forward(module: Any, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if hidden.is_cpu and len(hidden) > FEW_TOKENS:
        release_free_memory()  # or each layer's temporaries would add to the heap
    routes = _Routes(top_k_index, len(module.down_proj))
    rows = _activated(module, routes, routes.spread(hidden))
    rows = _project(module, "down_proj", routes, rows)
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, routes.experts)
    return routes.combine(rows, top_k_weights).to(hidden.dtype)


def inputs_by_expert(
    module: Any, attribute: str, hidden: Tensor, top_k_index: Tensor
) -> Iterator[tuple[int, Tensor]]:
    """What one stack is multiplied with in such a call, for calibration."""
    routes = _Routes(top_k_index, len(module.down_proj))
    rows = routes.spread(hidden)
    rows = _activated(module, routes, rows) if attribute == "down_proj" else rows
    return ((expert, own) for expert, own in enumerate(rows.split(routes.counts)) if len(own))


def _activated(module: Any, routes: _Routes, rows: Tensor) -> Tensor:
    up, _ = stacks_of(module)
    activate = module._apply_gate if up == "gate_up_proj" else module.act_fn
    return activate(_project(module, up, routes, rows))  # type: ignore[no-any-return]


def _project(module: Any, attribute: str, routes: _Routes, rows: Tensor) -> Tensor:
    weight, counts, kind = getattr(module, attribute), routes.counts, rows.device.type
    autocast = not rows.is_meta and torch.is_autocast_enabled(kind)
    rows = rows.to(torch.get_autocast_dtype(kind) if autocast else weight.dtype)
    out = grouped_product(rows, counts, weight, module.is_transposed, routes.tokens <= FEW_TOKENS)
    for adapter in getattr(module.config, "adapters", ()):
        if adapter.attribute == attribute:
            narrow = grouped_product(rows, counts, adapter.a, False) * adapter.scaling
            out += grouped_product(narrow, counts, adapter.b, False)
    if module.has_bias:
        out += getattr(module, f"{attribute}_bias")[routes.experts]
    return out
