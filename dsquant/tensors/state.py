"""`QuantizedState`: an optimizer moment in 8 or 4 bits. Its operators are in state_ops.py."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dsquant import kernels
from dsquant.errors import ConfigError, UnsupportedError
from dsquant.formats.state import BLOCK_SIZES, Codec, Encoded, Layout
from dsquant.tensors import stored
from dsquant.tensors.base import QuantizedTensor


class QuantizedState(QuantizedTensor):
    """A float tensor stored as `codes` and per-block `scales`.

    It is a window on the stored elements, from `start` on and in its own shape. So any reshape, and
    any slice of dimension 0, is a view that writes through. `dtype` is what other operators see.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    codec: Codec
    block_layout: Layout
    start: int

    @staticmethod
    def __new__(
        cls: type["QuantizedState"],
        encoded: Encoded,
        start: int = 0,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> "QuantizedState":
        shape = encoded.layout.shape if shape is None else shape
        self = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=encoded.codes.device
        )
        self.codec, self.block_layout, self.codes, self.scales = encoded
        self.start = start
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def zeros(
        cls,
        shape: Sequence[int],
        *,
        bits: int = 8,
        signed: bool = True,
        device: torch.device | str = "cpu",
    ) -> "QuantizedState":
        """Zeros of `shape` on `device`. `bits` and `signed` are as in `from_float`."""
        return cls(Encoded.zeros(*_default_format(shape, bits, signed), device))

    @classmethod
    def from_float(
        cls, values: torch.Tensor, *, bits: int = 8, signed: bool = True
    ) -> "QuantizedState":
        """`values`, rounded to the nearest codes.

        Args:
            values: Finite floats.
            bits: 4 or 8.
            signed: False selects the logarithmic codes of second moments, which are not negative.
        """
        return cls(kernels.quantize(values, *_default_format(values.shape, bits, signed)))

    @property
    def bits(self) -> int:
        return self.codec.bits

    @property
    def encoded(self) -> Encoded:
        """The stored tensors. Those of a slice may hold some of its neighbours too."""
        return Encoded(self.codec, self.block_layout, self.codes, self.scales)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """Trainers move state as `state.data = state.data.to(device)`, so the codes must follow."""
        form = operator.attrgetter("codec", "block_layout", "start", "shape")
        if not isinstance(value, QuantizedState) or form(value) != form(self):
            raise UnsupportedError(
                f"the .data of {self!r} takes only a state of the same shape and format; use "
                "copy_(), or replace the tensor"
            )
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]  # the device
        self.codes, self.scales = value.codes, value.scales

    @property
    def is_whole(self) -> bool:
        """Whether this is all of `encoded`, in its shape."""
        return self.shape == self.block_layout.shape

    def dequantize(self) -> torch.Tensor:
        values = kernels.dequantize(self.encoded)
        return values if self.is_whole else self._shown(values)

    def _shown(self, stored_values: torch.Tensor) -> torch.Tensor:
        return stored_values.view(-1).narrow(0, self.start, self.numel()).view(self.shape)

    def _write(self, source: torch.Tensor, non_blocking: bool) -> None:
        """Blocks that the write does not touch keep their bytes."""
        if (
            isinstance(source, QuantizedState)
            and (self.is_whole and source.is_whole)
            and (self.codec, self.block_layout) == (source.codec, source.block_layout)
        ):
            new = source.encoded
        else:
            values = source.dequantize() if isinstance(source, QuantizedTensor) else source
            try:
                values = values.to(self.device).expand(self.shape)
            except RuntimeError as error:
                raise ConfigError(
                    f"cannot copy shape {tuple(source.shape)} into a state of {tuple(self.shape)}"
                ) from error
            if not self.is_whole:
                merged = kernels.dequantize(self.encoded)
                self._shown(merged).copy_(values)
                values = merged
            new = kernels.quantize(values, self.codec, self.block_layout)
        self.codes.copy_(new.codes, non_blocking)
        self.scales.copy_(new.scales, non_blocking)

    def _window(self, offset: int, shape: Sequence[int]) -> "QuantizedState":
        """A view of the elements from `offset` on, which keeps only the blocks that it needs."""
        encoded, layout, start = self.encoded, self.block_layout, self.start + offset
        if layout.shape and layout.blocks:
            inner = math.prod(layout.shape[1:])
            unit = inner if layout.row_shape else layout.block_size
            first = min(start // unit * unit // inner, layout.shape[0])
            last = min(-(-(start + math.prod(shape)) // unit) * unit // inner, layout.shape[0])
            encoded, start = encoded.narrow(0, first, last - first), start - first * inner
        return QuantizedState(encoded, start, shape, self.dtype)

    def _map(
        self, change: Callable[[torch.Tensor], torch.Tensor], dtype: torch.dtype | None = None
    ) -> "QuantizedState":
        return QuantizedState(self.encoded.map(change), self.start, self.shape, dtype or self.dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"QuantizedState(shape={tuple(self.shape)}, bits={self.bits}, "
            f"signed={self.codec.signed}, device='{self.device}')"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedState":
        return memo.setdefault(id(self), self._map(torch.clone))  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _unpickle, (stored.pack(self.encoded), self.start, tuple(self.shape), self.dtype)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["codes", "scales"], (self.codec, self.block_layout, self.start, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor], context: Any, outer_size: Any, outer_stride: Any
    ) -> "QuantizedState":
        codec, layout, start, dtype = context
        encoded = Encoded(codec, layout, inner["codes"], inner["scales"])
        return QuantizedState(encoded, start, outer_size, dtype)

    def _stable_hash_for_caching(self) -> str:
        """The key of torch.compile's cache. Raise the number if our operators' arguments change."""
        strides = self.codes.stride(), self.scales.stride()
        return repr((2, self, self.__tensor_flatten__(), strides, self.requires_grad))

    def require_whole(self, purpose: str) -> Encoded:
        if not self.is_whole:
            raise UnsupportedError(
                f"{purpose} needs whole blocks, and this QuantizedState is reshaped or starts or "
                "ends inside one. Call .dequantize() to get floats."
            )
        return self.encoded


def _default_format(shape: Sequence[int], bits: int, signed: bool) -> tuple[Codec, Layout]:
    if bits not in BLOCK_SIZES:
        raise ConfigError(f"a QuantizedState has 4 or 8 bits, not {bits!r}")
    return Codec(bits, signed), Layout.of(tuple(shape), BLOCK_SIZES[bits])


def _unpickle(
    packed: dict[str, Any], start: int, shape: tuple[int, ...], dtype: torch.dtype
) -> QuantizedState:
    """Pickles name this function, so it keeps its name and its place."""
    return QuantizedState(stored.unpack(packed, "QuantizedState"), start, shape, dtype)


torch.serialization.add_safe_globals([_unpickle])
