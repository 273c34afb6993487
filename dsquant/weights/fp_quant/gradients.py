"""The products of a backward pass in MXFP8 or MXFP4, on decoded operands."""

from torch import Tensor
from torch.nn import functional

from dsquant.formats.minifloats import ABS_MAX_GLOBAL_SCALE, MXFP4_UNFLOORED, MXFP8, MXFP8_TILES
from dsquant.kernels.minifloats import fake_quantize

_BLOCK = 32


def mxfp8_gradient(grad: Tensor) -> Tensor:
    """Rounded in square tiles, so that the same codes serve both products."""
    rows, cols = grad.shape
    padded = functional.pad(grad, (0, -cols % _BLOCK, 0, -rows % _BLOCK))
    tiles = padded.unflatten(0, (-1, _BLOCK)).unflatten(2, (-1, _BLOCK)).transpose(1, 2)
    rounded = fake_quantize(tiles.reshape(-1, _BLOCK * _BLOCK), MXFP8_TILES)[0]
    return rounded.view(tiles.shape).transpose(1, 2).reshape(padded.shape)[:rows, :cols]


def mxfp8_product(grad: Tensor, operand: Tensor, global_scale: float) -> Tensor:
    """`grad @ operand / global_scale`, with the operand rounded along the summed dimension."""
    rounded = fake_quantize(_whole_blocks(operand.T), MXFP8)[0]
    return grad @ (rounded[:, : len(operand)] / global_scale).to(grad.dtype).T


def mxfp4_product(grad: Tensor, operand: Tensor, rotation: Tensor) -> Tensor:
    """`grad @ operand`, with both rotated and rounded along the summed dimension.

    FP-Quant multiplies the rotation's columns by random signs. Rounding is symmetric and both
    operands get the same signs, so they cancel exactly, and none are drawn here.
    """
    rounding = (MXFP4_UNFLOORED, ABS_MAX_GLOBAL_SCALE, rotation)
    left, right = (fake_quantize(_whole_blocks(side), *rounding)[0] for side in (grad, operand.T))
    return left @ right.to(left.dtype).T


def _whole_blocks(matrix: Tensor) -> Tensor:
    return functional.pad(matrix, (0, -matrix.shape[1] % _BLOCK))
