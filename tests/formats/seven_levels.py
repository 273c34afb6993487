"""A format and its reference kernels, written by "Adding a weight format" in architecture.md."""

import dataclasses

import torch

from dsquant.formats.packing import Packing


@dataclasses.dataclass(frozen=True)
class SevenLevels(Packing):
    KERNELS = "seven_levels"

    group_size: int
    takes_ranges: bool

    @classmethod
    def create(cls, format, shape, dtype, *, input_dim, group_size, takes_ranges=True):
        return cls(format, shape, dtype, group_size or 32, takes_ranges)

    @property
    def parts(self):
        scales = self.part(torch.float32, -1, self.group_size)
        return {"codes": self.part(torch.int8, -1, 1), "scales": scales}


def quantize(packing, values, ranges, out):
    groups = values.float().unflatten(-1, (-1, packing.group_size))
    low, high = ranges if ranges and packing.takes_ranges else groups.aminmax(dim=-1)
    out["scales"].copy_(torch.maximum(-low, high).clamp(min=1e-30) / 3)
    out["codes"].copy_((groups / out["scales"][..., None]).round().clamp(-3, 3).flatten(-2))


def dequantize(packing, parts, out):
    out.copy_(parts["codes"] * parts["scales"].repeat_interleave(packing.group_size, -1))
