"""Muon's orthogonalization. It is all matrix products, so PyTorch's serve every backend."""

import functools

import torch


def orthogonalize(
    matrix: torch.Tensor, coefficients: tuple[float, float, float], steps: int, eps: float
) -> torch.Tensor:
    """Move the singular values towards 1, and keep the singular vectors.

    X starts as the matrix over its norm. Each step is X = a X + (b G + c G²) X, with G = X Xᵀ.
    """
    a, b, c = coefficients
    is_tall = matrix.shape[0] > matrix.shape[1]
    with torch.autocast(matrix.device.type, enabled=False):
        wide = (matrix.T if is_tall else matrix).to(product_dtype(matrix.device))  # G is smaller
        wide = wide / wide.norm().clamp(min=eps)
        for _ in range(steps):
            gram = wide @ wide.T
            wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return wide.T if is_tall else wide


@functools.cache
def product_dtype(device: torch.device) -> torch.dtype:
    """bfloat16, unless the device would emulate it, which takes many times float32's time."""
    if device.type == "cpu":
        has = torch.cpu.get_capabilities()
        native = any(has.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    else:
        native = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32
