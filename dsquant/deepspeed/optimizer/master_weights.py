"""ZeRO's master weights, with the corrections of `master_bits`, out to float32 and back in."""

from collections.abc import Mapping
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import utils

from dsquant.deepspeed import compat, internals
from dsquant.deepspeed.patching import Method, Patches, overriding
from dsquant.errors import CheckpointError, UnsupportedError
from dsquant.formats.state import CORRECTION_DTYPES
from dsquant.optim.base import QuantizedOptimizer
from dsquant.optim.state import master_weights
from dsquant.utils.shapes import whole_shape

PATCHES = Patches(
    when=internals.is_quantized,
    needs={"Stages1And2": "bit16_groups round_robin_bit16_groups", "Stage3": "fp16_groups"},
)


@PATCHES.wraps("Stages1And2._link_all_hp_params")
def _link_in_flat_order(original: Method, zero: Any) -> None:
    """DeepSpeed maps each parameter to its master weights as if round_robin_gradients were off."""
    with overriding(zero, bit16_groups=zero.round_robin_bit16_groups):
        original(zero)


@PATCHES.wraps("Stage3._create_fp32_partitions")
def _create_clean_masters(original: Method, zero: Any, **kwargs: Any) -> None:
    """The masters are copies of the partitions, padding included."""
    compat.zero_the_padding(zero)
    original(zero, **kwargs)


def fp32_state_dict(engine: Any) -> dict[str, torch.Tensor]:
    """The trained parameters' master weights, in float32 on the host. Every rank calls it."""
    bits, floats = _prepare(engine), {}
    for param in dict.fromkeys(_trained(engine).values()):
        weight, correction = utils.safe_get_full_fp32_param(param), None
        if bits:
            weight = weight.to(param.dtype)
            correction = _whole_correction(engine, param).to(CORRECTION_DTYPES[bits])
        floats[param] = master_weights.join(weight, correction).cpu()
    return {name: floats[param] for name, param in _trained(engine).items()}


@torch.no_grad()
def load_fp32_state_dict(engine: Any, state_dict: Mapping[str, torch.Tensor]) -> None:
    """Set the trained parameters and their master weights. Every rank passes the same whole."""
    bits, trained = _prepare(engine), _trained(engine)
    for name, param in trained.items():
        shape = whole_shape(param)
        found = tuple(state_dict[name].shape) if name in state_dict else "missing"
        if found != shape:
            raise CheckpointError(f"{name} should have shape {shape}, and is {found}")
    for name, param in trained.items():
        weight = state_dict[name].to(engine.device)
        if bits:
            weight, correction = master_weights.split(weight, param.dtype, bits)
            _set(engine, param, correction, master_weights.KEY)
        _set(engine, param, weight, None)
        with deepspeed.zero.GatheredParameters(param, modifier_rank=0):
            param.copy_(weight)


def _trained(engine: Any) -> dict[str, Any]:
    """A parameter in none of the optimizer's groups has no master weight."""
    zero = engine.optimizer
    names = ("fp16_groups", "bit16_groups", "bf16_groups")  # stage 3; 1 and 2; BF16_Optimizer
    groups = next(getattr(zero, name) for name in names if hasattr(zero, name))
    owned = {param for group in groups for param in group}
    named = engine.module.named_parameters(remove_duplicate=False)
    return {name: param for name, param in named if param in owned}


def _prepare(engine: Any) -> int | None:
    """The masters' bits if they have corrections, which then exist even before the first step."""
    optimizer = engine.basic_optimizer
    if not isinstance(optimizer, QuantizedOptimizer) or not engine.zero_optimization():
        raise UnsupportedError("float32 master weights need a dsquant optimizer and ZeRO 1, 2 or 3")
    settings = list(map(optimizer.settings_of, range(len(optimizer.param_groups))))
    bits = {each.master_bits for each in settings}
    if bits == {16} or not engine.bf16_master_weights_and_gradients():
        return None
    if len(bits) > 1:
        raise UnsupportedError(f"the groups must agree on master_bits for this, and have {bits}")
    zero, swapper = engine.optimizer, internals.swapper_of(engine.optimizer)
    for position, (group, master, _) in enumerate(internals.masters(engine)):
        if is_on_disk := swapper and swapper.holds(master):
            zero._optimizer_states_and_gradient_swap_in(position)
        optimizer.ensure_state(master, settings[group])
        if is_on_disk:
            zero._optimizer_states_and_gradient_swap_out(position)
    internals.renew_state_views(engine.optimizer)
    return int(bits.pop())


def _whole_correction(engine: Any, param: Any) -> torch.Tensor:
    if not engine.zero_optimization_partition_weights():
        return utils.safe_get_full_optimizer_state(param, master_weights.KEY)  # type: ignore[no-any-return]
    # Stage 3 would gather it as bfloat16.
    shard: torch.Tensor = utils.safe_get_local_optimizer_state(param, master_weights.KEY).int()
    group = param.ds_process_group  # an expert's is smaller than the engine's
    whole = shard.new_empty(deepspeed.comm.get_world_size(group) * len(shard))
    dist.all_gather_into_tensor(whole, shard, group)
    return whole[: param.ds_numel].view(param.ds_shape)


def _set(engine: Any, param: Any, whole: torch.Tensor, key: str | None) -> None:
    if not engine.zero_optimization_partition_weights():
        param.set_full_hp_param(whole, key)
        return
    # Stage 3's setter of whole tensors needs a size that the ranks divide.
    group = param.ds_process_group
    rank, ranks = deepspeed.comm.get_rank(group), deepspeed.comm.get_world_size(group)
    padded = torch.nn.functional.pad(whole.flatten(), (0, -whole.numel() % ranks))
    engine.optimizer.set_local_hp_param(padded.chunk(ranks)[rank], param, key)
