"""`load_model`: a transformers model, read and quantized one tensor at a time."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from dsquant.config import matching
from dsquant.errors import CheckpointError, ConfigError, UnsupportedError
from dsquant.formats.packing import WEIGHT_DTYPES, Packing
from dsquant.formats.stack import StackPacking
from dsquant.hf import empty_model, fp_quant
from dsquant.hf.files import Files, checksum, locate
from dsquant.hf.stored import Stored, may_be_missing, may_be_unused
from dsquant.tensors import QuantizedWeight
from dsquant.utils.heap import release_free_memory
from dsquant.utils.log import announce
from dsquant.weights.calibration import input_importance
from dsquant.weights.layers import replace_weight
from dsquant.weights.quantize import plan_weights, quantize_chosen, quantize_experts
from dsquant.weights.ranges import ObserverLike, RangeChooser
from dsquant.weights.selection import Patterns, announce_out_of_reach, candidates
from dsquant.weights.slots import Slot, layer_name

Place = Callable[[nn.Module, str, nn.Parameter], None]

_NAMES_SHOWN = 5


def load_model(
    name_or_folder: str | os.PathLike[str],
    format: str | None = "auto",
    group_size: int | None = None,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    experts: bool | None = None,
    observer: ObserverLike | None = None,
    calibration: Iterable[Any] | None = None,
    quantization_config: Any = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str = "cpu",
    model_class: Any = None,
    revision: str | None = None,
    strict: bool = True,
    place: Place | None = None,
    **options: Any,
) -> Any:
    """Load a model from safetensors, in eval mode, without ever holding it unquantized.

    Args:
        format: as for `quantize_weights`, like the arguments up to `calibration` and `options`.
            "auto" opens what `save_model` wrote as it is, and makes any other model "int4".
            None quantizes nothing.
        quantization_config: an `FPQuantConfig`, transformers' own or a dict, in place of
            `format`. A checkpoint of FP-Quant's brings its own.
        dtype: what the model computes in; by default the checkpoint's.
        model_class: a class or an Auto class of transformers; by default the config's.
        revision: a branch, tag or commit on the hub.
        strict: False passes over stored tensors that the model has no place for, and names them.
        place: called with the model, a name and a parameter as soon as that one is read, such
            as a `dsquant.deepspeed.Partitioner`.
    """
    if dtype is not None and dtype not in WEIGHT_DTYPES:
        raise ConfigError(f"dtype={dtype!r}: should be torch.float32, bfloat16 or float16")
    folder = locate(name_or_folder, revision)
    config, files = empty_model.read_config(folder), Files(folder)
    config.name_or_path = os.fspath(name_or_folder)  # which peft records; not the cache's folder
    options |= {} if experts is None else {"experts": experts}
    request = _Request(format, group_size, _listed(include), _listed(exclude), options)
    fp4 = fp_quant.LoadSettings.of(config, quantization_config, observer, calibration is not None)
    chooses_ranges = observer is not None or calibration is not None
    request = request.beside_fp_quant() if fp4 else request.resolved(files, config, chooses_ranges)

    def begin() -> _Loading:
        return _Loading(files, config, request, fp4, dtype, model_class, strict)

    loading = begin()
    choose = plain = RangeChooser((), None, False)
    if chooses_ranges and not fp4:
        if not loading.packings:
            raise ConfigError(f"{folder} is quantized already, so its ranges cannot be chosen anew")
        choose = RangeChooser(loading.packings.values(), observer, calibration is not None)
    if calibration is not None:
        # The unquantized model may not fit, so one with plain ranges gives the layers' inputs.
        loading.fill(device, plain, None)
        if fp4:
            fp4.watch(loading.model, calibration)
        else:
            choose.importance = input_importance(loading.model, loading.slots, calibration)
        loading.release()
        loading = begin()
    loading.fill(device, choose, place)
    if loading.packings:
        announce_out_of_reach(loading.model)
    return loading.model


def _listed(patterns: Patterns) -> Patterns:
    """An iterator would be spent before calibration's second reading."""
    return list(patterns) if isinstance(patterns, Iterator) else patterns


@dataclass(frozen=True)
class _Request:
    format: str | None
    group_size: int | None
    include: Patterns
    exclude: Patterns
    options: dict[str, Any]

    @property
    def _has_settings(self) -> bool:
        return bool(self.options) or (self.group_size, self.include, self.exclude) != (None,) * 3

    def resolved(self, files: Files, config: Any, chooses_ranges: bool) -> "_Request":
        """With "auto" replaced."""
        if method := getattr(config, "quantization_config", None):
            raise UnsupportedError(
                f"{files.folder} was quantized by {method.get('quant_method', 'another library')}. "
                "Load the unquantized model instead."
            )
        plain = not (self._has_settings or chooses_ranges)
        if self.format is None and not plain:
            raise ConfigError("format=None quantizes nothing, so it takes no settings for that")
        if self.format != "auto":
            return self
        if files.saved and plain:
            return replace(self, format=None)
        saved = files.saved.packed.values() if files.saved else ()
        return replace(self, format=next((Packing.from_dict(p).format for p in saved), "int4"))

    def beside_fp_quant(self) -> "_Request":
        if self.format not in ("auto", None) or self._has_settings:
            raise ConfigError(
                "FP-Quant's quantization_config says how to quantize, so leave out format, "
                "group_size, include, exclude and the format's options"
            )
        return replace(self, format=None)

    def require_same(self, name: str, saved: Packing) -> None:
        """A weight that is packed already is never quantized a second time."""
        for key, value in dict(
            format=self.format, group_size=self.group_size, **self.options
        ).items():
            if key == "deepspeed_codes":  # which is not stored
                continue
            if value is not None and (found := getattr(saved, key, value)) != value:
                raise ConfigError(
                    f"{name} was saved with {key} {found}, not {value}. Leave the setting out, or "
                    "load the unquantized model."
                )


class _Loading:
    """Making one checks everything that the headers show. `fill` then reads the tensors."""

    def __init__(
        self,
        files: Files,
        config: Any,
        request: _Request,
        fp4: fp_quant.LoadSettings | None,
        dtype: torch.dtype | None,
        model_class: Any,
        strict: bool,
    ) -> None:
        self._keeps_dtypes = files.saved is not None and dtype is None
        self.model = empty_model.build(config, dtype or _stored_dtype(files, config), model_class)
        empty_model.read_generation_config(self.model, files.folder)
        self._stored = Stored(files, self.model)
        self._untie_what_differs()
        self._fp4 = fp_quant.Layers(self.model, self._stored, fp4)
        self._check(strict)
        self.slots: dict[str, Slot] = {}
        self.packings: dict[str, Packing] = {}  # of the weights to be quantized, by layer
        if request.format is not None:
            self._plan(request.format, request)

    def _tensor(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = getattr(*empty_model.owner(self.model, name))
        return tensor

    def _untie_what_differs(self) -> None:
        """As transformers does: the stored values outrank the config."""
        for names in empty_model.slots(self.model):
            first, *others = [name for name in names if name in self._stored] or names
            for name in (name for name in others if name in self._stored):
                packed = {first, name} & self._stored.packings.keys()
                if packed or checksum(self._stored[first]) != checksum(self._stored[name]):
                    announce(f"{name} differs from {first} in the files, so they are not tied")
                    old = self._tensor(name)
                    new = (
                        nn.Parameter(old.clone()) if isinstance(old, nn.Parameter) else old.clone()
                    )
                    setattr(*empty_model.owner(self.model, name), new)
                    for either in (first, name):
                        self.model.all_tied_weights_keys.pop(either, None)

    def _check(self, strict: bool) -> None:
        model, stored, missing = self.model, self._stored, []
        for names in empty_model.slots(model):
            wanted = self._tensor(names[0])
            for name in (name for name in names if name in stored):
                found = stored.outlines[name]
                if found.shape != wanted.shape:
                    raise CheckpointError(
                        f"{name} has the shape {tuple(found.shape)} in {stored.folder}, and the "
                        f"config needs {tuple(wanted.shape)}"
                    )
                is_real = found.is_floating_point() and found.dtype.itemsize > 1
                if wanted.is_meta and wanted.is_floating_point() and not is_real:
                    raise CheckpointError(f"{name} is {found.dtype} in {stored.folder}, not floats")
            has_default = not wanted.is_meta and may_be_missing(model, names[0])
            has_default = has_default or names[0] in self._fp4.supplied
            if not has_default and not any(name in stored for name in names):
                missing.append(names[0])
        known, kind = model.state_dict().keys() | self._fp4.keys, type(model).__name__
        unused = [name for name in stored if name not in known and not may_be_unused(model, name)]
        spare = f"holds {_some(unused)}, for which {kind} has no place"
        if missing:
            also = f", and {spare}" if unused else ""
            raise CheckpointError(f"{stored.folder} lacks {_some(missing)}{also}")
        if unused and strict:
            raise CheckpointError(f"{stored.folder} {spare}. strict=False passes over them.")
        if unused:
            announce(f"{stored.folder} {spare}")

    def _plan(self, format: str, request: _Request) -> None:
        saved = {id(self._tensor(name)): p for name, p in self._stored.packings.items()}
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
        if group_size is None:  # the format's own might not fit this model
            alike = (packing for packing in saved.values() if packing.format == format)
            group_size = next((getattr(packing, "group_size", None) for packing in alike), None)
        self.slots, packings = plan_weights(
            self.model, format, group_size, request.include, request.exclude, **request.options
        )
        for name, packing in packings.items():
            if (packed := saved.get(id(self.slots[name].parameter))) is None:
                self.packings[name] = packing
            else:
                request.require_same(name, packed)

    def fill(self, device: torch.device | str, choose: RangeChooser, place: Place | None) -> None:
        model = self.model
        for names in empty_model.slots(model):
            if source := next((name for name in names if name in self._stored), None):
                self._set(names, self._read(source, names, device, choose))
            for name in self._fp4.convert(names, device):
                if place and isinstance(self._tensor(name), nn.Parameter):
                    place(model, name, model.get_parameter(name))
            release_free_memory()
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(device))

    def _read(
        self, source: str, names: list[str], device: torch.device | str, choose: RangeChooser
    ) -> torch.Tensor:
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
            [Slot(*empty_model.owner(self.model, name)) for name in names],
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
    dtypes = (config.dtype, *(outline.dtype for outline in files.outlines.values()))
    return next((dtype for dtype in dtypes if dtype in WEIGHT_DTYPES), torch.float32)


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(list(names)[:_NAMES_SHOWN]) + more
