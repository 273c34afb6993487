"""The tensors of one parameter's state: allocating them, and handing them to a kernel."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from dsquant.formats.state import Codec, Encoded
from dsquant.fsdp.dtensors import distribute_like, local
from dsquant.kernels import noise, pinned
from dsquant.kernels.jobs import Job
from dsquant.kernels.rules import Moment
from dsquant.optim.state import master_weights
from dsquant.optim.state.placement import Placement
from dsquant.tensors import QuantizedState


class Buffers(NamedTuple):
    """What one parameter's state should be on this rank. It holds no tensors itself."""

    moments: tuple[Moment, ...]
    placement: Placement
    noise_key: int  # for state that has none yet
    correction_dtype: torch.dtype | None  # with `master_bits`
    device: torch.device
    pinned: bool = False

    def new_state(self, param: torch.Tensor) -> dict[str, Any]:
        """The state before the first step."""
        codecs, layout = self.placement.codecs, self.placement.layout
        shards = {m.name: self._new_moment(c) for m, c in zip(self.moments, codecs, strict=True)}
        if self.correction_dtype:
            shards[master_weights.KEY] = self._zeros(layout.shape, self.correction_dtype)
        state = {key: distribute_like(param, shard, param.shape) for key, shard in shards.items()}
        return {"step": step_counter(0), "noise_key": self.noise_key, **state}

    def _new_moment(self, codec: Codec) -> torch.Tensor:
        layout = self.placement.layout
        if not codec.quantized:
            return self._zeros(layout.shape, torch.float32)
        codes = self._zeros(layout.codes_shape(codec), torch.uint8)
        scales = self._zeros(layout.scales_shape(codec), torch.float32)
        return QuantizedState(Encoded(codec, layout, codes, scales))

    def _zeros(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if self.pinned:
            return pinned.zeros(shape, dtype)
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def job(self, state: Mapping[str, Any], weight: torch.Tensor, grad: torch.Tensor) -> Job | None:
        """The kernel's arguments, or None if `state` is not exactly as described here."""
        codecs, layout, whole, origin, runs = self.placement
        moments = []
        for moment, codec in zip(self.moments, codecs, strict=True):
            shard: Any = local(state.get(moment.name))  # type: ignore[arg-type]
            if type(shard) is QuantizedState and shard.is_whole:
                fits = (shard.codec, shard.block_layout) == (codec, layout)
                if not (fits and self._holds(shard.codes) and self._holds(shard.scales)):
                    return None
                moments.append(shard.encoded)
            elif not codec.quantized and self._is_plain(shard, torch.float32):
                moments.append(Encoded.plain(shard, codec.signed, layout))
            else:
                return None
        step, key = state.get("step"), state.get("noise_key")
        if not (type(step) is torch.Tensor and step.is_cpu and step.dtype == torch.float64):
            return None
        if self.pinned and step.is_pinned():  # by a non-blocking move, perhaps still under way
            return None
        correction, dtype = local(state.get(master_weights.KEY)), self.correction_dtype  # type: ignore[arg-type]
        fits = self._is_plain(correction, dtype) if dtype else correction is None
        if not (fits and isinstance(key, int)):
            return None
        position = key & noise.MASK, origin, whole.cols
        return Job(weight, grad, tuple(moments), *position, correction, runs=runs)

    def _is_plain(self, tensor: Any, dtype: torch.dtype) -> bool:
        shape = self.placement.layout.shape
        is_tensor = type(tensor) is torch.Tensor
        return is_tensor and (tensor.dtype, tensor.shape) == (dtype, shape) and self._holds(tensor)

    def _holds(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self.device and tensor.is_contiguous()


def bits_of(moment: torch.Tensor) -> int:
    shard = local(moment)
    return shard.bits if isinstance(shard, QuantizedState) else 32


def step_counter(step: int) -> torch.Tensor:
    """A tensor, as in PyTorch, so that loading in place restores it with the moments."""
    return torch.tensor(step, dtype=torch.float64, device="cpu")


def with_counter_on_host(state: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """`state` with its step counter on the host. Waits for copies from `device` to finish."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)
    step = state.get("step")
    return {**state, "step": step.to("cpu", copy=True)} if torch.is_tensor(step) else state
