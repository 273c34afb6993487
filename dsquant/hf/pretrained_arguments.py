"""The keywords of `from_pretrained`, as `load_model` takes them."""

from collections.abc import Mapping
from typing import Any

import torch

from dsquant.errors import ConfigError
from dsquant.formats.packing import WEIGHT_DTYPES
from dsquant.utils.ranks import local_rank

OF_THE_HUB = ("token", "cache_dir", "local_files_only", "force_download", "subfolder")
# Tensors are always read one at a time from safetensors, and remote code is always refused.
WITHOUT_EFFECT = ("low_cpu_mem_usage", "use_safetensors", "trust_remote_code", "weights_only")
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")


def take(options: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: options.pop(key) for key in keys if key in options}


def dtype_of(given: Any) -> torch.dtype | None:
    if given is None or given == "auto":
        return None
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if not isinstance(dtype, torch.dtype) or dtype not in WEIGHT_DTYPES:
        raise ConfigError(f"dtype={given!r}: should be torch.float32, bfloat16 or float16")
    return dtype


def device_of(device_map: Any) -> torch.device:
    device = device_map
    if isinstance(device_map, Mapping) and list(device_map) == [""]:
        device = device_map[""]
    if device_map == "cuda":  # as in transformers
        device = f"cuda:{local_rank(needs_gpu=False)}"
    try:
        return torch.device(device)
    except (RuntimeError, TypeError):
        raise ConfigError(
            f"device_map={device_map!r}: load_model takes one device. To spread a model, use "
            "from_pretrained(..., quantization_config=dsquant.DSQuantConfig())."
        ) from None


def apply_to_config(config: Any, options: dict[str, Any]) -> None:
    """Take from `options` those that are fields of the model's config."""
    for key, value in take(options, _IMPLEMENTATIONS).items():
        setattr(config, f"_{key}", value)
    # Setting num_labels would replace the labels' names.
    fields = sorted((key for key in options if hasattr(config, key)), key="num_labels".__ne__)
    for key, value in take(options, tuple(fields)).items():
        try:
            setattr(config, key, value)
        except Exception as error:  # each model checks its own fields, and raises what it likes
            raise ConfigError(f"{key}={value!r}: {error}") from error
