"""A transformers model with its buffers, and with parameters that take no memory."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.modeling_utils import set_zero3_state

from dsquant.errors import CheckpointError, ConfigError, UnsupportedError
from dsquant.hf import model_tensors
from dsquant.hf.files import CONFIG, GENERATION_CONFIG, METHOD


def read_config(folder: Path, name: str = CONFIG) -> Any:
    if not (path := folder / name).is_file():
        raise CheckpointError(f"{path} is missing")
    try:
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # each model checks its own fields, and raises what it likes
        reason = "its model needs remote code" if "trust_remote_code" in str(error) else error
        raise CheckpointError(f"cannot use {path}: {reason}") from error
    refuse_remote_attention(config, str(path))
    forget_our_quantization(config)
    return config


def forget_our_quantization(config: Any) -> None:
    """`DSQuantConfig` only sends transformers to our quantizer. The files say what is packed."""
    if dict(getattr(config, "quantization_config", None) or {}).get("quant_method") == METHOD:
        del config.quantization_config


def refuse_remote_attention(config: Any, where: str) -> None:
    """transformers would fetch and import the hub repository that a config names there."""
    if "/" in str(config._attn_implementation):
        raise UnsupportedError(
            f"{where} asks for the attention of {config._attn_implementation}, which is remote code"
        )
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            refuse_remote_attention(part, where)


def build(config: Any, dtype: torch.dtype, model_class: Any = None) -> Any:
    """`model_class` is a model's or an Auto class; by default the one that `config` names."""
    model_class = model_class or _named_class(config)
    make = getattr(model_class, "from_config", None)
    if make is None and not hasattr(model_class, "_from_config"):
        raise ConfigError(f"model_class={model_class!r}: should be a class of transformers")
    register: Any = nn.modules.module.register_module_parameter_registration_hook
    # set_zero3_state keeps a Trainer's DeepSpeed config from partitioning what is not there yet.
    with register(_without_memory), set_zero3_state():
        try:
            if make:
                model = make(copy.deepcopy(config), dtype=dtype, trust_remote_code=False)
            else:
                model = model_class._from_config(copy.deepcopy(config), dtype=dtype)
        except (ValueError, TypeError, AttributeError, RuntimeError) as error:
            raise ConfigError(f"cannot build {model_class.__name__}: {error}") from error
    model_tensors.keep_in_float32(model, dtype)
    return model.eval()


def read_generation_config(model: Any, folder: Path) -> None:
    if model.can_generate() and (folder / GENERATION_CONFIG).is_file():
        try:
            model.generation_config = type(model.generation_config).from_pretrained(folder)
        except (OSError, ValueError, TypeError) as error:
            raise CheckpointError(f"cannot use {folder / GENERATION_CONFIG}: {error}") from error


def _named_class(config: Any) -> Any:
    for name in config.architectures or ():
        found = getattr(transformers, str(name), None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    return transformers.AutoModelForCausalLM


def _without_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    if parameter.is_meta:  # being tied
        return None
    empty = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
    vars(empty).update(vars(parameter), _is_hf_initialized=True)
    return empty
