"""Adding LoRA adapters to a model's weights, one weight at a time, in float32."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dsquant.errors import ConfigError, UnsupportedError
from dsquant.hf import experts, lora, model_tensors
from dsquant.tensors import QuantizedWeight
from dsquant.tensors.weight_stacks import unstack
from dsquant.weights.slots import WEIGHT, Slot

# These change the base's biases, layers or single rows, or depend on the input.
_NOT_MERGED = (
    "lora_bias",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
)
_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # of init_lora_weights


class Merger:
    """peft wraps an empty model, whose layers then get their weights in turn."""

    def __init__(self, empty: Any, folder: Path | None) -> None:
        self._slots = {name: Slot(*model_tensors.owner(empty, name)) for name in empty.state_dict()}
        self._layers: dict[Slot, Any] = {}  # peft's
        self._saved_whole: dict[Slot, Tensor] = {}
        if folder is not None:
            self._load(empty, folder)

    def _load(self, empty: Any, folder: Path) -> None:
        settings = lora.adapter_settings(folder)
        refused = [name for name in _NOT_MERGED if getattr(settings, name, None)]
        if settings.init_lora_weights not in _KEEPS_THE_BASE:
            refused.append(f"init_lora_weights={settings.init_lora_weights!r}")
        if refused:
            raise UnsupportedError(
                f"the adapters in {folder} have {refused[0]}, so only peft merges them"
            )
        parameters = [slot for slot in self._slots.values() if slot.parameter is not None]
        for slot in parameters:  # peft would move the adapters to the meta device
            _hold(slot, torch.zeros(()).expand(slot.parameter.shape))
        before = {slot: slot.parameter for slot in parameters}
        adapted = lora.load_adapters(empty, folder, assign=True)
        self._adapter = adapted.active_adapter
        self._saved_whole = {s: s.parameter for s in parameters if s.parameter is not before[s]}
        for layer in adapted.modules():
            if hasattr(layer, "lora_A"):
                attribute = getattr(layer, "parameter_name", WEIGHT)
                self._layers[Slot(layer.get_base_layer(), attribute)] = layer
            elif hasattr(layer, "original_module"):  # of `modules_to_save`
                for name, tensor in layer.modules_to_save[self._adapter].state_dict().items():
                    slot = Slot(*model_tensors.owner(layer.original_module, name))
                    self._saved_whole[slot] = tensor

    def changes(self, name: str) -> bool:
        return self._slots[name] in self._layers or self._slots[name] in self._saved_whole

    def matrices(self, name: str, tensor: Tensor) -> Iterator[Tensor]:
        """The weight, or each of its experts as [outputs, inputs]; packed if unchanged."""
        slot = self._slots[name]
        tensor, layer = self._saved_whole.get(slot, tensor).detach(), self._layers.get(slot)
        if not slot.is_stack:
            yield tensor if layer is None else _merged_by_peft(layer, slot, tensor)
            return
        each: Any
        if isinstance(tensor, QuantizedWeight):
            each = unstack(tensor)
        else:
            each = tensor.mT if slot.module.is_transposed else tensor
        if layer is None:
            yield from each
            return
        _, a, b, scaling = experts.read_adapter(layer, self._adapter)
        for matrix, own_a, own_b in zip(each, a.float(), b.float(), strict=True):
            yield in_floats(matrix).float().addmm(own_b, own_a, alpha=scaling)

    def merged(self, name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        slot, matrices = self._slots[name], map(in_floats, self.matrices(name, tensor))
        if slot.is_stack:
            out = torch.empty(tensor.shape, dtype=dtype)
            for place, matrix in zip(
                out.mT if slot.module.is_transposed else out, matrices, strict=True
            ):
                place.copy_(matrix)
        else:
            out = next(matrices).to(dtype)
        if self.changes(name) and not out.isfinite().all():
            raise ConfigError(f"{name} is not finite in {dtype} once its adapter is merged")
        return out


def in_floats(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if isinstance(tensor, QuantizedWeight) else tensor


def _hold(slot: Slot, values: Tensor) -> None:
    slot.module._parameters[slot.attribute] = nn.Parameter(values, requires_grad=False)


def _merged_by_peft(layer: Any, slot: Slot, tensor: Tensor) -> Tensor:
    placeholder = slot.parameter
    _hold(slot, in_floats(tensor).to(torch.float32, copy=True))
    layer.merge()
    merged: Tensor = slot.parameter.detach()
    _hold(slot, placeholder)
    return merged
