"""Making a parameter's moments, and handing them to the kernels."""

from typing import Any

import torch

from dsquant import kernels
from dsquant.kernels.formats import Codec, Encoded
from dsquant.optim.placement import Placement, distribute_like, local
from dsquant.tensors import QuantizedState


def wrap(param: torch.Tensor, encoded: Encoded) -> Any:
    """What `optimizer.state[param]` holds for a local shard."""
    shard = QuantizedState(encoded) if encoded.codec.quantized else encoded.codes
    return distribute_like(param, shard, tuple(param.shape))


def zeros(param: torch.Tensor, codec: Codec, placement: Placement) -> Any:
    layout, device = placement.layout, local(param).device
    if codec.quantized:
        return wrap(param, Encoded.zeros(codec, layout, device))
    values = torch.zeros(layout.shape, dtype=torch.float32, device=device)
    return wrap(param, Encoded.plain(values, codec.signed, layout))


def as_encoded(
    moment: torch.Tensor, codec: Codec, placement: Placement, device: torch.device
) -> Encoded | None:
    """The moment's own tensors, if they are just what a kernel will assume."""
    shard, layout = local(moment), placement.layout
    if type(shard) is QuantizedState:
        encoded = shard.encoded
        fits = encoded.codec == codec and encoded.layout == layout and shard.is_whole
    else:
        encoded = Encoded.plain(shard, codec.signed, layout)
        fits = type(shard) is torch.Tensor and shard.dtype == torch.float32
        fits = fits and not codec.quantized and shard.shape == layout.shape
    in_place = encoded.codes.is_contiguous() and encoded.scales.is_contiguous()
    return encoded if fits and in_place and encoded.codes.device == device else None


def recode(
    shard: torch.Tensor, codec: Codec, placement: Placement, device: torch.device
) -> Encoded:
    """A copy of a local shard in the given format. Equal formats keep their bytes."""
    layout = placement.layout
    if codec.quantized:
        state = QuantizedState(Encoded.zeros(codec, layout, device))
        state.copy_(shard)
        return state.encoded
    values = torch.empty(layout.shape, dtype=torch.float32, device=device).copy_(shard)
    kernels.check_encodable(values, codec.signed)
    return Encoded.plain(values, codec.signed, layout)


def bits_of(moment: torch.Tensor) -> int:
    shard = local(moment)
    return shard.bits if isinstance(shard, QuantizedState) else 32
