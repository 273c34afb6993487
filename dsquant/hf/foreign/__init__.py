"""Checkpoints that another library quantized, repacked into our formats without rounding."""

import copy
from typing import Any

import torch

from dsquant.errors import UnsupportedError
from dsquant.hf.files import Files
from dsquant.hf.foreign import bitsandbytes, compressed, floats, gptq
from dsquant.hf.foreign.source import Source
from dsquant.kernels import weights as weight_kernels
from dsquant.tensors import QuantizedWeight
from dsquant.utils.log import announce

# By `quant_method`. Each takes a `Source`, and yields its weights under their unquantized names.
_READERS = {
    "awq": gptq.awq_weights,
    "bitsandbytes": bitsandbytes.weights,
    "compressed-tensors": compressed.weights,
    "fp8": floats.fp8_weights,
    "gptq": gptq.weights,
    "mxfp4": floats.gpt_oss_weights,
}
_FOR_ACTIVATIONS = (
    *(".input_scale", ".input_zero_point", ".input_global_scale", "activation_scale"),
    *(".output_scale", ".output_zero_point", ".k_scale", ".v_scale", ".q_scale", ".kv_scale"),
)


def method_of(config: Any) -> str | None:
    """The library that a model's config says it was quantized by."""
    if not (settings := _settings(config)):
        return None
    default = "bitsandbytes" if "load_in_4bit" in settings else "an unnamed library"
    return str(settings.get("quant_method", default)).lower()


def _settings(config: Any) -> dict[str, Any]:
    found = (getattr(part, "quantization_config", None) for part in _parts(config))
    return dict(next(filter(None, found), {}))


def _parts(config: Any) -> tuple[Any, Any]:
    return config, config.get_text_config()


def without_quantization(config: Any) -> Any:
    """peft and Trainer would look for the other library's layers."""
    config = copy.deepcopy(config)
    for part in _parts(config):
        vars(part).pop("quantization_config", None)
    return config


class ForeignFiles:
    """Like `Files` of the unquantized model. Opening checks the settings and every shape."""

    saved = None

    def __init__(self, files: Files, config: Any, dtype: torch.dtype) -> None:
        self.folder, self._files = files.folder, files
        if (method := method_of(config)) not in _READERS:
            raise UnsupportedError(
                f"{files.folder} was quantized by {method}, and dsquant reads "
                f"{', '.join(_READERS)}. Load the unquantized model instead."
            )
        source = Source(files, method, _settings(config), dtype)
        self._weights = dict(_READERS[method](source))
        if not self._weights:
            source.damaged(f"no tensor is stored as {method}")
        if twice := sorted(self._weights.keys() & source.unclaimed.keys()):
            source.damaged(f"{twice[0]} is there both packed and in floats")
        self.packings = {key: weight.packing for key, weight in self._weights.items()}
        self.headers = {
            key: header
            for key, header in source.unclaimed.items()
            if not key.endswith(_FOR_ACTIVATIONS)
        }
        for key, header in self.headers.items():  # stacking experts would hide its dtype
            if header.dtype == torch.float8_e4m3fn:
                source.damaged(f"{key} is {header.dtype}, and has no scales")
        if source.rounds_activations or len(self.headers) < len(source.unclaimed):
            announce(f"{files.folder} also asks for rounded activations. They stay in floats here.")
        for key, packing in self.packings.items():
            self.headers[key] = torch.empty(packing.shape, dtype=packing.dtype, device="meta")

    def read(self, key: str) -> torch.Tensor:
        return self.read_packed(key).dequantize() if key in self._weights else self._files.read(key)

    def transpose(self, key: str) -> bool:
        """Swap the last two dimensions of what `read_packed` gives, if the format allows."""
        if transposed := getattr(self._weights.get(key), "transposed", None):
            self._weights[key] = transposed()
            self.packings[key] = self._weights[key].packing
        return transposed is not None

    def read_packed(self, key: str) -> QuantizedWeight:
        packing, repack, _ = self._weights[key]
        parts = {name: part.contiguous() for name, part in repack().items()}
        weight_kernels.check(packing, parts, f"{key} in {self.folder}")
        return QuantizedWeight(packing, parts)

    def is_empty_bias(self, key: str) -> bool:
        """AutoGPTQ saved a bias of zeros for each layer that has none."""
        is_bias = f"{key.removesuffix('.bias')}.weight" in self._weights
        return is_bias and not self._files.read(key).any()
