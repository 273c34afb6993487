"""What one parameter's state should be, making it, and handing it to a kernel."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from dsquant.kernels import noise
from dsquant.kernels.jobs import Job
from dsquant.kernels.rules import Moment
from dsquant.optim.state import master_weights, moments
from dsquant.optim.state.placement import Home, Placement, distribute_like, local


def step_counter(step: int) -> torch.Tensor:
    """A tensor, as in PyTorch, so that loading in place restores it with the moments."""
    return torch.tensor(step, dtype=torch.float64, device="cpu")


def with_counter_on_host(state: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """The same moments, once any move of them to the host has arrived."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)
    step = state.get("step")
    return {**state, "step": step.to("cpu", copy=True)} if torch.is_tensor(step) else state


class Storage(NamedTuple):
    kinds: tuple[Moment, ...]
    placement: Placement
    home: Home
    correction_dtype: torch.dtype | None

    def new_correction(self) -> torch.Tensor | None:
        dtype = self.correction_dtype
        return None if dtype is None else self.home.zeros(self.placement.layout.shape, dtype)

    def new_state(self, param: torch.Tensor, noise_key: int) -> dict[str, Any]:
        state = {"step": step_counter(0), "noise_key": noise_key}
        for kind, codec in zip(self.kinds, self.placement.codecs, strict=True):
            encoded = moments.zeros(codec, self.placement.layout, self.home)
            state[kind.name] = moments.wrap(param, encoded)
        if (correction := self.new_correction()) is not None:
            state[master_weights.KEY] = distribute_like(param, correction, tuple(param.shape))
        return state

    def job(self, state: Mapping[str, Any], weight: torch.Tensor, grad: torch.Tensor) -> Job | None:
        """None unless the state is just what a kernel will assume."""
        placement, encoded, step = self.placement, [], state.get("step")
        for kind, codec in zip(self.kinds, placement.codecs, strict=True):
            moment = state.get(kind.name)
            if not torch.is_tensor(moment):
                return None
            if not (found := moments.as_encoded(moment, codec, placement.layout, self.home)):
                return None
            encoded.append(found)
        if not (type(step) is torch.Tensor and step.is_cpu and step.dtype == torch.float64):
            return None
        if self.home.pinned and step.is_pinned():  # by a non-blocking move, perhaps still under way
            return None
        key, correction = state.get("noise_key"), local(state.get(master_weights.KEY))  # type: ignore[arg-type]
        if not isinstance(key, int) or not self._fits(correction):
            return None
        position = placement.origin, placement.row_stride
        return Job(
            weight,
            grad,
            tuple(encoded),
            key & noise.MASK,
            *position,
            correction,
            runs=placement.runs,
        )

    def _fits(self, correction: Any) -> bool:
        if correction is None or self.correction_dtype is None:
            return correction is self.correction_dtype
        return (
            type(correction) is torch.Tensor
            and (correction.dtype, correction.shape)
            == (self.correction_dtype, self.placement.layout.shape)
            and self.home.holds(correction)
        )
