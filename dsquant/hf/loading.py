"""`load_model`: a transformers model, read and quantized one tensor at a time."""

import copy
import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from dsquant.errors import ConfigError
from dsquant.hf import empty_model, fp_quant
from dsquant.hf import pretrained_arguments as usual
from dsquant.hf.files import Files, locate
from dsquant.hf.load_request import LoadRequest
from dsquant.hf.model_reader import ModelReader
from dsquant.hf.model_reader import Place as Place
from dsquant.hf.quantizer import DSQuantConfig
from dsquant.weights.calibration import input_importance
from dsquant.weights.layers import mark_model
from dsquant.weights.ranges import ObserverLike, RangeChooser
from dsquant.weights.selection import Patterns, announce_out_of_reach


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
    dtype: torch.dtype | str | None = None,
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
            "auto" opens what `save_model` or another library quantized as it is, and makes any
            other model "int4". None quantizes nothing.
        quantization_config: in place of `format`, a `DSQuantConfig`; or FP-Quant's, as an
            `FPQuantConfig`, transformers' own or a dict. A checkpoint of FP-Quant's brings its own.
        dtype: what the model computes in; by default the checkpoint's.
        model_class: a class or an Auto class of transformers; by default the config's. A task's
            head that the checkpoint lacks starts at random, and a log line names it.
        revision: a branch, tag or commit on the hub.
        strict: False passes over stored tensors that the model has no place for, and names them.
        place: called with the model, a name and a parameter as soon as that one is read, such
            as a `dsquant.deepspeed.Partitioner`.
        options: the format's own, and these of `from_pretrained`: fields of the config such as
            `num_labels` and `attn_implementation`, `config`, `ignore_mismatched_sizes`, a
            `device_map` of one device, and the hub's, such as `token`.
    """
    dtype = usual.dtype_of(options.pop("torch_dtype", None) or dtype)
    if (device_map := options.pop("device_map", None)) is not None:
        device = usual.device_of(device_map)
    usual.take(options, usual.WITHOUT_EFFECT)
    folder = locate(name_or_folder, revision, **usual.take(options, usual.OF_THE_HUB))
    config = copy.deepcopy(options.pop("config", None)) or empty_model.read_config(folder)
    empty_model.forget_our_quantization(config)
    usual.apply_to_config(config, options)
    config.name_or_path = os.fspath(name_or_folder)  # which peft records; not the cache's folder
    files, head = Files(folder), usual.take(options, ("ignore_mismatched_sizes",))
    options |= {} if experts is None else {"experts": experts}
    request = LoadRequest(format, group_size, _listed(include), _listed(exclude), options)
    if isinstance(quantization_config, DSQuantConfig):
        settings, quantization_config = quantization_config.settings().arguments(), None
        observer = settings.pop("observer") or observer
        request = request.replaced_by(settings)
    fp4 = fp_quant.LoadSettings.of(config, quantization_config, observer, calibration is not None)
    chooses_ranges = observer is not None or calibration is not None
    request = request.replaced_by({}) if fp4 else request
    begin = functools.partial(
        ModelReader,
        *(files, config, request, dtype),
        fp4=fp4,
        chooses_ranges=chooses_ranges,
        model_class=model_class,
        strict=strict,
        **head,
    )
    reader = begin()
    choose = plain = RangeChooser((), None, False)
    if chooses_ranges and not fp4:
        if not reader.packings:
            raise ConfigError(f"{folder} is quantized already, so its ranges cannot be chosen anew")
        choose = RangeChooser(reader.packings.values(), observer, calibration is not None)
    if calibration is not None:
        # The unquantized model may not fit, so one with plain ranges gives the layers' inputs.
        reader.fill(device, plain, None)
        if fp4:
            fp4.watch(reader.model, calibration)
        else:
            choose.importance = input_importance(reader.model, reader.slots, calibration)
        reader.release()
        reader = begin()
    reader.fill(device, choose, place)
    mark_model(reader.model)
    if reader.packings:
        announce_out_of_reach(reader.model)
    return reader.model


def _listed(patterns: Patterns) -> Patterns:
    """An iterator would be spent before calibration's second reading."""
    return list(patterns) if isinstance(patterns, Iterator) else patterns
