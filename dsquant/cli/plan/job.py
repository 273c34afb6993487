"""What is to be trained, and how the optimizers and the weight formats would lay it out."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

from dsquant.cli.plan.setups import SetUp
from dsquant.errors import UnsupportedError, WidthError
from dsquant.formats.groups import DEFAULT_GROUP_SIZE
from dsquant.formats.packing import Packing
from dsquant.hf.activations import Pass
from dsquant.hf.shapes import ModelShapes, Weight
from dsquant.kernels.rules import Moment
from dsquant.optim.build import registry
from dsquant.optim.state.placement import Placement, place
from dsquant.weights.quantize import packing_along

BF16, FP32 = torch.bfloat16.itemsize, torch.float32.itemsize
ACCUMULATION_STEPS = 4
WARMUP_STEPS = 10
_ONE_SEQUENCE = Pass(1, 0, False)  # of unknown length

Place = Literal["gpu", "host", "disk"]
Kind = Literal["weights", "gradients", "state", "temporaries", "buffers"]
Bytes = Counter[tuple[Place, Kind]]  # of the rank that holds the most


class Job(NamedTuple):
    model: ModelShapes
    ranks: int
    optimizer: str
    lora_rank: int
    nvme_path: str
    amsgrad: bool = False
    batch: Pass = _ONE_SEQUENCE

    def is_muons(self, weight: Weight) -> bool:
        return self.optimizer == "Muon" and weight.is_hidden

    def moments(self, weight: Weight) -> tuple[Moment, ...]:
        group = {"amsgrad": self.amsgrad, "use_muon": self.is_muons(weight)}
        return registry.CLASSES[f"DSQuant{self.optimizer}"].moments_of(group)

    def groups(self, setup: SetUp) -> list[list[Weight]]:
        """The optimizer's, in its order. Only Muon has two."""
        trained = self.trained(setup)
        halves = (
            [each for each in trained if self.is_muons(each) is flag] for flag in (True, False)
        )
        return list(filter(None, halves))

    def trained(self, setup: SetUp) -> Sequence[Weight]:
        return self.model.adapters if setup.frozen else self.model.weights

    def share(self, size: int) -> int:
        return -(-size // self.ranks)

    def placement(
        self, like: Weight, shape: Sequence[int], bits: int, partitions: int = 1
    ) -> Placement:
        """Of a tensor in the same group as `like`."""
        return place(torch.empty(shape, device="meta"), self.moments(like), bits, partitions)

    def group_size(self, setup: SetUp) -> int | None:
        """None is each layer's default. FSDP2 may cut a transposed layer, but not its groups."""
        if setup.engine != "fsdp2" or all(each.input_dim != 0 for each in self.model.weights):
            return None
        sizes = []
        for shape, _, dim, _ in self.model.weights:
            if dim is not None:
                sizes += [shape[dim], self.share(shape[dim]) if dim == 0 else 0]
        return math.gcd(DEFAULT_GROUP_SIZE, *sizes)

    def frozen(self, setup: SetUp) -> list[tuple[Weight, Packing | None]]:
        """Under LoRA, every weight of the model, with its packing if it is quantized."""
        if not (format := setup.frozen):
            return []
        size = self.group_size(setup)

        def packing(shape: tuple[int, ...], dim: int) -> Packing | None:
            try:
                return packing_along(dim, format, shape, torch.bfloat16, group_size=size)
            except WidthError:
                if size:
                    raise
                return None

        return [
            (weight, None if weight.input_dim is None else packing(weight.shape, weight.input_dim))
            for weight in self.model.weights
        ]

    def optimizer_block(self, setup: SetUp) -> dict[str, Any]:
        settings: dict[str, Any] = {"lr": 2e-4 if setup.frozen else 2e-5, "bits": setup.bits}
        settings |= {"amsgrad": True} if self.amsgrad else {}
        if self.optimizer == "Muon":
            if setup.bits == 4:
                raise UnsupportedError("Muon's momentum needs 8 bits")
            settings["adjust_lr_fn"] = "match_rms_adamw"  # so that AdamW's rate suits it
        return {"type": f"DSQuant{self.optimizer}", "params": settings}

    def weights_block(self, setup: SetUp) -> dict[str, Any]:
        size = self.group_size(setup)
        return {"format": setup.frozen, **({"group_size": size} if size else {})}

    def lora_block(self) -> dict[str, Any]:
        return {"rank": self.lora_rank, "alpha": 2 * self.lora_rank}


def frozen_bytes(weight: Weight, packing: Packing | None) -> int:
    return packing.nbytes if packing else BF16 * weight.numel
