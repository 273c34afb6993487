"""Arithmetic on a packed weight of any format.

A format's `KERNELS` names a module. Each function is taken from that module in the device's
backend, or else in the reference backend, or else in this folder. Two are required:

    quantize(packing, values, ranges, out)      fills the parts in `out`
    dequantize(packing, parts, out)             fills `out` with the values

Their tensors are contiguous and not empty. `search`, `is_sound` and `product` replace the general
forms here, and `multiply` serves a few tokens wherever `can_multiply`.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from dsquant.errors import CheckpointError, ConfigError, UnsupportedError
from dsquant.formats.packing import WEIGHT_DTYPES, Packing, Parts, Ranges, device_of
from dsquant.kernels.backends import family_for

FEW_TOKENS = 8  # up to here a product is bound by reading the weight
_TILE_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 25}
_CLIPPINGS = [1 - step / 40 for step in range(21)]


def _kernel(packing: Packing, device: torch.device, name: str, default: Any = None) -> Any:
    modules = family_for(device, packing.KERNELS)
    return next((getattr(module, name) for module in modules if hasattr(module, name)), default)


def quantize(packing: Packing, values: Tensor, ranges: Any = None) -> Parts:
    """`ranges` are the lowest and the highest value of each group, or what `search` gave."""
    if values.shape != packing.shape or not values.is_floating_point():
        raise ConfigError(
            f"needs floats of shape {packing.shape}, not {values.dtype} of {tuple(values.shape)}"
        )
    if values.is_meta or not values.numel():
        return packing.zeros(values.device)
    cast = values.detach().to(packing.dtype).contiguous()
    if not all(end.isfinite() for end in cast.aminmax()):
        raise ConfigError(f"cannot quantize values that are not finite in {packing.dtype}")
    parts = {name: cast.new_empty(p.shape, dtype=p.dtype) for name, p in packing.parts.items()}
    ranges = _per_group(packing, ranges, cast.device) if isinstance(ranges, tuple) else ranges
    _kernel(packing, cast.device, "quantize")(packing, cast, ranges, parts)
    if not is_sound(packing, parts):
        raise ConfigError(f"the range of the values is too wide to quantize in {packing.dtype}")
    return parts


def _per_group(packing: Packing, ranges: Ranges, device: torch.device) -> Ranges:
    groups = packing.parts["scales"].shape
    try:
        low, high = (e.detach().to(device, packing.dtype).expand(groups) for e in ranges)
    except RuntimeError:
        shapes = [tuple(end.shape) for end in ranges]
        raise ConfigError(f"ranges of {shapes} do not fit {groups} groups") from None
    if not (low.isfinite() & high.isfinite() & (low <= high)).all():
        raise ConfigError(f"ranges must be finite in {packing.dtype}, and run from low to high")
    return low.contiguous(), high.contiguous()


def search(packing: Packing, values: Tensor, importance: Tensor | None) -> Any:
    """The `ranges` for `quantize` with the least squared error, weighted by `importance`."""
    if own := _kernel(packing, values.device, "search"):
        return own(packing, values, importance)
    weights = values.new_ones(()) if importance is None else importance.to(values.device)
    step = _tile_rows(packing, values.device)
    tiles = zip(values.split(step), weights.expand(packing.shape).split(step), strict=True)
    found = [_best_clipping(packing.resized(0, len(tile)), tile, each) for tile, each in tiles]
    return tuple(torch.cat(ends) for ends in zip(*found, strict=True))


def _best_clipping(packing: Packing, values: Tensor, weights: Tensor) -> Ranges:
    """Shrink each group's extremes by every factor of `_CLIPPINGS`, and keep its best."""
    groups = packing.parts["scales"]
    folded = [size for pair in zip(groups.shape, groups.span, strict=True) for size in pair]
    within, exact = tuple(range(1, len(folded), 2)), values.float()
    low, high = exact.reshape(folded).amin(within), exact.reshape(folded).amax(within)
    errors = []
    for factor in _CLIPPINGS:
        decoded = dequantize(packing, quantize(packing, values, (low * factor, high * factor)))
        errors.append(((decoded - exact).square() * weights).reshape(folded).sum(within))
    if errors[0].any() and torch.equal(errors[0], errors[-1]):
        raise UnsupportedError(f"{packing.format} ignores ranges, so it cannot be calibrated")
    best = low.new_tensor(_CLIPPINGS)[torch.stack(errors).argmin(0)]
    return low * best, high * best


def dequantize(packing: Packing, parts: Parts, out: Tensor | None = None) -> Tensor:
    """`out` may be an earlier result for the same packing, to be overwritten."""
    if out is None:
        out = torch.empty(packing.shape, dtype=packing.dtype, device=device_of(parts))
    if out.numel() and not out.is_meta:
        _kernel(packing, out.device, "dequantize")(packing, for_kernel(parts), out)
    return out


def check(packing: Packing, parts: Parts, name: str) -> None:
    """For parts that were read from a file. Errors start with `name`."""
    packing.check_layout(parts, name)
    if device_of(parts).type != "meta" and not is_sound(packing, parts):
        raise CheckpointError(f"{name} is damaged: it holds scales that no quantizer writes")


def is_sound(packing: Packing, parts: Parts) -> bool:
    return bool(_kernel(packing, device_of(parts), "is_sound", decodes_finite)(packing, parts))


def decodes_finite(packing: Packing, parts: Parts) -> bool:
    return all(bool(tile.isfinite().all()) for _, tile in _tiles(packing, parts))


def product(
    packing: Packing, inputs: Tensor, parts: Parts, input_dim: int, bias: Tensor | None = None
) -> Tensor:
    """[tokens, inputs] times the matrix, summed over its `input_dim`, in the inputs' dtype."""
    if _is_direct(packing, inputs, input_dim):
        multiply: Callable[..., Tensor] = _kernel(packing, inputs.device, "multiply")
        return multiply(packing, inputs, for_kernel(parts), bias)
    general: Callable[..., Tensor] = _kernel(packing, inputs.device, "product", decoded_product)
    return general(packing, inputs, parts, input_dim, bias)


def _is_direct(packing: Packing, inputs: Tensor, input_dim: int) -> bool:
    """`multiply` does not round decoded values to their dtype, which finer inputs would show."""
    return bool(
        0 < len(inputs) <= FEW_TOKENS
        and inputs.dtype in WEIGHT_DTYPES
        and torch.finfo(inputs.dtype).eps >= torch.finfo(packing.dtype).eps
        and not (inputs.is_meta or 0 in packing.shape)
        and _kernel(packing, inputs.device, "can_multiply", lambda *_: False)(packing, input_dim)
    )


def input_gradient(packing: Packing, grad: Tensor, parts: Parts, input_dim: int) -> Tensor:
    return decoded_product(packing, grad, parts, 1 - input_dim, None)


def decoded_product(
    packing: Packing, inputs: Tensor, parts: Parts, dim: int, bias: Tensor | None
) -> Tensor:
    linear = torch.nn.functional.linear
    if len(inputs) > FEW_TOKENS or _tile_rows(packing, inputs.device) >= packing.shape[0]:
        weight = dequantize(packing, parts).to(inputs.dtype)
        return linear(inputs, weight if dim else weight.T, bias)
    wide = torch.promote_types(inputs.dtype, torch.float32)
    total = inputs.new_zeros(len(inputs), packing.shape[1 - dim], dtype=wide)
    for rows, decoded in _tiles(packing, parts):
        tile = decoded.to(inputs.dtype)
        if dim:
            total[:, rows] = linear(inputs, tile)
        else:
            total.addmm_(inputs[:, rows].to(wide), tile.to(wide))
    return (total if bias is None else total + bias).to(inputs.dtype)


def _tile_rows(packing: Packing, device: torch.device) -> int:
    elements, unit = _TILE_ELEMENTS.get(device.type, _TILE_ELEMENTS["cpu"]), packing.unit(0)
    return max(1, elements // max(1, unit * math.prod(packing.shape[1:]))) * unit


def _tiles(packing: Packing, parts: Parts) -> Iterator[tuple[slice, Tensor]]:
    """The decoded weight, a few rows at a time."""
    rows, step = packing.shape[0], _tile_rows(packing, device_of(parts))
    for start in range(0, rows, step):
        tile = packing.narrow(parts, 0, start, min(step, rows - start))
        yield slice(start, start + step), dequantize(*tile)


def take_rows(packing: Packing, parts: Parts, indices: Tensor) -> Tensor:
    """The decoded rows at the 1-D `indices`."""
    unit = packing.unit(0)
    if len(indices) * unit > packing.shape[0]:
        return dequantize(packing, parts).index_select(0, indices)
    runs, count = indices // unit, packing.shape[0] // unit
    taken = parts | {
        name: part.unflatten(0, (count, -1)).index_select(0, runs).flatten(0, 1)
        for name, part in parts.items()
        if not packing.parts[name].is_shared
    }
    rows = dequantize(packing.resized(0, len(indices) * unit), taken)
    if unit == 1:
        return rows
    return rows[torch.arange(len(indices), device=indices.device) * unit + indices % unit]


def for_kernel(parts: Parts) -> Parts:
    """Contiguous parts. Kernels take addresses, so they would not notice freed memory."""
    if not all(part.untyped_storage().nbytes() for part in parts.values()):
        raise UnsupportedError("this quantized weight was used after its engine had released it")
    return {name: part.contiguous() for name, part in parts.items()}
