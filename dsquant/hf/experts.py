"""Quantized experts in transformers and in peft. Each hook is installed when its library is."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import wrapt

from dsquant.weights import experts

_STACK = "MergeModulelist", 0


def register(moe: Any) -> None:
    moe.ALL_EXPERTS_FUNCTIONS.register(experts.IMPLEMENTATION, experts.forward)


def keys_by_expert(converter: Any, keys: list[tuple[str, str]]) -> list[tuple[str, ...]]:
    """Each expert's stored tensors, if `converter` only joins their rows and stacks the experts.

    `keys` pairs each stored name with its pattern, in the order of the experts.
    """
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    if steps not in ([_STACK], [_STACK, ("Concatenate", 1)]):
        return []
    columns = [[key for key, of in keys if of == pattern] for pattern in converter.source_patterns]
    return list(zip(*filter(None, columns), strict=False))  # a missing one shows in the shapes


def join_peft(layers: Any) -> None:
    if hasattr(layers, "ParamWrapper"):  # which serves `target_parameters`
        wrapt.wrap_function_wrapper(layers.ParamWrapper, "_activate_lora", _activate_lora)


def _activate_lora(original: Callable[..., Any], wrapper: Any, args: Any, kwargs: Any) -> Any:
    """Wraps peft's `ParamWrapper._activate_lora`, which builds W + BA for the whole stack."""
    module = wrapper.get_base_layer()
    is_stack = wrapper.parameter_name in experts.stacks_of(module)
    if is_stack and isinstance(module.config, experts.QuantizedExpertsConfig):
        return _adapted(wrapper, module.config, *args, **kwargs)
    return original(*args, **kwargs)


@contextlib.contextmanager
def _adapted(wrapper: Any, config: Any, active_adapters: list[str]) -> Iterator[None]:
    before = config.adapters
    config.adapters += tuple(
        read_adapter(wrapper, n) for n in active_adapters if n in wrapper.lora_A
    )
    try:
        yield
    finally:
        config.adapters = before


def read_adapter(wrapper: Any, name: str) -> experts.Adapter:
    """peft's A is [experts * rank, inputs], and its B is [outputs, rank * experts]."""
    a = wrapper.lora_A[name].weight.unflatten(0, (wrapper.num_experts, -1))
    b = wrapper.lora_B[name].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    # Older releases take every stack for [experts, inputs, outputs].
    swapped = getattr(wrapper, "_did_swap_in_out_features", False)
    if swapped == wrapper.get_base_layer().is_transposed:
        a, b = b.mT, a.mT
    return experts.Adapter(wrapper.parameter_name, a, b.contiguous(), wrapper.scaling[name])
