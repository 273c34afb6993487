"""`memory_report`: the bytes that an optimizer holds on this rank."""

from dataclasses import dataclass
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
    """Takes any PyTorch optimizer, or an engine or wrapper that has one as `.optimizer`."""
    inner = optimizer
    while hasattr(inner, "optimizer"):
        inner = inner.optimizer
    if not isinstance(inner, torch.optim.Optimizer):
        raise ConfigError(f"memory_report needs an optimizer, not a {type(optimizer).__name__}")

    parameters = codes = scales = unquantized = elements = corrections = swapped = 0
    states = {key: state for key, state in inner.state.items() if torch.is_tensor(key)}
    for state in states.values():
        shards = {key: local(value) for key, value in state.items() if key != "step"}
        shards = {key: shard for key, shard in shards.items() if torch.is_tensor(shard)}
        parameters += max((shard.numel() for shard in shards.values()), default=0)
        for key, shard in shards.items():
            size = shard.nbytes
            elements += shard.numel() * (key != master_weights.KEY)
            if isinstance(shard, QuantizedState):
                codes += shard.codes.nbytes
                scales += shard.scales.nbytes
                size = shard.codes.nbytes + shard.scales.nbytes
            elif key == master_weights.KEY:
                corrections += size
            else:
                unquantized += size
            swapped += size * shard.is_meta
    # ZeRO-3 keeps its groups empty between steps.
    params = {*states, *(param for group in inner.param_groups for param in group["params"])}
    weights = sum(local(param).nbytes for param in params)
    grads = [local(param.grad) for param in params if param.grad is not None]
    grads = [grad for grad in grads if not in_backward.is_released(grad)]
    gradients = sum((grad._values() if grad.is_sparse else grad).nbytes for grad in grads)
    return MemoryReport(
        parameters,
        codes,
        scales,
        unquantized,
        4 * elements,
        weights,
        gradients,
        corrections,
        swapped,
    )


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000 or unit == "GB":
            break
        count /= 1000
    return f"{count:.0f} B" if unit == "B" else f"{count:.2f} {unit}"
