"""Making a parameter's moments, and handing them to the kernels."""

from typing import Any

import torch

from dsquant import kernels
from dsquant.formats.state import Codec, Encoded, Layout
from dsquant.optim.state.placement import Home, distribute_like, local
from dsquant.tensors import QuantizedState


def wrap(param: torch.Tensor, encoded: Encoded) -> Any:
    """What `optimizer.state[param]` holds for a local shard."""
    shard = QuantizedState(encoded) if encoded.codec.quantized else encoded.codes
    return distribute_like(param, shard, tuple(param.shape))


def zeros(codec: Codec, layout: Layout, home: Home) -> Encoded:
    if not codec.quantized:
        return Encoded.plain(home.zeros(layout.shape, torch.float32), codec.signed, layout)
    codes = home.zeros(layout.codes_shape(codec), torch.uint8)
    return Encoded(codec, layout, codes, home.zeros(layout.scales_shape(codec), torch.float32))


def as_encoded(moment: Any, codec: Codec, layout: Layout, home: Home) -> Encoded | None:
    """The moment's own tensors, if they are just what a kernel will assume."""
    shard = local(moment)
    if type(shard) is QuantizedState:
        encoded = shard.encoded
        fits = encoded.codec == codec and encoded.layout == layout and shard.is_whole
    else:
        encoded = Encoded.plain(shard, codec.signed, layout)
        fits = type(shard) is torch.Tensor and shard.dtype == torch.float32
        fits = fits and not codec.quantized and shard.shape == layout.shape
    return encoded if fits and home.holds(encoded.codes) and home.holds(encoded.scales) else None


def recode(shard: torch.Tensor, codec: Codec, layout: Layout, home: Home) -> Encoded:
    """A copy of a local shard in the given format. Equal formats keep their bytes."""
    encoded = zeros(codec, layout, home)
    if codec.quantized:
        QuantizedState(encoded).copy_(shard)
    else:
        kernels.check_encodable(encoded.codes.copy_(shard), codec.signed)
    return encoded


def bits_of(moment: torch.Tensor) -> int:
    shard = local(moment)
    return shard.bits if isinstance(shard, QuantizedState) else 32
