"""Fills an empty model from a checkpoint, after checking all that the headers show."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from dsquant.config import matching
from dsquant.errors import CheckpointError, ConfigError
from dsquant.formats.groups import GroupedPacking
from dsquant.formats.packing import WEIGHT_DTYPES, Packing
from dsquant.formats.stack import StackPacking
from dsquant.hf import empty_model, foreign, fp_quant, model_tensors, new_head
from dsquant.hf.files import Files, checksum
from dsquant.hf.load_request import LoadRequest
from dsquant.hf.stored import Stored, may_be_missing, may_be_unused
from dsquant.tensors import QuantizedWeight
from dsquant.utils.heap import release_free_memory
from dsquant.utils.log import announce
from dsquant.weights.layers import replace_weight
from dsquant.weights.quantize import plan_weights, quantize_chosen, quantize_experts
from dsquant.weights.ranges import RangeChooser
from dsquant.weights.selection import candidates
from dsquant.weights.slots import Slot, layer_name

Place = Callable[[nn.Module, str, nn.Parameter], None]

_NAMES_SHOWN = 5


class ModelReader:
    """`model` is empty until `fill`. `packings` has the layers that reading will quantize."""

    def __init__(
        self,
        files: Files,
        config: Any,
        request: LoadRequest,
        dtype: torch.dtype | None,
        *,
        fp4: fp_quant.LoadSettings | None = None,
        chooses_ranges: bool = False,
        model_class: Any = None,
        strict: bool = True,
        ignore_mismatched_sizes: bool = False,
    ) -> None:
        self._keeps_dtypes = files.saved is not None and dtype is None
        self._is_foreign = not fp4 and foreign.method_of(config) is not None
        dtype = dtype or _stored_dtype(files, config)
        source = foreign.ForeignFiles(files, config, dtype) if self._is_foreign else files
        config = foreign.without_quantization(config) if self._is_foreign else config
        self.model = empty_model.build(config, dtype, model_class)
        empty_model.read_generation_config(self.model, files.folder)
        self._stored = Stored(source, self.model)
        self.stored_shapes = {key: header.shape for key, header in source.headers.items()}
        self.transforms = self._stored.transforms
        self._untie_what_differs()
        self._fp4 = fp_quant.Layers(self.model, self._stored, fp4)
        self._new = self._new_head(config, ignore_mismatched_sizes)
        self._check(strict)
        if decoded := self._stored.decoded:
            announce(f"the model cannot hold {_some(decoded)} packed, so they are decoded")
        self.slots: dict[str, Slot] = {}
        self.packings: dict[str, Packing] = {}
        if not fp4:
            is_saved = self._is_foreign or files.saved is not None
            request = request.resolved(self._stored.packings.values(), is_saved, chooses_ranges)
        if request.format is not None:
            self._plan(request.format, request)

    def packed(self) -> dict[str, Packing]:
        """Every layer that will be packed once it is read."""
        return {
            layer_name(name): each for name, each in self._stored.packings.items()
        } | self.packings

    def _tensor(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = getattr(*model_tensors.owner(self.model, name))
        return tensor

    def _untie_what_differs(self) -> None:
        """As transformers does: the stored values outrank the config."""
        for names in model_tensors.slots(self.model):
            first, *others = [name for name in names if name in self._stored] or names
            for name in (name for name in others if name in self._stored):
                packed = {first, name} & self._stored.packings.keys()
                if packed or checksum(self._stored[first]) != checksum(self._stored[name]):
                    announce(f"{name} differs from {first} in the files, so they are not tied")
                    old = self._tensor(name)
                    new = (
                        nn.Parameter(old.clone()) if isinstance(old, nn.Parameter) else old.clone()
                    )
                    setattr(*model_tensors.owner(self.model, name), new)
                    for either in (first, name):
                        self.model.all_tied_weights_keys.pop(either, None)

    def _new_head(self, config: Any, replaces_other_shapes: bool) -> list[str]:
        """A checkpoint that names this very class, and lacks a part of its head, is damaged."""
        stored, head = self._stored, sorted(new_head.names_in(self.model))
        is_own = type(self.model).__name__ in (config.architectures or ())
        new = [name for name in head if name not in stored and not is_own]
        for name in (name for name in head if name in stored and replaces_other_shapes):
            if stored.headers[name].shape != self._tensor(name).shape:
                stored.forget(name)
                new.append(name)
        if new:
            announce(f"{stored.folder} has no such head, so {', '.join(new)} start at random")
        return new

    def _check(self, strict: bool) -> None:
        model, stored, missing = self.model, self._stored, []
        for names in model_tensors.slots(model):
            wanted = self._tensor(names[0])
            for name in (name for name in names if name in stored):
                found = stored.headers[name]
                if found.shape != wanted.shape:
                    is_head = name in new_head.names_in(model)
                    raise CheckpointError(
                        f"{name} has the shape {tuple(found.shape)} in {stored.folder}, and the "
                        f"config needs {tuple(wanted.shape)}"
                        + (". ignore_mismatched_sizes=True makes a new head." if is_head else "")
                    )
                is_real = found.is_floating_point() and found.dtype.itemsize > 1
                if wanted.is_meta and wanted.is_floating_point() and not is_real:
                    raise CheckpointError(f"{name} is {found.dtype} in {stored.folder}, not floats")
            has_default = not wanted.is_meta and may_be_missing(model, names[0])
            has_default = has_default or names[0] in {*self._fp4.supplied, *self._new}
            if not has_default and not any(name in stored for name in names):
                missing.append(names[0])
        known, kind = model.state_dict().keys() | self._fp4.keys, type(model).__name__
        unused = [name for name in stored if name not in known and not may_be_unused(model, name)]
        spare = f"holds {_some(unused)}, for which {kind} has no place"
        if missing:
            also = f", and {spare}" if unused else ""
            raise CheckpointError(f"{stored.folder} lacks {_some(missing)}{also}")
        # A new head leaves the old one over, but nothing of the backbone.
        backbone = f"{model.base_model_prefix}."
        is_old_head = self._new and not any(name.startswith(backbone) for name in unused)
        if unused and strict and not is_old_head:
            raise CheckpointError(f"{stored.folder} {spare}. strict=False passes over them.")
        if unused:
            announce(f"{stored.folder} {spare}")

    def _plan(self, format: str, request: LoadRequest) -> None:
        own, stored = self.model.state_dict(keep_vars=True), self._stored.packings
        saved = {id(own[name]): packing for name, packing in stored.items() if name in own}
        layers = dict(candidates(self.model))
        for name in sorted(matching(layers, request.exclude or (), "exclude")):
            if packed := saved.get(id(layers[name].parameter)):
                raise ConfigError(
                    f"{name} was saved as {packed.format}, so it cannot be excluded. Load the "
                    "unquantized model."
                )
        if request.options.get("experts") is False and StackPacking in map(type, saved.values()):
            raise ConfigError("experts=False needs the unquantized model: these are packed")
        group_size = request.group_size
        if group_size is None:  # the saved weights' own, unless each has the default for its width
            alike = [packing for packing in saved.values() if packing.format == format]
            sizes = {getattr(packing, "group_size", None) for packing in alike}
            if not all(map(_has_default_groups, alike)):
                group_size = max(sizes)  # type: ignore[type-var]
        # Nothing is ever quantized a second time.
        done = {name for name, slot in layers.items() if id(slot.parameter) in saved}
        done |= set(map(layer_name, (*self._stored.decoded, *self._new)))
        self.slots, self.packings = plan_weights(
            self.model,
            done,
            format,
            group_size,
            request.include,
            request.exclude,
            **request.options,
        )
        kept = [
            f"{name} was saved with {difference}"
            for name, slot in self.slots.items()
            if (packed := saved.get(id(slot.parameter)))
            and (difference := request.difference(packed))
        ]
        if kept and not self._is_foreign:
            raise ConfigError(f"{kept[0]}. Leave the setting out, or load the unquantized model.")
        if kept:  # one config serves for checkpoints of every library
            announce(f"{len(kept)} weights stay as they are: {kept[0]}")

    def fill(self, device: torch.device | str, choose: RangeChooser, place: Place | None) -> None:
        model, new = self.model, new_head.initialize(self.model, self._new)
        for names in model_tensors.slots(model):
            if names[0] in new:
                self._set(names, new[names[0]].to(device))
            elif any(name in self._stored for name in names):
                self._set(names, self.read(names, device, choose))
            for name in self._fp4.convert(names, device):
                if place and isinstance(self._tensor(name), nn.Parameter):
                    place(model, name, model.get_parameter(name))
            release_free_memory()
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(device))

    def read(
        self, names: list[str], device: torch.device | str, choose: RangeChooser
    ) -> torch.Tensor:
        """The tensor that `names` share. The model does not keep it."""
        if (source := next((name for name in names if name in self._stored), None)) is None:
            return self._tensor(names[0])  # a buffer that the model makes itself
        if isinstance(stack := self.packings.get(source), StackPacking):
            matrices = (matrix.to(device) for matrix in self._stored.experts(source))
            return quantize_experts(source, matrices, stack, choose)
        tensor, wanted = self._stored[source].to(device), self._tensor(source).dtype
        if isinstance(tensor, QuantizedWeight):
            return tensor.to(wanted)
        for layer in map(layer_name, names):
            if packing := self.packings.get(layer):
                tensor = tensor.to(wanted)
                return quantize_chosen(layer, tensor, packing, choose)
        if self._keeps_dtypes or tensor.dtype == wanted:
            return tensor.contiguous()
        cast = tensor.to(wanted).contiguous()
        if wanted == torch.float16 and cast.isinf().any() and not tensor.isinf().any():
            raise ConfigError(f"{source} has values too large for float16; use bfloat16")
        return cast

    def _set(self, names: list[str], tensor: torch.Tensor) -> None:
        old, owners = (
            self._tensor(names[0]),
            [Slot(*model_tensors.owner(self.model, name)) for name in names],
        )
        if isinstance(tensor, QuantizedWeight):
            tensor = replace_weight(self.model, old, tensor, {id(old): owners})
        else:
            if isinstance(old, nn.Parameter):
                tensor = nn.Parameter(tensor, old.requires_grad)
            for module, attribute in owners:
                setattr(module, attribute, tensor)
        tensor._is_hf_initialized = True  # type: ignore[attr-defined]

    def release(self) -> None:
        """Free the weights now, whatever cycles of references hold the modules."""
        for module in self.model.modules():
            module._parameters.clear()


def _stored_dtype(files: Files, config: Any) -> torch.dtype:
    dtypes = (config.dtype, *(header.dtype for header in files.headers.values()))
    return next((dtype for dtype in dtypes if dtype in WEIGHT_DTYPES), torch.float32)


def _has_default_groups(packing: Packing) -> bool:
    packing = getattr(packing, "matrix", packing)
    if not isinstance(packing, GroupedPacking):
        return True
    return packing.group_size == packing.groups(packing.shape, packing.group_dim, None, None)[0]


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(list(names)[:_NAMES_SHOWN]) + more
