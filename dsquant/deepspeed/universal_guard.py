"""DeepSpeed's ds_to_universal copies two moments, and would drop a third without a word.

It stops by itself at quantized moments, but not at float32 ones. It looks states up by their
number, while loading takes any key that the groups list, so other keys stop it and nothing else.
"""

from typing import Any

from dsquant.kernels.rules import Moment
from dsquant.optim.base import QuantizedOptimizer

_COPIED = {"exp_avg", "exp_avg_sq"}


def state_key(number: int | str, moments: tuple[Moment, ...]) -> int | str:
    if isinstance(number, str) or all(moment.name in _COPIED for moment in moments):
        return number
    return f"dsquant-{number}"


def install(optimizer: QuantizedOptimizer[Any]) -> None:
    """For an optimizer under ZeRO."""
    optimizer.register_state_dict_post_hook(_rename_states)


def _rename_states(optimizer: Any, state_dict: dict[str, Any]) -> None:
    moments, states = optimizer._moments, state_dict["state"]
    state_dict["state"] = {state_key(key, moments): state for key, state in states.items()}
    for group in state_dict["param_groups"]:
        group["params"] = [state_key(key, moments) for key in group["params"]]
