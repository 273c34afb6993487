"""`export_model`: a folder that transformers and inference servers open without dsquant."""

import functools
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from dsquant.config import require_known
from dsquant.errors import ConfigError
from dsquant.formats.packing import Packing
from dsquant.hf import empty_model, files, lora, model_tensors, saving
from dsquant.hf.export import companions, compressed
from dsquant.hf.export.merging import Merger, in_floats
from dsquant.hf.export.stored_names import StoredNames
from dsquant.hf.load_request import LoadRequest
from dsquant.hf.loading import load_model
from dsquant.hf.model_reader import ModelReader
from dsquant.tensors import QuantizedWeight
from dsquant.utils.heap import release_free_memory
from dsquant.utils.log import announce
from dsquant.weights.calibration import input_importance
from dsquant.weights.experts import expert_name
from dsquant.weights.quantize import quantize_chosen
from dsquant.weights.ranges import RangeChooser
from dsquant.weights.selection import Patterns, candidates
from dsquant.weights.slots import layer_name

TARGETS = ("bf16", "compressed-tensors")
ADAPTER = "adapter"  # the subfolder, for merge=False


def export_model(
    name_or_folder: str | os.PathLike[str],
    output: str | os.PathLike[str],
    to: str = "bf16",
    *,
    adapter: str | os.PathLike[str] | None = None,
    merge: bool = True,
    format: str | None = None,
    group_size: int | None = None,
    symmetric: bool | None = None,
    exclude: Patterns = None,
    calibration: Iterable[Any] | None = None,
) -> None:
    """Write a model with its tokenizer for other programs, reading one tensor at a time.

    Args:
        name_or_folder: any model that `load_model` opens, apart from FP-Quant's.
        output: a folder that holds no model.
        to: "bf16", or "compressed-tensors".
        adapter: a folder of peft's LoRA adapters. If `dsquant train` saved them, the model is
            first quantized as it was for that run.
        merge: False leaves the weights as they are, and copies the adapters to `output`/adapter.
        format: "int8_zp", "int4_zp" or "mxfp4", for compressed-tensors. By default, packed weights
            keep their bytes if they can, and are otherwise rounded to "int8_zp" in groups of 32.
        group_size: 32, 64 or 128, with an integer `format`.
        symmetric: with an integer `format`; by default, unless it has 4 bits and no experts.
        exclude: globs of the layers to leave in floats.
        calibration: batches to choose the ranges of `format` on. The model must fit in memory.
    """
    require_known([to], TARGETS, "export", "target")
    settings = group_size, symmetric, calibration
    if to == "bf16" and any(each is not None for each in (format, exclude, *settings)):
        raise ConfigError("bf16 is not quantized, so it takes no settings for that")
    if format is None and any(each is not None for each in settings):
        raise ConfigError("group_size, symmetric and calibration need a format")
    if not merge and adapter is None:
        raise ConfigError("there is no adapter to leave unmerged")
    output, adapters = Path(output), None if adapter is None else Path(adapter)
    export = _Export(name_or_folder, adapters, merge)
    if to != "bf16":
        export.compress(format, group_size, symmetric, exclude)
    with saving.claimed(output):
        if calibration is not None:
            export.calibrate(calibration)
        export.write(output)


def load_base(name_or_folder: str | os.PathLike[str], adapter: Path | None, **loading: Any) -> Any:
    """The whole model that an export starts from."""
    return load_model(name_or_folder, **lora.base_arguments(adapter), **loading)


class _Export:
    """Making one checks the checkpoint's headers and the adapters."""

    def __init__(self, name: str | os.PathLike[str], adapter: Path | None, merge: bool) -> None:
        self._name, self._adapter, self._merge = name, adapter, merge
        self._folder = folder = files.locate(name, also=companions.PATTERNS)
        options, config = lora.base_arguments(adapter), empty_model.read_config(folder)
        dtype, kind, observer = (options.pop(k, None) for k in ("dtype", "model_class", "observer"))
        request = LoadRequest.of(options)
        self._reader = ModelReader(files.Files(folder), config, request, dtype, model_class=kind)
        self._model = model = self._reader.model
        self._choose_base = RangeChooser(self._reader.packings.values(), observer, False)
        checked = Merger(self._empty(torch.float32), adapter)  # also if they are not to be merged
        self._merger = checked if merge else Merger(model, None)
        self._names = StoredNames(model, self._reader.transforms, self._reader.stored_shapes)
        self._dtype, self._choose = torch.bfloat16, RangeChooser((), None, False)
        self._packings: dict[str, Packing] = {}  # of the matrices to be written packed, by layer
        self._quantization: dict[str, Any] | None = None

    def _empty(self, dtype: torch.dtype) -> Any:
        return empty_model.build(self._model.config, dtype, type(self._model))

    def compress(
        self, format: str | None, group_size: int | None, symmetric: bool | None, exclude: Patterns
    ) -> None:
        packed = self._reader.packed()
        slots = compressed.layers(self._model, self._names, packed, exclude)
        is_merged = any(self._merger.changes(slot.parameter_name(n)) for n, slot in slots.items())
        if format is None and not is_merged and (kept := compressed.as_they_are(slots, packed)):
            self._packings, self._dtype = kept, self._model.dtype
            announce(f"{len(kept)} weights keep their packed bytes")
        elif format is None and packed and not self._merge:
            raise ConfigError(
                f"compressed-tensors cannot hold the {next(iter(packed.values())).format} weights "
                f"of {self._name} as they are. Name a format to have them rounded again, or export "
                'to bf16. Next time, train over "int4_zp", which for experts must be symmetric.'
            )
        else:
            if format is None:  # measured: groups of 32 lose half as much of an adapter as 64
                format, group_size = "int8_zp", 32
            self._dtype = torch.float16 if self._model.dtype == torch.float16 else torch.bfloat16
            self._packings = compressed.rounded(slots, format, group_size, symmetric, self._dtype)
            loses = is_merged and format != "int8_zp"
            announce(
                f"{len(slots)} weights are rounded to {format}"
                + (", which can lose most of what the adapters learned" if loses else "")
            )
        self._quantization = compressed.describe(self._model, self._names, self._packings)

    def calibrate(self, calibration: Iterable[Any]) -> None:
        batches = [dict(each) if isinstance(each, Mapping) else each for each in calibration]
        first = next(filter(torch.is_tensor, tree_leaves(batches)), torch.empty(0))
        model = load_base(self._name, self._adapter, device=first.device)
        slots = {name: slot for name, slot in candidates(model) if name in self._packings}
        if self._adapter:
            model = lora.load_adapters(model, self._adapter)
        self._choose = RangeChooser(self._packings.values(), None, True)
        self._choose.importance = input_importance(model, slots, batches)

    def write(self, output: Path) -> None:
        model, dtype = self._model, str(self._dtype).removeprefix("torch.")
        changes: dict[str, Any] = {"dtype": dtype, "torch_dtype": dtype}
        target = self._empty(self._dtype)  # with the config's ties, and each tensor's dtype
        groups = [self._untied(names) for names in model_tensors.slots(model)]
        if sum(map(len, groups)) > len(model_tensors.slots(target)):
            changes["tie_word_embeddings"], groups = False, model_tensors.slots(model)
        config = companions.config_text(self._folder, model, changes, self._quantization)
        with saving.naming_failures(output):
            companions.copy(self._folder, output)
            if self._adapter and not self._merge:
                (output / ADAPTER).mkdir(exist_ok=True)
                for name in lora.ADAPTER_FILES:
                    shutil.copyfile(self._adapter / name, output / ADAPTER / name)
            tensors = self._tensors(groups, target.state_dict())
            saving.write_files(output / files.INDEX, tensors, {files.CONFIG: config})

    def _untied(self, names: list[str]) -> list[str]:
        """Those of a tensor's names that are written. An adapter on one side ends the tie."""
        return names if any(map(self._merger.changes, names)) else names[:1]

    def _tensors(
        self, groups: list[list[str]], targets: Mapping[str, torch.Tensor]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        held: dict[str, torch.Tensor] = {}
        for names, written in zip(model_tensors.slots(self._model), groups, strict=True):
            tensor = self._reader.read(names, "cpu", self._choose_base).detach()
            for name in written:
                if layer_name(name) in self._packings:
                    yield from self._packed(name, tensor)
                    continue
                values = {name: self._merger.merged(name, tensor, targets[name].dtype)}
                if name in self._names.joined:
                    held |= values
                else:
                    yield from self._names.reverted(values).items()
            del tensor
            release_free_memory()
        yield from self._names.reverted(held).items()

    def _packed(self, name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        layer, changes = layer_name(name), self._merger.changes(name)
        packing, pieces = self._packings[layer], self._names.pieces(name)
        assert pieces is not None
        for index, matrix in enumerate(self._merger.matrices(name, tensor)):
            if changes or getattr(matrix, "packing", None) != packing:
                key = expert_name(layer, index) if tensor.dim() == 3 else layer
                matrix = quantize_chosen(key, in_floats(matrix), packing, self._choose)
            assert isinstance(matrix, QuantizedWeight)
            narrow = functools.partial(packing.narrow, matrix.parts, 0)
            for stored, start, length in pieces[index]:
                yield from compressed.tensors(stored, *narrow(start, length))
