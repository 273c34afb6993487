"""DeepSpeed's ds_to_universal copies two moments, and would drop any other state without a word.

It stops by itself at quantized moments, but not at float32 ones. It looks states up by their
number, while loading takes any key that the groups list, so other keys stop it and nothing else.
"""

from collections.abc import Collection
from typing import Any

from dsquant.optim.base import QuantizedOptimizer
from dsquant.optim.state import master_weights

_COPIED = {"exp_avg", "exp_avg_sq"}


def state_key(number: int | str, names: Collection[str]) -> int | str:
    """`names` are those of the tensors in the optimizer's states."""
    if isinstance(number, str) or _COPIED.issuperset(names):
        return number
    return f"dsquant-{number}"


def install(optimizer: QuantizedOptimizer[Any]) -> None:
    """For an optimizer under ZeRO."""
    optimizer.register_state_dict_post_hook(_rename_states)


def _rename_states(optimizer: Any, state_dict: dict[str, Any]) -> None:
    groups, states = optimizer.param_groups, state_dict["state"]
    names = [moment.name for group in groups for moment in optimizer.moments_of(group)]
    names += [master_weights.KEY] * any(master_weights.KEY in state for state in states.values())
    state_dict["state"] = {state_key(key, names): state for key, state in states.items()}
    for group in state_dict["param_groups"]:
        group["params"] = [state_key(key, names) for key in group["params"]]
