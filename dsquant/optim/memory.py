"""`memory_report`: the bytes that an optimizer holds on this rank."""

from dataclasses import dataclass, fields
from typing import Any

import torch

from dsquant.errors import ConfigError
from dsquant.fsdp.dtensors import local
from dsquant.optim.state import master_weights
from dsquant.optim.step import in_backward
from dsquant.tensors import QuantizedState


@dataclass(frozen=True)
class MemoryReport:
    """Bytes by kind. Under ZeRO, `weights` and `gradients` are those of the master partition."""

    parameters: int  # elements that have state; none do before the first step
    codes: int
    scales: int
    unquantized: int
    float32_state: int  # what the same moments would take in float32
    weights: int
    gradients: int
    corrections: int = 0  # of master_bits
    swapped: int = 0  # the part of the state that is on NVMe

    @property
    def state(self) -> int:
        return self.codes + self.scales + self.unquantized + self.corrections

    @property
    def bytes_per_parameter(self) -> float:
        """Optimizer state only."""
        return self.state / self.parameters if self.parameters else 0.0

    def __str__(self) -> str:
        rows = {
            "state: codes": self.codes,
            "state: scales": self.scales,
            "state: unquantized": self.unquantized,
            **({"state: master corrections": self.corrections} if self.corrections else {}),
            "state: total": self.state,
            **({"state: on NVMe": self.swapped} if self.swapped else {}),
            "state in float32": self.float32_state,
            "weights": self.weights,
            "gradients": self.gradients,
        }
        lines = [f"{f'{self.parameters:,} parameters':<26}{'bytes':>17}{'per parameter':>15}"]
        for kind, size in rows.items():
            each = f"{size / self.parameters:.3f}" if self.parameters else "-"
            lines.append(f"{kind:<26}{size:>17,}{each:>15}")
        return "\n".join(lines)


def memory_report(optimizer: Any) -> MemoryReport:
    """Count the bytes of this rank's optimizer state, weights and gradients.

    Args:
        optimizer: Any PyTorch optimizer, or an engine or wrapper that has one as `.optimizer`.
    """
    inner = optimizer
    while hasattr(inner, "optimizer"):
        inner = inner.optimizer
    if not isinstance(inner, torch.optim.Optimizer):
        raise ConfigError(f"memory_report needs an optimizer, not a {type(optimizer).__name__}")

    sums = {field.name: 0 for field in fields(MemoryReport)}
    states = {key: state for key, state in inner.state.items() if torch.is_tensor(key)}
    for state in states.values():
        shards = {key: local(v) for key, v in state.items() if key != "step" and torch.is_tensor(v)}
        sums["parameters"] += max((shard.numel() for shard in shards.values()), default=0)
        for key, shard in shards.items():
            parts = {"corrections" if key == master_weights.KEY else "unquantized": shard}
            if isinstance(shard, QuantizedState):
                parts = {"codes": shard.codes, "scales": shard.scales}
            for kind, part in parts.items():
                sums[kind] += part.nbytes
                sums["swapped"] += part.nbytes * shard.is_meta
            sums["float32_state"] += 4 * shard.numel() * (key != master_weights.KEY)
    # ZeRO-3 keeps its groups empty between steps.
    for param in {*states, *(param for group in inner.param_groups for param in group["params"])}:
        sums["weights"] += local(param).nbytes
        if param.grad is not None and not in_backward.is_released(grad := local(param.grad)):
            sums["gradients"] += (grad._values() if grad.is_sparse else grad).nbytes
    return MemoryReport(**sums)


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000 or unit == "GB":
            break
        count /= 1000
    return f"{count:.0f} B" if unit == "B" else f"{count:.2f} {unit}"
