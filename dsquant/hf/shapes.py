"""The shapes of a model's parameters, from its config alone."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import torch
import transformers
from torch import nn

from dsquant.errors import ConfigError, DSQuantError, UnsupportedError
from dsquant.hf import activations, empty_model, lora, models
from dsquant.hf.files import CONFIG, PACKED_INDEX
from dsquant.optim.matrices import hidden
from dsquant.weights.experts import choose_forward
from dsquant.weights.selection import select_weights

_MOST_TENSORS = 50_000
_UNCOUNTED = activations.Peak()


class Weight(NamedTuple):
    shape: tuple[int, ...]
    block: int | None  # the transformer layer that holds it
    input_dim: int | None  # None unless it would be quantized
    is_hidden: bool = False  # a matrix that Muon would take

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class ModelShapes(NamedTuple):
    kind: str
    is_causal: bool  # which `dsquant train` needs
    weights: list[Weight]  # tied ones once
    adapters: Sequence[Weight] = ()
    why_no_adapters: str | None = None
    in_full: activations.Peak = _UNCOUNTED
    under_lora: activations.Peak = _UNCOUNTED


def read(source: str, lora_rank: int, batch: activations.Pass | None = None) -> ModelShapes:
    """`source` is a hub name, a folder or a config file. Only the config is read or fetched."""
    path = _config_file(source)
    config = empty_model.read_config(path.parent, path.name)
    if getattr(config, "quantization_config", None) or (Path(source) / PACKED_INDEX).exists():
        raise UnsupportedError(f"{source} is quantized already. Name the unquantized model.")
    if batch and batch.length > (most := models.positions(config)):
        raise ConfigError(f"--sequence-length {batch.length} exceeds the {most} of {source}")
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_causal = is_causal and not getattr(config, "is_encoder_decoder", False)
    with torch.device("meta"), _bounded(source):
        try:
            model = empty_model.build(config, torch.bfloat16, _model_class(config, is_causal))
        except (ArithmeticError, AssertionError, LookupError) as error:
            raise ConfigError(f"{source} does not describe a model: {error!r}") from error
    weights = _weights(model, list(model.parameters()))
    if not any(weight.numel for weight in weights):
        raise ConfigError(f"{source} describes a model without parameters")
    if batch and batch.checkpointing:
        models.checkpoint_activations(model, reentrant=False)
    shapes = ModelShapes(type(model).__name__, is_causal, weights)
    shapes = shapes._replace(in_full=activations.peak(model, batch)) if batch else shapes
    try:
        return _with_adapters(shapes, model, lora.LoraSettings(rank=lora_rank), batch)
    except DSQuantError as error:
        return shapes._replace(why_no_adapters=str(error))


def _model_class(config: Any, is_causal: bool) -> Any:
    """None stands for the class that the config names."""
    if is_causal:
        return transformers.AutoModelForCausalLM
    if config.architectures:
        return None
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModel


def _with_adapters(
    shapes: ModelShapes, model: Any, settings: lora.LoraSettings, batch: activations.Pass | None
) -> ModelShapes:
    stacks = {name: slot for name, slot in select_weights(model).items() if slot.is_stack}
    with torch.device("meta"):
        lora.add_adapters(model, settings, stacks, "CAUSAL_LM" if shapes.is_causal else None)
    adapters = [param for param in model.parameters() if param.requires_grad]
    shapes = shapes._replace(adapters=_weights(model, adapters))
    if not batch:
        return shapes
    for param in adapters:  # peft makes them float32, and both engines compute in bf16
        param.data = param.data.bfloat16()
    for slot in stacks.values():  # as if packed: no dense copy of the stack, or of its gradient
        choose_forward(slot.module, quantized=True)
    return shapes._replace(under_lora=activations.peak(model, batch))


def _config_file(source: str) -> Path:
    path = Path(source)
    if path.is_dir():
        return path / CONFIG
    if path.is_file() and path.suffix != ".json":
        raise ConfigError(f"{source} is not a model's {CONFIG}. Name that, or its folder.")
    if path.is_file():
        return path
    if source.startswith((".", "/", "~")) or path.suffix == ".json":
        raise ConfigError(f"there is no file or folder {source}")
    try:
        return Path(huggingface_hub.hf_hub_download(source, CONFIG))
    except Exception as error:  # the hub's errors have no common base
        raise ConfigError(
            f"cannot find the model {source!r}: it is no file or folder, and the hub says: {error}"
        ) from error


@contextlib.contextmanager
def _bounded(source: str) -> Iterator[None]:
    """A slip in the number of layers would otherwise build modules until memory runs out."""
    counter = itertools.count(1)

    def count(*_: Any) -> None:
        if next(counter) > _MOST_TENSORS:
            raise UnsupportedError(f"{source} describes more than {_MOST_TENSORS:,} tensors")

    register: Any = nn.modules.module.register_module_parameter_registration_hook
    with register(count):
        yield


def _weights(model: nn.Module, parameters: list[nn.Parameter]) -> list[Weight]:
    outermost_first = list(enumerate(models.blocks(model)))[::-1]
    blocks = {id(p): number for number, block in outermost_first for p in block.parameters()}
    dims = {id(slot.parameter): slot.input_dim for slot in select_weights(model).values()}
    muons = hidden.matrices(parameters, model)
    return [
        Weight(tuple(p.shape), blocks.get(id(p)), dims.get(id(p)), p in muons) for p in parameters
    ]
