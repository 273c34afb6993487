"""`DSQuantConfig`, and the quantizer that `from_pretrained` and `save_pretrained` call for it.

A saved weight is its flat bytes under its own name. Without dsquant that is a tensor of the wrong
shape, which transformers refuses; under other names it would make up the weight.
"""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.quantizers import auto, base
from transformers.utils.quantization_config import QuantizationConfigMixin

from dsquant.errors import CheckpointError, ConfigError, UnsupportedError
from dsquant.formats.packing import Packing
from dsquant.hf import files, model_tensors
from dsquant.kernels import weights as weight_kernels
from dsquant.kernels.backends import fastest_device
from dsquant.tensors import QuantizedWeight
from dsquant.utils.heap import release_free_memory
from dsquant.weights.layers import holders_of, mark_model, packed_slots, replace_weight, set_weight
from dsquant.weights.quantize import dequantize_weights, plan_weights, quantize_chosen
from dsquant.weights.ranges import RangeChooser
from dsquant.weights.selection import announce_out_of_reach
from dsquant.weights.settings import WeightSettings, read_weight_settings
from dsquant.weights.slots import Slot, layer_name


@auto.register_quantization_config(files.METHOD)
class DSQuantConfig(QuantizationConfigMixin):  # type: ignore[misc, unused-ignore]
    """For `from_pretrained(..., quantization_config=...)`, in place of `BitsAndBytesConfig`.

    Args:
        format: as for `quantize_weights`, like the arguments up to `experts` and `options`.
        observer: "minmax" or "mse", to choose each group's range.
    """

    def __init__(
        self,
        format: str = "int4",
        group_size: int | None = None,
        *,
        include: str | list[str] | None = None,
        exclude: str | list[str] | None = None,
        experts: bool | None = None,
        observer: str | None = None,
        **options: Any,
    ) -> None:
        options.pop("quant_method", None)  # as a config.json has it
        for key in options:
            if key.startswith(("load_in_", "bnb_", "llm_int8_")):
                raise ConfigError(
                    f'DSQuantConfig: {key} is for bitsandbytes. Choose a format, such as "nf4" or '
                    '"int8", and give from_pretrained the dtype to compute in.'
                )
        vars(self).update(format=format, group_size=group_size, include=include, exclude=exclude)
        vars(self).update(options, experts=experts, observer=observer)
        vars(self).update(self.settings().model_dump(), quant_method=files.METHOD)

    def settings(self) -> WeightSettings:
        values = {key: value for key, value in vars(self).items() if key != "quant_method"}
        return read_weight_settings(values, "DSQuantConfig")


@auto.register_quantizer(files.METHOD)
class Quantizer(base.HfQuantizer):  # type: ignore[misc, unused-ignore]
    """Quantizes each tensor as transformers reads it, or unpacks those of a saved folder."""

    quantization_config: DSQuantConfig
    is_trainable = True
    is_compileable = True

    def __init__(self, quantization_config: DSQuantConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._packings: dict[str, Packing] = {}  # by the parameter's name
        self._saved: dict[str, tuple[int, torch.dtype]] = {}  # checksum, and dtype to compute in
        self._choose = RangeChooser((), None, False)
        self._ties_packed = False

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        device_map = kwargs.get("device_map")
        devices = set(device_map.values()) if isinstance(device_map, dict) else set()
        if "disk" in devices:
            raise UnsupportedError(
                "device_map puts layers on the disk, where transformers cannot keep them packed. "
                "Give it more max_memory, or use dsquant.load_model with ZeRO-3 and NVMe."
            )
        if len(devices) > 1 and self._ties_packed:  # accelerate finds ties by their addresses
            raise UnsupportedError("a device_map of several devices needs tied weights excluded")

    def update_device_map(self, device_map: Any) -> Any:
        """Scripts for bitsandbytes count on the model being on the current GPU."""
        if device_map is not None or (device := fastest_device()).type == "cpu":
            return device_map
        return {"": torch.device(device.type, torch.accelerator.current_device_index())}

    def update_weight_conversions(self, weight_conversions: Any, *args: Any) -> Any:
        """A saved folder has the model's own shapes, so it may be renamed but not converted."""
        return [
            each for each in weight_conversions if not (self._saved and hasattr(each, "operations"))
        ]

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return not self.pre_quantized and param_name in self._packings

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        if self.param_needs_quantization(model, param_name):
            return self._packings[param_name].nbytes / max(param.numel(), 1)
        return param.element_size()

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if getattr(model.config, "distributed_config", None):
            raise UnsupportedError("DSQuantConfig cannot load into shards; call fully_shard after")
        model_tensors.keep_in_float32(model, model.config.dtype)
        if self.pre_quantized:
            self._expect_saved(model, kwargs["checkpoint_files"])
        else:
            self._plan(model)
        ties = model.all_tied_weights_keys
        self._ties_packed = not self._packings.keys().isdisjoint({*ties, *ties.values()})
        self.validate_environment(device_map=kwargs.get("device_map"))

    def _plan(self, model: Any) -> None:
        options = self.quantization_config.settings().arguments()
        observer, format = options.pop("observer"), options.pop("format")
        size, include, exclude = map(options.pop, ("group_size", "include", "exclude"))
        for target, source in model.all_tied_weights_keys.items():  # transformers ties only later
            setattr(*model_tensors.owner(model, target), model.get_parameter_or_buffer(source))
        slots, packings = plan_weights(model, (), format, size, include, exclude, **options)
        self._choose = RangeChooser(packings.values(), observer, False)
        by_weight = {id(slots[name].parameter): each for name, each in packings.items()}
        for name, slot in slots.items():
            self._packings[slot.parameter_name(name)] = by_weight[id(slot.parameter)]

    def _expect_saved(self, model: Any, paths: list[str] | None) -> None:
        """Put empty flat tensors where the files have them."""
        if not paths or not (saved := files.described_in(Path(paths[0]))):
            return
        own = model.state_dict()
        for key, name in model_tensors.own_names(model, saved.packed).items():
            if name not in own:
                continue
            packing = self._packings[name] = Packing.from_dict(saved.packed[key], key)
            if (shape := tuple(own[name].shape)) != packing.shape:
                raise CheckpointError(
                    f"{key} has the shape {packing.shape}, and the config needs {shape}"
                )
            self._saved[name] = saved.crc32[key], own[name].dtype
            flat = torch.empty(packing.nbytes, dtype=torch.uint8, device="meta")
            setattr(*model_tensors.owner(model, name), nn.Parameter(flat, requires_grad=False))
        if not self._saved:
            raise CheckpointError(f"{type(model).__name__} has none of the weights in {paths[0]}")

    def get_quantize_ops(self) -> "Quantizer":
        return self

    def convert(self, tensors: dict[str, Any], **kwargs: Any) -> dict[str, torch.Tensor]:
        """The operation that transformers applies to a weight that it has just read."""
        tensors = {k: each[0] if isinstance(each, list) else each for k, each in tensors.items()}
        for name in tensors.keys() & self._packings:
            packing = self._packings[name]
            values = tensors[name].to(packing.dtype)
            packed = quantize_chosen(layer_name(name), values, packing, self._choose)
            tensors[name] = nn.Parameter(packed, requires_grad=False)
        release_free_memory()
        return tensors

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        holders = holders_of(model)
        for name, packing in self._packings.items():
            slot = Slot(*model_tensors.owner(model, name))
            if isinstance(held := slot.parameter, QuantizedWeight):
                set_weight(slot, held)
            elif self.pre_quantized:
                replace_weight(model, held, self._unpacked(name, packing, held), holders)
            # Any other is not in the checkpoint, and stays as transformers initialized it.
        mark_model(model)
        model.is_loaded_in_8bit = bool(packed_slots(model))  # also under a device_map
        announce_out_of_reach(model)
        return model

    def _unpacked(self, name: str, packing: Packing, flat: torch.Tensor) -> Any:
        if flat.is_meta:
            raise UnsupportedError(f"{name} is offloaded. Load with dsquant.load_model instead.")
        flat = flat.to(torch.uint8)  # transformers 5.1 casts the bytes of a module kept in float32
        checksum, dtype = self._saved[name]
        if files.checksum(flat) != checksum:
            raise CheckpointError(f"{name} is missing, or has changed since it was saved")
        weight = QuantizedWeight(packing, packing.unflatten(flat), dtype)
        weight_kernels.check(packing, weight.parts, name)
        return weight

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        """What is packed now, which after merging adapters may be less than what was loaded."""
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapters will be saved
            return None, {}
        if not packed_slots(model):
            self.remove_quantization_config(model)
            return None, {}
        model._weight_conversions = []  # which would cut the flat bytes into experts
        tensors, packed = {}, {}
        for name, tensor in model_tensors.to_be_saved(model):
            if isinstance(tensor, QuantizedWeight):
                packed[name], tensor = tensor.packing.to_dict(), tensor.to_flat(torch.uint8).cpu()
            tensors[name] = tensor
        crc32 = {name: files.checksum(tensor) for name, tensor in tensors.items()}
        saved = files.Saved(version=files.VERSION, crc32=crc32, packed=packed)
        return tensors, {files.METHOD: saved.model_dump_json()}

    def remove_quantization_config(self, model: Any) -> None:
        vars(model).pop("_weight_conversions", None)
        super().remove_quantization_config(model)
        mark_model(model)

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype  # as a save leaves it
        for slot in packed_slots(model).values():
            slot.parameter.data = slot.parameter.data.to(dtype)
        return dequantize_weights(model)
