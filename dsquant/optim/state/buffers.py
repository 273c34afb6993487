"""The tensors of one parameter's state: allocating them, and handing them to a kernel."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from dsquant import kernels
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
    correction_dtype: torch.dtype | None  # with `master_bits`
    device: torch.device
    pinned: bool = False

    def new_state(self, param: torch.Tensor, noise_key: int) -> dict[str, Any]:
        state = {"step": step_counter(0), "noise_key": noise_key}
        for moment, codec in zip(self.moments, self.placement.codecs, strict=True):
            state[moment.name] = as_moment(param, self._new_encoded(codec))
        if (correction := self.new_correction()) is not None:
            state[master_weights.KEY] = distribute_like(param, correction, tuple(param.shape))
        return state

    def new_correction(self) -> torch.Tensor | None:
        dtype = self.correction_dtype
        return None if dtype is None else self._zeros(self.placement.layout.shape, dtype)

    def recode(self, shard: torch.Tensor, codec: Codec) -> Encoded:
        """A copy of a moment's local shard. If the format is the same, so are the bytes."""
        encoded = self._new_encoded(codec)
        if codec.quantized:
            QuantizedState(encoded).copy_(shard)
        else:
            kernels.check_encodable(encoded.codes.copy_(shard), codec.signed)
        return encoded

    def job(self, state: Mapping[str, Any], weight: torch.Tensor, grad: torch.Tensor) -> Job | None:
        """The kernel's arguments, or None if `state` is not exactly as described here."""
        placement, encoded, step = self.placement, [], state.get("step")
        for moment, codec in zip(self.moments, placement.codecs, strict=True):
            if not (found := self._as_encoded(state.get(moment.name), codec)):
                return None
            encoded.append(found)
        if not (type(step) is torch.Tensor and step.is_cpu and step.dtype == torch.float64):
            return None
        if self.pinned and step.is_pinned():  # by a non-blocking move, perhaps still under way
            return None
        key, correction = state.get("noise_key"), local(state.get(master_weights.KEY))  # type: ignore[arg-type]
        if not isinstance(key, int) or not self._correction_fits(correction):
            return None
        position = key & noise.MASK, placement.origin, placement.row_stride
        return Job(weight, grad, tuple(encoded), *position, correction, runs=placement.runs)

    def _zeros(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if self.pinned:
            return pinned.zeros(shape, dtype)
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def _new_encoded(self, codec: Codec) -> Encoded:
        layout = self.placement.layout
        if not codec.quantized:
            return Encoded.plain(self._zeros(layout.shape, torch.float32), codec.signed, layout)
        codes = self._zeros(layout.codes_shape(codec), torch.uint8)
        return Encoded(codec, layout, codes, self._zeros(layout.scales_shape(codec), torch.float32))

    def _as_encoded(self, moment: Any, codec: Codec) -> Encoded | None:
        shard, layout = local(moment), self.placement.layout
        if type(shard) is QuantizedState:
            encoded = shard.encoded
            fits = encoded.codec == codec and encoded.layout == layout and shard.is_whole
        elif type(shard) is torch.Tensor:
            encoded = Encoded.plain(shard, codec.signed, layout)
            fits = not codec.quantized and (shard.dtype, shard.shape) == (
                torch.float32,
                layout.shape,
            )
        else:
            return None
        return (
            encoded if fits and self._holds(encoded.codes) and self._holds(encoded.scales) else None
        )

    def _correction_fits(self, correction: Any) -> bool:
        if correction is None or self.correction_dtype is None:
            return correction is self.correction_dtype
        return (
            type(correction) is torch.Tensor
            and correction.dtype == self.correction_dtype
            and correction.shape == self.placement.layout.shape
            and self._holds(correction)
        )

    def _holds(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self.device and tensor.is_contiguous()


def as_moment(param: torch.Tensor, encoded: Encoded) -> Any:
    """The tensor that `optimizer.state[param]` holds for these local codes and scales."""
    shard = QuantizedState(encoded) if encoded.codec.quantized else encoded.codes
    return distribute_like(param, shard, tuple(param.shape))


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
