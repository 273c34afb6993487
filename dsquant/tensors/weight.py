"""`QuantizedWeight`: a frozen weight in any packed format. Its operators are in weight_*.py."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn

import torch

from dsquant.errors import CheckpointError, ConfigError, UnsupportedError
from dsquant.formats.packing import Packing, Parts, device_of, packing_for
from dsquant.kernels import traced
from dsquant.kernels import weights as weight_kernels
from dsquant.tensors.base import QuantizedTensor

Window = tuple[Sequence[int], Sequence[int], int]  # size, stride and offset


class QuantizedWeight(QuantizedTensor):
    """A float tensor stored as the `parts` that `packing` describes.

    `dtype` is only the type that other operators see, so a cast changes no stored byte. A view
    that is not a weight of its own, such as a transpose, is a strided window on the values.
    """

    packing: Packing
    flat_parameter: torch.Tensor | None = None  # under DeepSpeed, what the parts are views of
    padded_rows: int | None = None  # the rows of the FSDP2 buffer that this shard starts
    chunk_shape: tuple[int, ...] | None = None  # of the first piece when this was last split
    was_frozen = False  # whether this is a frozen parameter, moved and not yet a parameter again
    dsquant_label: str | None = None  # its name in the model, for errors
    _functions: ClassVar[dict[Callable[..., Any], Callable[..., Any]]] = {}

    @staticmethod
    def __new__(
        cls: type["QuantizedWeight"],
        packing: "Packing | QuantizedWeight",
        parts: Parts | None = None,
        dtype: torch.dtype | None = None,
        window: Window | None = None,
        requires_grad: bool = False,
    ) -> "QuantizedWeight":
        if isinstance(packing, QuantizedWeight):  # accelerate calls type(parameter)(moved, ...)
            return torch.nn.Parameter(packing, requires_grad)  # type: ignore[return-value]
        parts = parts or {}
        packing.check_layout(parts, "QuantizedWeight")
        size, stride, offset = window or (packing.shape, None, None)
        self = torch.Tensor._make_wrapper_subclass(
            cls, size, stride, offset, dtype=dtype or packing.dtype, device=device_of(parts)
        )
        self.packing = packing
        # traced.is_traced would take a Parameter for one of torch.compile's fake tensors.
        parts = {k: v.detach() if type(v) is torch.nn.Parameter else v for k, v in parts.items()}
        self.__dict__.update(parts)  # as attributes, where PyTorch looks for inner tensors
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def from_float(
        cls, values: torch.Tensor, format: str = "int4", **options: Any
    ) -> "QuantizedWeight":
        """Quantize one tensor.

        Args:
            values: floats, whose last dimension is taken for the inputs.
            format: as for `quantize_weights`.
            options: `group_size` and the format's own options, as for `quantize_weights`.
        """
        packing = packing_for(format, values.shape, values.dtype, **options)
        return cls(packing, weight_kernels.quantize(packing, values))

    @classmethod
    def from_flat(cls, packing: Packing, flat: torch.Tensor) -> "QuantizedWeight":
        """A view of what `to_flat` gave, or of a parameter that DeepSpeed quantized."""
        return cls(packing, packing.unflatten(flat))

    def to_flat(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A copy of the packed bytes in DeepSpeed's order, viewed as `dtype`."""
        return self.packing.flatten(self.require_whole("to_flat"), dtype or self.packing.dtype)

    @property
    def parts(self) -> Parts:
        return {name: getattr(self, name) for name in self.packing.parts}

    @property
    def window(self) -> Window:
        return tuple(self.shape), self.stride(), int(self.storage_offset())

    @property
    def is_whole(self) -> bool:
        """Whether this is all of `packing`, in its shape and order."""
        return self.shape == self.packing.shape and self.is_contiguous()

    def require_whole(self, purpose: str) -> Parts:
        if not self.is_whole:
            raise UnsupportedError(
                f"{purpose} needs whole groups, and this QuantizedWeight is reshaped or starts or "
                "ends inside one. Call .dequantize() to get floats."
            )
        return self.parts

    def dequantize(self) -> torch.Tensor:
        """The values as a new tensor of this dtype."""
        packing, parts = self.packing, self.parts
        if traced.is_traced(parts):
            values: torch.Tensor = traced.dequantize(*traced.arguments(packing, parts))
        else:
            values = weight_kernels.dequantize(packing, parts)
        values = values.to(self.dtype)
        return values if self.is_whole else values.as_strided(*self.window)

    def _write(self, source: torch.Tensor, non_blocking: bool) -> None:
        if isinstance(source, QuantizedWeight) and self.is_whole and source.is_whole:
            if source.packing != self.packing:
                raise CheckpointError(
                    f"cannot copy {source.packing} into {self.packing}. "
                    "Call .dequantize() on it first to have it quantized a second time."
                )
            new = source.parts
        else:
            if self.numel() != math.prod(self.packing.shape):
                self.require_whole("a write")
            values = torch.empty(self.packing.shape, dtype=self.packing.dtype, device=self.device)
            try:
                values.as_strided(*self.window).copy_(source)
            except RuntimeError as error:
                raise ConfigError(
                    f"cannot copy shape {tuple(source.shape)} into {self!r}: {error}"
                ) from error
            if self._holds(values):
                return
            new = weight_kernels.quantize(self.packing, values)
        for name, part in self.parts.items():
            part.copy_(new[name], non_blocking)

    def _holds(self, values: torch.Tensor) -> bool:
        """DDP and weight averaging write a weight's own values back, the latter within rounding.

        Quantizing those again could move them.
        """
        if self.is_meta:
            return True
        held = weight_kernels.dequantize(self.packing, self.parts).to(self.dtype)
        return torch.allclose(held.to(values.dtype), values, torch.finfo(values.dtype).eps, 0)

    def _map(
        self, change: Callable[[torch.Tensor], torch.Tensor], dtype: torch.dtype | None = None
    ) -> "QuantizedWeight":
        parts = {name: change(part) for name, part in self.parts.items()}
        changed = QuantizedWeight(self.packing, parts, dtype or self.dtype, self.window)
        changed.padded_rows, changed.dsquant_label = self.padded_rows, self.dsquant_label
        return changed

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """Libraries move and cast with `p.data = p.data.to(...)`."""
        if not isinstance(value, QuantizedWeight) or self.flat_parameter is not None:
            raise UnsupportedError(
                f"cannot assign .data of {self!r}. Use copy_() to quantize new values, "
                "or call dsquant.dequantize_weights(model) first."
            )
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.__dict__.update(value.parts, packing=value.packing, padded_rows=value.padded_rows)

    def requires_grad_(self, mode: bool = True) -> "QuantizedWeight":
        """`fully_shard` moves a subclass with `nn.Parameter(weight.to(device))`, unfreezing it."""
        was_frozen, self.was_frozen = self.was_frozen, False
        super().requires_grad_(mode and not was_frozen)
        return self

    def share_memory_(self) -> "QuantizedWeight":
        for part in self.parts.values():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in self.parts.values())

    def storage(self) -> NoReturn:
        """What safetensors, and so `save_pretrained`, asks for."""
        raise UnsupportedError(
            f"{self!r} has no storage of floats. Save the model with dsquant.save_model "
            "or torch.save, or call dsquant.dequantize_weights(model) first."
        )

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            handler = cls._functions.get(func)
            result = handler(*args, **kwargs) if handler else NotImplemented
            return func(*args, **kwargs) if result is NotImplemented else result

    def _check_write(self, func: Any) -> None:
        raise UnsupportedError(
            f"{func} would change {self!r} in place, and rounding would lose small "
            "changes. Call dsquant.dequantize_weights(model) first."
        )

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[tuple[torch.Tensor, ...], Packing]:
        """FSDP2 gathers the parts. Its five-argument hook would refuse uneven shards."""
        rows = self.padded_rows or len(self)
        packing = self.packing.resized(0, rows)
        parts = self.require_whole("FSDP2") if rows == len(self) else self._padded(packing)
        if mesh.size() == 1:  # FSDP2 then takes the first tensor only
            return (packing.flatten(parts, torch.uint8),), packing
        gathered = packing.resized(0, rows * mesh.size())
        return tuple(part.contiguous() for part in parts.values()), gathered

    def fsdp_post_all_gather(
        self,
        gathered: tuple[torch.Tensor, ...],
        packing: Packing,
        dtype: torch.dtype,
        *,
        out: torch.Tensor | None = None,
    ) -> tuple["QuantizedWeight", tuple[torch.Tensor, ...]] | None:
        """The parts are FSDP2's own buffers, so a later gather refills them."""
        if out is not None:
            return None
        if len(gathered) < len(packing.parts):
            parts = packing.unflatten(gathered[0])
        else:
            pairs = zip(packing.parts.items(), gathered, strict=True)
            parts = {name: each[:1] if part.is_shared else each for (name, part), each in pairs}
        return QuantizedWeight(packing, parts, dtype), ()

    def _padded(self, packing: Packing) -> Parts:
        """The parts, followed by rows of zeros to fill `packing`."""
        padded = packing.zeros(self.device)
        for name, part in self.require_whole("padding").items():
            padded[name][: len(part)] = part
        return padded

    def __repr__(self) -> str:  # type: ignore[override]
        name = f"{self.dsquant_label!r}, " if self.dsquant_label else ""
        return (
            f"QuantizedWeight({name}shape={tuple(self.shape)}, format={self.packing.format!r}, "
            f"dtype={self.dtype}, device='{self.device}')"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = _as_parameter(self._map(torch.clone), isinstance(self, torch.nn.Parameter))
        return memo.setdefault(id(self), copy)  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Views of one storage cannot be saved under different dtypes, and a slice would drag all
        # of its storage along.
        parts = {
            name: part if part.untyped_storage().nbytes() == part.nbytes else part.clone()
            for name, part in self.parts.items()
        }
        parameter = isinstance(self, torch.nn.Parameter)
        return _unpickle, (self.packing.to_dict(), parts, self.dtype, self.window, parameter)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return list(self.packing.parts), (self.packing, self.dtype, self.storage_offset())

    @staticmethod
    def __tensor_unflatten__(
        inner: Parts, context: Any, outer_size: Any, outer_stride: Any
    ) -> "QuantizedWeight":
        packing, dtype, offset = context
        return QuantizedWeight(packing, inner, dtype, (outer_size, outer_stride, offset))

    def _stable_hash_for_caching(self) -> str:
        """The key of torch.compile's cache."""
        strides = [part.stride() for part in self.parts.values()]
        shown = self.dtype, self.device, self.window, self.requires_grad
        return repr((self.packing, shown, strides))


def _as_parameter(weight: QuantizedWeight, parameter: bool) -> torch.Tensor:
    return torch.nn.Parameter(weight, requires_grad=False) if parameter else weight


def _unpickle(
    described: dict[str, Any], parts: Parts, dtype: torch.dtype, window: Window, parameter: bool
) -> torch.Tensor:
    """Pickles name this function."""
    packing = Packing.from_dict(described)
    return _as_parameter(QuantizedWeight(packing, parts, dtype, window), parameter)


torch.serialization.add_safe_globals([_unpickle])
