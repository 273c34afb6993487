"""MXFP4 and NVFP4 weights, by way of the `minifloats` kernels."""

import dataclasses
import functools

import torch
from torch import Tensor

from dsquant.errors import ConfigError, UnsupportedError
from dsquant.formats import minifloats as codecs
from dsquant.formats.fp4 import FOREIGN, Fp4Packing
from dsquant.formats.packing import WEIGHT_DTYPES, Parts
from dsquant.kernels import minifloats, weights
from dsquant.kernels.rotations import rotate, rotation_matrix

_ROW_TARGET = 6 * 256  # a row's largest scale is 256, which leaves the search room up to 448


def search(packing: Fp4Packing, values: Tensor, importance: Tensor | None) -> Tensor | None:
    """`quantize` always searches, and takes each column's importance in place of ranges."""
    by_column = importance is not None and importance.shape[-1] == packing.shape[-1]
    return importance if by_column and packing.rotation == "identity" else None


def quantize(packing: Fp4Packing, values: Tensor, importance: Tensor | None, out: Parts) -> None:
    if isinstance(importance, tuple):
        raise ConfigError(f"{packing.format} chooses its own scales, and takes no ranges")
    rows = values.view(-1, packing.shape[-1])
    global_scale: Tensor | float = packing.fixed_global_scale
    if packing.format == "nvfp4":
        if packing.method != "search":
            raise UnsupportedError(
                "this weight's global scale belongs to its FPQuantLinear. Give new values "
                "to the layer's load_state_dict."
            )
        global_scale = _filling(_ROW_TARGET, rows)
    matrix = _matrix(packing, values.device)
    stored = minifloats.quantize(rows, packing.codec, global_scale, matrix, importance)
    out.update(packing.assemble(*stored, global_scale))


def operands(
    packing: Fp4Packing, parts: Parts
) -> tuple[Tensor, Tensor, codecs.BlockCodec, Tensor | float]:
    """As `minifloats.dequantize` takes them."""
    rows = {name: p.view(-1, p.shape[-1]) for name, p in weights.for_kernel(parts).items()}
    global_scale = rows.get("global_scales", packing.fixed_global_scale)
    return rows["codes"], rows["scales"], packing.codec, global_scale


def dequantize(packing: Fp4Packing, parts: Parts, out: Tensor) -> None:
    if (matrix := _matrix(packing, out.device)) is None:
        minifloats.dequantize(*operands(packing, parts), out.dtype, out)
    else:
        rotated = minifloats.dequantize(*operands(packing, parts))
        out.copy_(rotate(rotated, matrix.T).view(out.shape))


def is_sound(packing: Fp4Packing, parts: Parts) -> bool:
    global_scales = parts.get("global_scales", torch.ones(1))
    if not (global_scales.isfinite() & (global_scales > 0)).all():
        return False
    return weights.decodes_finite(dataclasses.replace(packing, rotation="identity"), parts)


def product(
    packing: Fp4Packing, inputs: Tensor, parts: Parts, input_dim: int, bias: Tensor | None
) -> Tensor:
    """Gradients pass straight through the rounding of the inputs."""
    matrix = _matrix(packing, inputs.device) if input_dim else None  # only rows were rotated
    if packing.activations and packing.format == "nvfp4":
        global_scale = _filling(codecs.NVFP4_LARGEST, inputs)
        inputs = minifloats.fake_quantize(inputs, codecs.NVFP4, global_scale, matrix)[0]
    elif packing.activations:
        codec, fixed = codecs.MXFP4_ABS_MAX, codecs.ABS_MAX_GLOBAL_SCALE
        inputs = minifloats.fake_quantize(inputs, codec, fixed, matrix)[0]
    elif matrix is not None:
        return weights.decoded_product(packing, inputs, parts, input_dim, bias)
    if input_dim == 0 or inputs.dtype not in WEIGHT_DTYPES or 0 in packing.shape:
        return weights.decoded_product(packing, inputs, parts, input_dim, bias)
    return rotated_product(packing, inputs, parts, bias)


def rotated_product(
    packing: Fp4Packing, inputs: Tensor, parts: Parts, bias: Tensor | None
) -> Tensor:
    """For inputs that were rotated as the rows were."""
    if len(inputs) > weights.FEW_TOKENS:
        weight = minifloats.dequantize(*operands(packing, parts), inputs.dtype)
        return torch.nn.functional.linear(inputs, weight, bias)
    return minifloats.multiply(inputs, *operands(packing, parts), bias)


def _filling(target: float, rows: Tensor) -> Tensor:
    """The global scale that takes each row's largest magnitude to `target`."""
    low, high = rows.aminmax(dim=1)
    largest = torch.maximum(-low, high).float().clamp(min=2.0**-100)
    return torch.full_like(largest, target) / largest


def _matrix(packing: Fp4Packing, device: torch.device) -> Tensor | None:
    if packing.rotation == FOREIGN:
        raise UnsupportedError(
            "this weight was rotated by a matrix of its checkpoint's own, so only its "
            "FPQuantLinear can read or write it"
        )
    kind = packing.rotation
    return None if kind == "identity" else _cached_matrix(device, kind, packing.rotation_size)


@functools.cache
def _cached_matrix(device: torch.device, kind: str, size: int) -> Tensor:
    with torch.inference_mode(False):
        return rotation_matrix(kind, size).to(device)
