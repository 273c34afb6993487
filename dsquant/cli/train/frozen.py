"""The frozen model under LoRA. Checkpoints leave it out, and hold its checksum instead."""

from pathlib import Path
from typing import Any

import torch

from dsquant import QuantizedWeight, quantize_weights
from dsquant.cli.train.engines import Engine
from dsquant.hf import lora, models
from dsquant.hf.files import checksum


class Base:
    def __init__(self, engine: Engine) -> None:
        self._lora, self._weights = engine.lora or lora.LoraSettings(), engine.weights
        self._dtype, self._place = engine.destination()
        self._crc32 = 0

    def with_adapters(self, name: str | None, sequence_length: int) -> models.LanguageModel:
        arguments = self._weights.arguments() if self._weights else {"format": None}
        if name:
            model = models.pretrained(
                name, sequence_length, dtype=self._dtype, place=self._take, **arguments
            )
        else:
            model = models.small_llama(sequence_length)
            model.module.to(self._dtype)
            if self._weights:
                quantize_weights(model.module, **arguments)
            for key, parameter in list(model.module.named_parameters()):
                self._take(model.module, key, parameter)
        return model._replace(module=lora.add_adapters(model.module, self._lora))

    def fixed_settings(self) -> dict[str, Any]:
        adapters = {f"lora.{key}": value for key, value in self._lora.model_dump().items()}
        weights = self._weights and self._weights.model_dump(exclude_none=True)
        return {**adapters, "weights": weights, "the frozen weights": f"{self._crc32:08x}"}

    def describe(self, adapter_folder: Path) -> None:
        lora.describe_base(adapter_folder, self._weights, self._dtype)

    def _take(self, model: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
        parts = parameter.parts.values() if isinstance(parameter, QuantizedWeight) else [parameter]
        for part in parts:
            self._crc32 = checksum(part, self._crc32)
        parameter.requires_grad_(False)
        if self._place:
            self._place(model, name, parameter)
