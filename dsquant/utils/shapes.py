"""A parameter's shape, whether or not an engine has partitioned it."""

import torch


def whole_shape(param: torch.Tensor) -> tuple[int, ...]:
    """ZeRO-3 shows a parameter as an empty vector."""
    return tuple(getattr(param, "ds_shape", param.shape))
