"""Reading the state that torchao's and bitsandbytes' optimizers saved, as float32 moments."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from dsquant.errors import CheckpointError
from dsquant.fsdp.dtensors import distribute_like, local
from dsquant.kernels.rules import Moment

_BITSANDBYTES_NEST = "__bnb_optimizer_quant_state__"
_BITSANDBYTES_BLOCK = 256


def translate(
    saved: Mapping[str, Any], moments: tuple[Moment, ...], shape: torch.Size, name: str
) -> Mapping[str, Any]:
    """One parameter's state under our keys. Ours and PyTorch's Adam's come back as they are."""
    if list(saved) == [kind.name for kind in moments] and len(moments) == 1:
        return {**saved, "step": 1}  # other SGDs and Lions count no steps
    if _BITSANDBYTES_NEST in saved or "state1" in saved:
        state = _from_bitsandbytes(saved, moments, shape, name)
    elif any(map(_is_torchao, saved.values())):
        state = {key: _from_torchao(value) for key, value in saved.items()}
    else:
        return saved
    first, second = (local(state.get(key)) for key in ("exp_avg", "exp_avg_sq"))  # type: ignore[arg-type]
    if first is not None and second is not None and first.shape == second.shape:
        # Their second moment can round to zero beside a nonzero first. That would divide by eps.
        second.copy_(torch.where(second == 0, first * first, second))
    return state


def _is_torchao(value: Any) -> bool:
    return type(local(value)).__module__.startswith("torchao.")


def _from_torchao(value: Any) -> Any:
    if not _is_torchao(value):
        return value
    values = local(value).dequantize().float()
    return distribute_like(value, values, value.shape) if isinstance(value, DTensor) else values


def _from_bitsandbytes(
    saved: Mapping[str, Any], moments: tuple[Moment, ...], shape: torch.Size, name: str
) -> dict[str, Any]:
    state = {**saved, **saved.get(_BITSANDBYTES_NEST, {})}
    state.pop(_BITSANDBYTES_NEST, None)
    if len(moments) == 1 and "state1" in state and "state2" not in state:
        moment = _decode(state, 1, 1, name)
        return {**state, moments[0].name: moment}
    if "state1" not in state or "state2" not in state:
        raise CheckpointError(f"{name} is from bitsandbytes, but lacks state1 or state2")
    stacked = state["state1"].shape == (2, *shape)  # AdEMAMix's two averages
    # Its CUDA kernel then shifts the slow average's scales by one, and never writes the last.
    ragged = stacked and "absmax1" in state and shape.numel() % _BITSANDBYTES_BLOCK
    if ragged and state["absmax1"].flatten()[-1] == 0 < state["absmax2"][-1]:
        raise CheckpointError(
            f"{name}: bitsandbytes' CUDA AdEMAMix overwrote some of its own scales here, since "
            f"{_BITSANDBYTES_BLOCK} does not divide the size. Remove this parameter's state."
        )
    first, second = _decode(state, 1, 1 + stacked, name), _decode(state, 2, 1, name)
    if stacked:
        return {**state, "exp_avg": first[0], "exp_avg_slow": first[1], "exp_avg_sq": second}
    return {**state, "exp_avg": first, "exp_avg_sq": second}


def _decode(state: dict[str, Any], number: int, stacked: int, name: str) -> torch.Tensor:
    """Take one of bitsandbytes' states out of `state`: a table's entry times a block's scale."""
    codes: torch.Tensor = state.pop(f"state{number}")
    table, scales = state.pop(f"qmap{number}", None), state.pop(f"absmax{number}", None)
    if table is None and scales is None and codes.is_floating_point():
        return codes.to(torch.float32, copy=True)
    size = codes.numel() // stacked
    blocks = -(-size // _BITSANDBYTES_BLOCK)
    if table is None or scales is None or codes.dtype != torch.uint8:
        raise CheckpointError(f"{name} needs uint8 state{number}, qmap{number} and absmax{number}")
    if (table.numel(), scales.numel()) != (256, stacked * blocks):
        raise CheckpointError(
            f"{name}: absmax{number} has {scales.numel()} scales, and blocks of "
            f"{_BITSANDBYTES_BLOCK} need {stacked * blocks}, with a qmap of 256"
        )
    scales = scales.view(stacked, blocks).repeat_interleave(_BITSANDBYTES_BLOCK, 1)[:, :size]
    values: torch.Tensor = table.to(codes.device)[codes.int()] * scales.reshape(codes.shape)
    return values
