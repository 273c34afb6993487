"""`offload_states()` and `reload_states()`, which park a ZeRO job on the host between its steps.

DeepSpeed moves its own buffers. The optimizer's state is moved here, since DeepSpeed would decode
it (stages 1 and 2) or refuse it (stage 3), and so are the weights that are not trained.
"""

import itertools
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
from deepspeed import get_accelerator
from deepspeed.ops.adam import FusedAdam
from deepspeed.runtime.zero.offload_config import OffloadDeviceEnum
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum as Kind
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Stages1And2

from dsquant.deepspeed import internals, patching
from dsquant.deepspeed.patching import Method, Patches, overriding
from dsquant.errors import UnsupportedError
from dsquant.optim.base import QuantizedOptimizer
from dsquant.weights.layers import packed_slots

# Stage 3 keeps these, and reloads from them even if the last offload did not fill them.
_PINNED_BUFFERS = {
    Kind.hp_params: "hp_params_pin_buffers",
    Kind.lp_params: "lp_param_contiguous_pin_buffer",
    Kind.lp_grads: "lp_grad_partitions_flat_pin_buffers",
}


def _joined(zero: Any) -> bool:
    return hasattr(zero, "dsquant_model")


ENTRY = Patches(when=_joined)
PATCHES = Patches(
    when=_joined,
    needs={
        "Stage3": " ".join(["offloaded_states", *_PINNED_BUFFERS.values()]),
        "Stages1And2": "offloaded_states",
    },
)


def join(engine: Any) -> None:
    """Take part if the engine has quantized state or weights. Stages 1 and 2 know no model."""
    zero = engine.optimizer
    if isinstance(zero, Stages1And2 | Stage3) and (
        internals.is_quantized(zero) or packed_slots(engine.module)
    ):
        zero.dsquant_model, zero.dsquant_parked_weights = engine.module, []


@ENTRY.wraps("Stages1And2.offload_states", "Stage3.offload_states")
def _offload(
    original: Method,
    zero: Any,
    include: Container[Kind] | None = None,
    device: OffloadDeviceEnum = OffloadDeviceEnum.cpu,
    pin_memory: bool = True,
    non_blocking: bool = False,
) -> None:
    """Stages 1 and 2 would decode the state, and stage 3 takes only FusedAdam (DeepSpeed#6596)."""
    patching.install("offload_states()")
    wanted = {kind for kind in Kind if include is None or kind in include}
    optimizer, substitutes = zero.optimizer, {}
    if isinstance(optimizer, QuantizedOptimizer):
        substitutes["optimizer"] = FusedAdam.__new__(FusedAdam)  # the one class that stage 3 takes
        substitutes["optimizer"].state = {}
        # A step or a load may have brought the state back since it was parked.
        zero.offloaded_states -= wanted & {Kind.optim_states}
    if isinstance(zero, Stage3):
        # It takes the model's parameters for those in its flat buffer, and overwrites frozen ones.
        substitutes["module"] = types.SimpleNamespace(parameters=lambda: _trained(zero))
        for kind in () if pin_memory else wanted - zero.offloaded_states:
            vars(zero).pop(_PINNED_BUFFERS.get(kind), None)
    with overriding(zero, **substitutes):
        original(zero, include, device, pin_memory, non_blocking)
    if isinstance(optimizer, QuantizedOptimizer) and Kind.optim_states in wanted:
        for param in _trained(zero):  # stages 1 and 2 hold views, which would keep the memory
            if mapping := getattr(param, "_hp_mapping", None):
                mapping.optim_fragment = {}

    def on_host(tensor: torch.Tensor) -> torch.Tensor:
        buffer = torch.empty_like(tensor, device="cpu", pin_memory=pin_memory)
        return buffer.copy_(tensor, non_blocking)

    for _, state, key in _state_entries(zero) if Kind.optim_states in wanted else ():
        if state[key].device.type not in ("cpu", "meta"):  # meta stands for state on NVMe
            state[key] = on_host(state[key])
    for weight in _untrained_weights(zero) if Kind.lp_params in wanted else ():
        if not weight.is_cpu:
            zero.dsquant_parked_weights.append((weight, weight.device))
            weight.data = on_host(weight.data)
    get_accelerator().empty_cache()


@PATCHES.wraps("Stages1And2.reload_states", "Stage3.reload_states")
def _reload(original: Method, zero: Any, non_blocking: bool = False) -> None:
    """DeepSpeed would not bring back what `_offload` has moved itself."""
    quantized = internals.is_quantized(zero)
    if quantized:
        zero.offloaded_states.discard(Kind.optim_states)
    original(zero, non_blocking)
    while zero.dsquant_parked_weights:
        weight, device = zero.dsquant_parked_weights[-1]
        weight.data = weight.data.to(device, non_blocking=non_blocking)
        zero.dsquant_parked_weights.pop()
    if quantized and not zero.optimizer.options.paged:
        for master, state, key in _state_entries(zero):
            if not state[key].is_meta:
                state[key] = state[key].to(master.device, non_blocking=non_blocking)
    internals.renew_state_views(zero)
    if non_blocking:
        get_accelerator().synchronize()


def _state_entries(zero: Any) -> Iterator[tuple[torch.Tensor, dict[str, Any], str]]:
    """Each moment and correction, after its master tensor. The step counter stays on the host."""
    if internals.is_quantized(zero):
        for master, state in zero.optimizer.state.items():
            keys = [key for key in state if key != "step" and torch.is_tensor(state[key])]
            yield from ((master, state, key) for key in keys)


def _trained(zero: Any) -> Iterable[torch.Tensor]:
    return itertools.chain(*(zero.fp16_groups if isinstance(zero, Stage3) else zero.bit16_groups))


def _untrained_weights(zero: Any) -> list[torch.Tensor]:
    trained = set(_trained(zero))
    others = (param for param in zero.dsquant_model.parameters() if param not in trained)
    return [getattr(param, "ds_tensor", param) for param in others]


@PATCHES.wraps("Stages1And2.step", "Stage3.step")
def _step(original: Method, zero: Any, *args: Any, **kwargs: Any) -> Any:
    """The optimizer fetches parked state itself. Parked weights would fail it half-way."""
    _refuse(zero, "step", {Kind.hp_params, Kind.lp_params})
    return original(zero, *args, **kwargs)


def before_save(engine: Any) -> None:
    """It reads the host's copies, so those must have arrived."""
    if _joined(engine.optimizer) and engine.optimizer.offloaded_states:
        get_accelerator().synchronize()


def before_load(engine: Any) -> None:
    """A copy that is still under way would overwrite what is loaded."""
    if _joined(engine.optimizer) and isinstance(engine.optimizer, Stage3):
        _refuse(engine.optimizer, "load a checkpoint", {Kind.lp_params})  # it has no flat weights
    before_save(engine)


def _refuse(zero: Any, action: str, needed: set[Kind]) -> None:
    if parked := sorted(kind.value for kind in needed & zero.offloaded_states):
        raise UnsupportedError(
            f"cannot {action} while offload_states() holds {' and '.join(parked)} on the host. "
            "Nothing was changed; call reload_states() first."
        )
