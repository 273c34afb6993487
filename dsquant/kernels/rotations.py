"""The orthogonal matrices that spread outliers over a group before it is rounded."""

import torch
from torch import Tensor


def rotation_matrix(kind: str, size: int) -> Tensor:
    """One of `ROTATIONS`, in float32 on the CPU."""
    if kind == "identity":
        return torch.eye(size, dtype=torch.float32, device="cpu")
    signs = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    while len(signs) < size:  # Sylvester's construction
        signs = torch.cat([torch.cat([signs, signs], 1), torch.cat([signs, -signs], 1)])
    if kind == "gsr":
        changes = (signs[1:] != signs[:-1]).sum(0)
        signs = signs[:, changes.argsort()].contiguous()
    return signs * float(size**-0.5)


def rotate(values: Tensor, rotation: Tensor) -> Tensor:
    """Multiply each group of the last dimension by `rotation`, on the right."""
    with torch.autocast("cpu" if values.is_meta else values.device.type, enabled=False):
        return (values.reshape(-1, len(rotation)) @ rotation.to(values)).view(values.shape)
