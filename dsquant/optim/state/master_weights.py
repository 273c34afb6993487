"""The corrections that `master_bits` keeps beside 16-bit weights."""

from collections.abc import Mapping
from typing import Any

import torch

from dsquant.errors import CheckpointError
from dsquant.formats.state import CORRECTION_DTYPES
from dsquant.fsdp.dtensors import distribute_like, local, shard_like
from dsquant.kernels.reference import masters
from dsquant.kernels.reference.codecs import NEAREST

KEY = "master_correction"
VERSION = 1
DROPS_CORRECTIONS = "master weights to the weights' own bits, without their corrections"


def correction_dtype(param: torch.Tensor, master_bits: int) -> torch.dtype | None:
    return None if param.dtype == torch.float32 else CORRECTION_DTYPES.get(master_bits)


def as_floats(correction: torch.Tensor) -> torch.Tensor:
    """In units of a 32-bit master's last bit, whatever the master's bits."""
    return correction.float() * (256 if correction.dtype == torch.int8 else 1)


def pack(correction: torch.Tensor) -> dict[str, Any]:
    """The stored form, which shares memory. It holds bytes, since collectives take no int16."""
    shard = local(correction)
    parts = shard.unsqueeze(-1).view(torch.uint8)
    shape = (*correction.shape, shard.element_size())
    return {"version": VERSION, "bytes": distribute_like(correction, parts, shape)}


def stored_tensor(saved: Any, shape: torch.Size, name: str) -> torch.Tensor:
    """The tensor in what `pack` or `as_floats` made, checked against the parameter's shape."""
    tensor, dtype, shapes = saved, torch.float32, [tuple(shape)]
    if isinstance(saved, Mapping):
        if saved.get("version") != VERSION:
            raise CheckpointError(
                f"{name} has format version {saved.get('version')!r}, and this dsquant reads "
                f"{VERSION}. Upgrade dsquant."
            )
        tensor, dtype, shapes = saved.get("bytes"), torch.uint8, [(*shape, 1), (*shape, 2)]
    if not torch.is_tensor(tensor) or tensor.dtype != dtype or tuple(tensor.shape) not in shapes:
        raise CheckpointError(f"{name} should hold {dtype} of a shape among {shapes}")
    return tensor


def from_stored(shard: torch.Tensor) -> torch.Tensor:
    if shard.dtype != torch.uint8:
        return shard
    return shard.contiguous().view(CORRECTION_DTYPES[16 + 8 * shard.shape[-1]]).squeeze(-1)


def load(target: torch.Tensor, saved: Any, name: str) -> set[str]:
    """Copy a stored or live correction into the "bytes" of `pack`, and describe any loss."""
    if torch.is_tensor(saved) and saved.dtype in CORRECTION_DTYPES.values():
        saved = pack(saved)
    shard = from_stored(shard_like(stored_tensor(saved, target.shape[:-1], name), target, name))
    correction, shortens = from_stored(local(target)), shard.dtype == torch.int16
    if shard.dtype == correction.dtype:
        correction.copy_(shard)
        return set()
    values = shard if shard.is_floating_point() else as_floats(shard)
    if not (values.abs() <= 2**15).all():
        raise CheckpointError(f"{name} is damaged: it holds values that no correction has")
    limits = torch.iinfo(correction.dtype)
    unit = 1 << 16 - limits.bits
    correction.copy_((values / unit).round().clamp(limits.min, limits.max))
    return {"32-bit master weights to 24 bits"} if shortens or (values % unit).any() else set()


def join(weight: torch.Tensor, correction: torch.Tensor | None) -> torch.Tensor:
    """A float32 copy of a master weight."""
    if correction is None or weight.dtype == torch.float32:
        return weight.to(torch.float32, copy=True)
    return masters.join(weight, correction.to(weight.device))


def split(values: torch.Tensor, dtype: torch.dtype, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The nearest master weight."""
    nearest = torch.tensor(NEAREST, device=values.device)
    return masters.split(values.float(), dtype, bits, nearest)
