"""What every quantized tensor does with an operator that it has no handler for."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from dsquant.errors import UnsupportedError

Handler = TypeVar("Handler", bound=Callable[..., Any])


class QuantizedTensor(torch.Tensor):
    """Reads go through a decoded copy, writes are encoded back, and views alias or raise."""

    _handlers: ClassVar[dict[OpOverload, Callable[..., Any]]]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __init_subclass__(cls) -> None:
        cls._handlers = {}

    def dequantize(self) -> torch.Tensor:
        """The values as a new tensor of floats."""
        raise NotImplementedError

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        # PyTorch would swap the wrapper's metadata and leave the codes as they are.
        raise UnsupportedError(
            f"cannot assign .data of a {type(self).__name__}; use copy_(), or replace the tensor"
        )

    @classmethod
    def implements(cls, *operators: OpOverload) -> Callable[[Handler], Handler]:
        """Register handler(operator, *args, **kwargs). It may return NotImplemented."""

        def register(handler: Handler) -> Handler:
            cls._handlers.update(dict.fromkeys(operators, handler))
            return handler

        return register

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Under inference mode, composite operators such as narrow arrive whole.
        result = cls._handlers.get(func, OpOverload.decompose)(func, *args, **kwargs)
        return cls._through_floats(func, args, kwargs) if result is NotImplemented else result

    def _check_write(self, func: OpOverload) -> None:
        """A subclass raises here if it must not be changed by way of floats."""

    @classmethod
    def _through_floats(cls, func: OpOverload, args: Any, kwargs: Any) -> Any:
        written: list[torch.Tensor] = []
        for position, argument in enumerate(func._schema.arguments):
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            ours = [leaf for leaf in tree_leaves(value) if isinstance(leaf, cls)]
            # Collectives write to their first argument later, and their schemas do not say so.
            deferred = func.namespace == "c10d" and position == 0
            if not ours or not (argument.alias_info or deferred):
                continue
            if deferred or not argument.is_write or torch.Tag.inplace_view in func.tags:
                raise UnsupportedError(
                    f"{func} cannot work on the codes of this {cls.__name__}, and on a decoded "
                    "copy its writes would be lost. Call .dequantize() to get floats."
                )
            ours[0]._check_write(func)
            written += ours

        decoded: dict[int, torch.Tensor] = {}

        def decode(tensor: QuantizedTensor) -> torch.Tensor:
            if id(tensor) not in decoded:
                decoded[id(tensor)] = tensor.dequantize().to(tensor.dtype)
            return decoded[id(tensor)]

        dense_args, dense_kwargs = tree_map_only(cls, decode, (args, kwargs))
        result = func(*dense_args, **dense_kwargs)
        for tensor in written:
            tensor.copy_(decoded[id(tensor)])
        originals = {id(decoded[id(tensor)]): tensor for tensor in written}
        return tree_map_only(torch.Tensor, lambda out: originals.get(id(out), out), result)
