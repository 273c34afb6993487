"""A model's tensors under the names and in the shapes that its checkpoints have."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from transformers.core_model_loading import revert_weight_conversion

Tensors = dict[str, torch.Tensor]


class Piece(NamedTuple):
    """Rows of a matrix that are stored as a Linear's weight."""

    name: str
    start: int
    length: int


class StoredNames:
    """transformers reverts a whole state dict. This finds what it does to each tensor."""

    def __init__(
        self, model: Any, transforms: list[Any] | None, as_read: Mapping[str, torch.Size]
    ) -> None:
        """`transforms` and the shapes `as_read` are those of the model's source, if it has one."""
        self._model, self._as_read = model, as_read
        if transforms is not None:  # as from_pretrained notes them, so that names stay
            used = (each for each in transforms if getattr(each, "was_used", lambda: True)())
            model._weight_conversions = list(used)
        self._empty = {name: tensor.to("meta") for name, tensor in model.state_dict().items()}
        self.shapes = {key: tensor.shape for key, tensor in self.reverted(self._empty).items()}
        # Several of these make one stored tensor, so they can only be reverted together.
        self.joined = {name for name in self._empty if not self._stands_alone(name)}

    def reverted(self, tensors: Tensors) -> Tensors:
        stored: Tensors = dict(revert_weight_conversion(self._model, tensors))
        for key, tensor in stored.items():  # it does not undo a transposition of experts
            if tensor.dim() == 3 and tensor.shape != self._as_read.get(key) == tensor.mT.shape:
                stored[key] = tensor.mT
        return stored

    def each_reverted(
        self, tensors: Iterable[tuple[str, torch.Tensor]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        held: Tensors = {}
        for name, tensor in tensors:
            if name in self.joined:
                held[name] = tensor
            else:
                yield from self.reverted({name: tensor}).items()
        yield from self.reverted(held).items()

    def _stands_alone(self, name: str) -> bool:
        try:
            own = self.reverted({name: self._empty[name]})
        except (RuntimeError, ValueError, LookupError):
            return False
        return all(self.shapes.get(key) == tensor.shape for key, tensor in own.items())

    def pieces(self, name: str) -> list[list[Piece]] | None:
        """For a matrix, or each expert of a stack. None unless they are stored as plain rows."""
        if name in self.joined:
            return None
        *experts, rows, columns = self._empty[name].shape
        count = experts[0] if experts else 1
        numbered = torch.arange(count * rows).view(*experts, rows, 1)  # shows where each row goes
        try:
            stored = self.reverted({name: numbered})
        except (RuntimeError, ValueError, LookupError):
            return None
        found: list[list[Piece]] = [[] for _ in range(count)]
        for key, numbers in stored.items():
            first, length = int(numbers.min()), len(numbers)
            in_order = torch.equal(numbers, torch.arange(first, first + length)[:, None])
            if not (in_order and key.endswith(".weight") and self.shapes[key] == (length, columns)):
                return None
            found[first // rows].append(Piece(key, first % rows, length))
        return found
