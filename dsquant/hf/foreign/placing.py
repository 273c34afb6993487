"""Which of a foreign checkpoint's weights the model can hold packed, and joining experts."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch

from dsquant.errors import UnsupportedError
from dsquant.formats.packing import Packing
from dsquant.formats.stack import StackPacking
from dsquant.hf.foreign import ForeignFiles
from dsquant.hf.foreign.source import ForeignWeight
from dsquant.tensors import QuantizedWeight
from dsquant.tensors.weight_stacks import stack
from dsquant.weights.experts import require_understood
from dsquant.weights.selection import candidates
from dsquant.weights.slots import Slot, is_conv1d

ByExpert = list[tuple[str, ...]]  # each expert's stored matrices, whose rows are joined


def packed_weights(
    files: ForeignFiles, model: Any, sources: Mapping[str, str | ByExpert]
) -> dict[str, ForeignWeight]:
    """`sources` has the stored name of each parameter that is only renamed, or its experts'."""
    found = {}
    for layer, slot in candidates(model):
        source = sources.get(name := slot.parameter_name(layer))
        weight = _renamed(files, source, slot) if isinstance(source, str) else None
        if source and isinstance(source, list) and not slot.module.is_transposed:
            weight = _stacked(files, source)
        if weight:
            found[name] = weight
            if slot.is_stack:
                require_understood(slot.module)
    return found


def _renamed(files: ForeignFiles, key: str, slot: Slot) -> ForeignWeight | None:
    if (packing := files.packings.get(key)) is None:
        return None
    if is_conv1d(slot.module):
        raise UnsupportedError(
            f"{key} in {files.folder} is a Conv1D's, which other libraries store transposed. Load "
            "the unquantized model instead."
        )
    if getattr(packing, "transposed", None) != getattr(slot.module, "is_transposed", None):
        return None
    return ForeignWeight(packing, lambda: files.read_packed(key).parts)


def _stacked(files: ForeignFiles, by_expert: ByExpert) -> ForeignWeight | None:
    kinds = {files.packings.get(key) for keys in by_expert for key in keys}
    if len(kinds) > 1 or (one := kinds.pop()) is None:
        return None
    matrix = one.resized(0, one.shape[0] * len(by_expert[0]))
    if getattr(matrix, "order_rows", None) == 0 and matrix != one:  # each has an order of its own
        matrix = dataclasses.replace(matrix, order_rows=one.shape[0])  # type: ignore[call-arg]
    join = functools.partial(_joined, files, matrix)
    return ForeignWeight(
        StackPacking.create(matrix, len(by_expert), transposed=False),
        lambda: stack(map(join, by_expert), len(by_expert), transposed=False).parts,
    )


def _joined(files: ForeignFiles, matrix: Packing, keys: tuple[str, ...]) -> QuantizedWeight:
    pieces = [files.read_packed(key).parts for key in keys]
    return QuantizedWeight(
        matrix, {name: torch.cat([piece[name] for piece in pieces]) for name in matrix.parts}
    )
