"""Encoding, decoding and multiplying the blocks that formats/minifloats.py describes."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsquant.errors import ConfigError, UnsupportedError
from dsquant.formats.minifloats import ROTATION_SIZES, BlockCodec
from dsquant.formats.packing import WEIGHT_DTYPES
from dsquant.kernels.backends import family_for


class Operands(NamedTuple):
    """What a backend reads and fills: contiguous matrices on one device, or None."""

    global_scale: Tensor  # float32: one, or one for each row
    values: Tensor | None = None
    rotation: Tensor | None = None  # float32
    importance: Tensor | None = None  # float32, for each column: what its squared error counts
    codes: Tensor | None = None
    scales: Tensor | None = None
    decoded: Tensor | None = None
    unclipped: Tensor | None = None  # bool: |y * G / S| is below the largest value

    def shape(self, codec: BlockCodec) -> tuple[int, int]:
        """Of the matrix that is encoded or decoded."""
        if self.scales is not None:
            return len(self.scales), self.scales.shape[1] * codec.block
        assert self.values is not None
        return len(self.values), self.values.shape[1]

    @property
    def dtype(self) -> torch.dtype:
        return next(floats.dtype for floats in (self.values, self.decoded) if floats is not None)


def quantize(
    values: Tensor,
    codec: BlockCodec,
    global_scale: Tensor | float = 1.0,
    rotation: Tensor | None = None,
    importance: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The codes and the scales of a matrix, as bytes."""
    inputs = _inputs(values, codec, global_scale, rotation, importance)
    rows, cols = values.shape
    codes = values.new_empty((rows, cols * codec.element.bits // 8), dtype=torch.uint8)
    scales = values.new_empty((rows, cols // codec.block), dtype=torch.uint8)
    _run("quantize", codec, inputs._replace(codes=codes, scales=scales), codes)
    return codes, scales


def fake_quantize(
    values: Tensor,
    codec: BlockCodec,
    global_scale: Tensor | float = 1.0,
    rotation: Tensor | None = None,
    *,
    mask: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """What a matrix would decode to, still rotated, and on request where it was not clipped."""
    inputs = _inputs(values, codec, global_scale, rotation, None)
    decoded = values.new_empty(values.shape)
    unclipped = values.new_empty(values.shape, dtype=torch.bool) if mask else None
    _run("quantize", codec, inputs._replace(decoded=decoded, unclipped=unclipped), decoded)
    return decoded, unclipped


def dequantize(
    codes: Tensor,
    scales: Tensor,
    codec: BlockCodec,
    global_scale: Tensor | float = 1.0,
    dtype: torch.dtype = torch.float32,
    out: Tensor | None = None,
) -> Tensor:
    stored, shape = _stored(codes, scales, codec, global_scale, dtype)
    decoded = codes.new_empty(shape, dtype=dtype) if out is None else out.view(shape)
    _run("dequantize", codec, stored._replace(decoded=decoded), decoded)
    return decoded


def multiply(
    inputs: Tensor,
    codes: Tensor,
    scales: Tensor,
    codec: BlockCodec,
    global_scale: Tensor | float = 1.0,
    bias: Tensor | None = None,
) -> Tensor:
    """`inputs @ decoded.T + bias` for a few rows of inputs and 4-bit codes, summed in float32.

    No decoded matrix is stored.
    """
    stored, (rows, cols) = _stored(codes, scales, codec, global_scale, inputs.dtype)
    if inputs.shape[1:] != (cols,) or inputs.device != codes.device:
        raise ConfigError(
            f"cannot multiply inputs of shape {tuple(inputs.shape)} on {inputs.device} by rows of "
            f"{cols} on {codes.device}"
        )
    if inputs.is_meta or not (inputs.numel() and rows):
        return torch.nn.functional.linear(inputs, inputs.new_empty(rows, cols), bias)
    if bias is not None:
        bias = _plain(bias.to(inputs.device).expand(rows))
    return _multiply(codec, stored._replace(values=_plain(inputs)), bias)


def _stored(
    codes: Tensor,
    scales: Tensor,
    codec: BlockCodec,
    global_scale: Tensor | float,
    dtype: torch.dtype,
) -> tuple[Operands, tuple[int, int]]:
    rows, cols = codes.shape[0], codes.shape[1] * 8 // codec.element.bits
    _check_matrix(dtype, cols, codec.block)
    expected = (torch.uint8, torch.uint8, (rows, cols // codec.block), codes.device)
    if (codes.dtype, scales.dtype, scales.shape, scales.device) != expected:
        raise ConfigError(
            f"{codes.dtype} codes of shape {tuple(codes.shape)} on {codes.device} do not go with "
            f"{scales.dtype} scales of shape {tuple(scales.shape)} on {scales.device}"
        )
    global_scale = _floats("global scales", global_scale, codes, (1, rows))
    return Operands(global_scale, codes=_plain(codes), scales=_plain(scales)), (rows, cols)


def _inputs(
    values: Tensor,
    codec: BlockCodec,
    global_scale: Tensor | float,
    rotation: Tensor | None,
    importance: Tensor | None,
) -> Operands:
    rows, cols = values.shape
    size = codec.block if rotation is None else len(rotation)
    _check_matrix(values.dtype, cols, max(size, codec.block))
    if rotation is not None:
        if size not in ROTATION_SIZES:
            raise ConfigError(f"a rotation's size must be one of {ROTATION_SIZES}, not {size}")
        rotation = _floats("rotation entries", rotation, values, (size * size,)).view(size, size)
    if importance is not None:
        importance = _floats("importances", importance, values, (cols,))
    global_scale = _floats("global scales", global_scale, values, (1, rows))
    return Operands(global_scale, _plain(values), rotation, importance)


def _check_matrix(dtype: torch.dtype, cols: int, group: int) -> None:
    if dtype not in WEIGHT_DTYPES:
        raise UnsupportedError(f"FP4 and FP8 take float32, bfloat16 or float16, not {dtype}")
    if cols % group:
        raise ConfigError(f"groups of {group} do not divide a width of {cols}")


def _plain(tensor: Tensor) -> Tensor:
    """The kernels read memory, and a wrapper such as a DTensor has none."""
    if hasattr(tensor, "trigger_wait"):  # the result of a collective
        tensor = tensor.trigger_wait()
    if hasattr(tensor, "__tensor_flatten__"):
        raise UnsupportedError(f"FP4 and FP8 take plain tensors, not a {type(tensor).__name__}")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise UnsupportedError("a tensor was used after its engine had released it")
    return tensor.detach().contiguous()


def _floats(what: str, given: Tensor | float, beside: Tensor, counts: tuple[int, ...]) -> Tensor:
    if not isinstance(given, Tensor):
        return beside.new_full((1,), given, dtype=torch.float32)
    if given.numel() not in counts:
        raise ConfigError(f"expected {counts[-1]} {what}, not {given.numel()}")
    return _plain(given).to(beside.device, torch.float32).view(-1)


def _multiply(codec: BlockCodec, operands: Operands, bias: Tensor | None) -> Tensor:
    product: Tensor
    if torch.compiler.is_compiling():
        product = torch.compiler.disable(_multiply)(codec, operands, bias)
    else:
        kernels = family_for(operands.global_scale.device, "minifloats")[0]
        product = kernels.multiply(codec, operands, bias)
    return product


def _run(kernel: str, codec: BlockCodec, operands: Operands, output: Tensor) -> None:
    if torch.compiler.is_compiling():  # traced code could free a tensor whose address was taken
        torch.compiler.disable(_run)(kernel, codec, operands, output)
    elif output.numel() and not output.is_meta:
        getattr(family_for(output.device, "minifloats")[0], kernel)(codec, operands)
