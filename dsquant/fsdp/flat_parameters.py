"""Recognising FSDP1's parameters, by FSDP1's private names."""

import gc

import torch

_WHOLE_SIZE = "_dsquant_whole_size"


def is_flattened(param: torch.Tensor) -> bool:
    return getattr(param, "_fsdp_flattened", False)


def whole_size(param: torch.Tensor) -> int:
    """The elements, on all ranks together, of a flat parameter or of an original one."""
    if getattr(param, "_is_flat_param", False):
        return int(param._unpadded_unsharded_size.numel())  # type: ignore[attr-defined]
    if not hasattr(param, _WHOLE_SIZE):
        _label_original_parameters()
    return int(param.__dict__.setdefault(_WHOLE_SIZE, param.numel()))


def _label_original_parameters() -> None:
    """Originals have no link to their flat parameter, so search all objects for those, once."""
    for flat in gc.get_objects():
        if type(flat) is torch.nn.Parameter and flat.__dict__.get("_is_flat_param"):
            for param, size in zip(flat._params or (), flat._numels, strict=False):  # type: ignore[attr-defined]
                setattr(param, _WHOLE_SIZE, size)
