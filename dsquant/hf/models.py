"""The recipe's language model and its tokenizer."""

import contextlib
import functools
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
import torch
import transformers

from dsquant.errors import ConfigError
from dsquant.hf import empty_model, files, foreign
from dsquant.hf.loading import load_model
from dsquant.hf.tokens import token_stream as token_stream
from dsquant.utils.text import read_text

_BYTES = 256
_SAMPLE_LENGTH = 512
# from_pretrained leaves these quantized.
_NEVER_DECODED = ("awq", "bitsandbytes", "compressed-tensors", "gptq", files.METHOD)


class LanguageModel(NamedTuple):
    module: Any
    tokenizer: Any
    tokenize: Callable[[Sequence[str]], torch.Tensor]  # documents to one stream of tokens


def small_llama(sequence_length: int) -> LanguageModel:
    """About a million random weights, with bytes for tokens, so nothing is downloaded."""
    config = transformers.LlamaConfig(
        vocab_size=_BYTES,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        max_position_embeddings=sequence_length,
    )

    def tokenize(documents: Sequence[str]) -> torch.Tensor:
        return torch.frombuffer(bytearray("\n".join(documents).encode()), dtype=torch.uint8)

    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(_BYTES)}
    by_byte = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    by_byte.decoder = tokenizers.decoders.ByteFallback()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=by_byte)
    return LanguageModel(transformers.LlamaForCausalLM(config), tokenizer, tokenize)


def pretrained(name: str, sequence_length: int, **loading: Any) -> LanguageModel:
    """A causal language model from the hub or a folder: in float32, or as `load_model` is told."""
    transformers.logging.disable_progress_bar()
    module = load_causal(name, **loading) if loading else _in_float32(name)
    tokenizer = load_tokenizer(name)
    if sequence_length > (most := positions(module.config)):
        raise ConfigError(f"--sequence-length {sequence_length} exceeds the {most} of {name}")
    return LanguageModel(module, tokenizer, functools.partial(token_stream, tokenizer))


def is_plain_safetensors(name: str) -> bool:
    """Whether `load_model` would give all of it in floats."""
    config = _trainable_config(name)
    try:
        files.Files(files.locate(name))
    except files.NoSafetensorsError:
        return False
    return foreign.method_of(config) is None


def _trainable_config(name: str) -> Any:
    refusal = 'it is quantized, so only adapters can be trained: see "lora"'
    with _naming(name):
        if (Path(name) / files.PACKED_INDEX).exists():
            raise ValueError(refusal)
        # transformers would hand these to peft, which imports a module that they can name.
        if transformers.utils.find_adapter_config_file(name):
            raise ValueError("it holds adapters; name their base model, or a merged one")
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        empty_model.refuse_remote_attention(config, name)
        if foreign.method_of(config) in _NEVER_DECODED:
            raise ValueError(refusal)
    return config


def load_causal(name: str, **loading: Any) -> Any:
    return load_model(name, model_class=transformers.AutoModelForCausalLM, **loading)


def _in_float32(name: str) -> Any:
    """Unlike `load_model`, this also reads pytorch_model.bin: its tensors, and nothing else."""
    _trainable_config(name)
    with _naming(name):
        try:
            return transformers.AutoModelForCausalLM.from_pretrained(
                name,
                dtype=torch.float32,
                trust_remote_code=False,
                weights_only=True,
                use_kernels=False,  # on a GPU, the default would fetch code from the hub and run it
            )
        except pickle.UnpicklingError:
            raise ValueError("its weights are damaged, or a pickle that could run code") from None


def positions(config: Any) -> float:
    """The longest sequence that the model takes."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or math.inf


def load_tokenizer(name: str) -> Any:
    with _naming(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not tokenizer("text", add_special_tokens=False).input_ids:
        raise ConfigError(f"the model {name!r} comes without a tokenizer")
    return tokenizer


def chat_template(source: str) -> Any:
    """The text of a Jinja file, or the template of a model."""
    if Path(source).is_file():
        return read_text(Path(source))
    if source.endswith(".jinja") or not (template := load_tokenizer(source).chat_template):
        raise ConfigError(f"--chat-template {source} is no file, and no model with a template")
    return template


def checkpoint_activations(module: Any, reentrant: bool) -> None:
    """Keep only each layer's input, and run the layer again in the backward pass."""
    enable = getattr(module, "activation_checkpointing_enable", None)  # its name from 5.23
    try:
        (enable or module.gradient_checkpointing_enable)({"use_reentrant": reentrant})
    except ValueError as error:
        raise ConfigError(f"--gradient-checkpointing: {error}") from error


def sample(
    tokenizer: Any, documents: Sequence[str], config: Any, count: int, device: torch.device
) -> list[torch.Tensor]:
    """Batches for calibration, of about `count` tokens in all."""
    length = int(min(_SAMPLE_LENGTH, positions(config)))
    return [each.to(device) for each in spread(token_stream(tokenizer, documents), count, length)]


def spread(tokens: torch.Tensor, count: int, length: int) -> list[torch.Tensor]:
    """Batches of one sequence, about `count` tokens in all, from all over the text."""
    sequences = tokens.long().split(min(length, count))
    wanted = min(math.ceil(count / length), len(sequences))
    return [sequences[number * len(sequences) // wanted][None] for number in range(wanted)]


def printer(tokenizer: Any, skip_prompt: bool) -> Any:
    """For `generate`'s `streamer`."""
    return transformers.TextStreamer(tokenizer, skip_prompt, skip_special_tokens=True)


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot load the model {name!r}: {error}") from error


def blocks(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The transformer layers, innermost first: the units that FSDP gathers one at a time."""
    kinds = getattr(module, "_no_split_modules", None) or ()
    return [part for part in module.modules() if type(part).__name__ in kinds][::-1]


def next_token_loss(
    module: torch.nn.Module, tokens: torch.Tensor, labels: torch.Tensor | None = None
) -> torch.Tensor:
    labels = tokens if labels is None else labels
    loss: torch.Tensor = module(input_ids=tokens, labels=labels, use_cache=False).loss
    return loss
