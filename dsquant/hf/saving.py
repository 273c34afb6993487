"""`save_model`. Tensor files get new names, and renaming the index makes them the model."""

import contextlib
import copy
import fcntl
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import safetensors.torch
import torch
import transformers

from dsquant.errors import CheckpointError, ConfigError, UnsupportedError
from dsquant.hf import empty_model, files, fp_quant, model_tensors
from dsquant.tensors import QuantizedWeight
from dsquant.utils.files import atomically, sync, write_text
from dsquant.utils.locking import locked
from dsquant.weights.flat_parameter import layout_of

Tensors = dict[str, torch.Tensor]
Named = Iterable[tuple[str, torch.Tensor]]

_SHARD_BYTES = 2**31  # at most this much is held for writing
_SHARD = re.compile(r"weights-(\d+)-\d+\.safetensors")
_MODELS = (files.PACKED_INDEX, files.INDEX, files.SINGLE_FILE, "pytorch_model.bin")


def save_model(model: Any, folder: str | os.PathLike[str]) -> None:
    """Write a transformers model, quantized or not, for `load_model`.

    An earlier save of the same model is replaced at one stroke, so a save that fails or is killed
    leaves it whole. Other files in the folder, such as a tokenizer's, stay.
    """
    if not isinstance(model, transformers.PreTrainedModel):
        raise UnsupportedError(
            f"save_model takes a transformers model, not a {type(model).__name__}. Save adapters "
            "with save_pretrained, and any other module with torch.save(model.state_dict(), ...)."
        )
    folder, config = Path(folder), saved_config(model, model.dtype)
    fp_quant.describe(model, config)
    tensors, packed = _plain_tensors(model)
    _require_loadable(model, config)
    texts = config_texts(model, config)
    index = folder / (files.PACKED_INDEX if packed else files.INDEX)
    with naming_failures(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            _require_replaceable(index, texts[files.CONFIG])
            write_files(index, tensors.items(), texts, packed)


def saved_config(model: Any, dtype: torch.dtype) -> Any:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__.removeprefix("FSDP")], dtype
    empty_model.forget_our_quantization(config)
    return config


def config_texts(model: Any, config: Any) -> dict[str, str]:
    texts = {files.CONFIG: config.to_json_string()}
    if model.can_generate():
        texts[files.GENERATION_CONFIG] = model.generation_config.to_json_string()
    return texts


def models_in(folder: Path) -> list[Path]:
    return [folder / name for name in _MODELS if (folder / name).exists()]


@contextlib.contextmanager
def claimed(output: Path) -> Iterator[None]:
    """Lock the output before the slow work starts. After a failure, remove new, empty folders."""
    new = [folder for folder in (output, *output.parents) if not folder.exists()]
    try:
        with locked(output):
            if models_in(output):
                raise ConfigError(f"{output} holds a model already. Name a new folder.")
            yield
    finally:
        with contextlib.suppress(OSError):
            for folder in new:
                folder.rmdir()


@contextlib.contextmanager
def naming_failures(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_bare = type(error) is Exception  # as tokenizers raises
        if is_bare or isinstance(error, OSError | safetensors.SafetensorError):
            raise CheckpointError(f"cannot write {folder}: {error}") from error
        raise


def _plain_tensors(model: Any) -> tuple[Tensors, dict[str, Any]]:
    """With each packed weight in its parts, and the packings of those."""
    tensors: Tensors = {}
    packed = {}
    for name, tensor in model_tensors.to_be_saved(model):
        if isinstance(tensor, QuantizedWeight):
            packed[name] = tensor.packing.to_dict()
            tensors |= {f"{name}.{part}": value for part, value in tensor.parts.items()}
        else:
            tensors[name] = tensor
    return tensors, packed


def _require_loadable(model: Any, config: Any) -> None:
    """Say so now, and not when the only copy turns out to be of no use."""

    def refuse(difference: str, cure: str) -> NoReturn:
        raise UnsupportedError(
            f"the model differs from what its config builds, in {difference}, so it could not be "
            f"loaded again. {cure}"
        )

    ours, empty = (
        model.state_dict(keep_vars=True),
        empty_model.build(config, model.dtype, type(model)),
    )
    if strange := sorted(ours.keys() ^ fp_quant.state_keys(empty)):
        refuse(strange[0], "Adapters must be unloaded or merged first.")
    rebuilt = empty.state_dict(keep_vars=True)
    for first, *others in model_tensors.slots(model):
        layout = layout_of(ours[first])
        if (layout.packing.shape if layout else ours[first].shape) != rebuilt[first].shape:
            refuse(f"the shape of {first}", "Give model.config the new size.")
        for name in others:
            if rebuilt[name] is not rebuilt[first]:
                refuse(f"tying {name} to {first}", "Set tie_word_embeddings, or untie them.")


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Ranks that all save take turns, where the file system has locks."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _require_replaceable(index: Path, config: str) -> None:
    """Config and index are two files, so only one of them can change at a stroke."""

    def settings(text: str) -> Any:
        return json.loads(text) | {"transformers_version": None}

    if found := models_in(index.parent):
        with contextlib.suppress(CheckpointError, FileNotFoundError, ValueError, TypeError):
            ours = found == [index] and files.read_index(index).dsquant
            if ours and settings(index.with_name(files.CONFIG).read_text()) == settings(config):
                return
        raise ConfigError(f"{index.parent} holds another model. Name a new folder.")


def write_files(
    index: Path, tensors: Named, texts: dict[str, str], packed: dict[str, Any] | None = None
) -> None:
    """Without `packed`, the index has no part of ours: its names are not the model's own."""
    folder, file_of, crc32, size = index.parent, dict[str, str](), dict[str, int](), 0
    old = {file: match for file in folder.iterdir() if (match := _SHARD.fullmatch(file.name))}
    save = 1 + max((int(match[1]) for match in old.values()), default=0)
    with atomically(index) as new_index, contextlib.ExitStack() as undo:
        for number, shard in enumerate(_shards(tensors), 1):
            path = folder / f"weights-{save}-{number:05}.safetensors"
            undo.callback(path.unlink, missing_ok=True)
            path.touch()
            mode = path.stat().st_mode
            safetensors.torch.save_file(shard, path, {"format": "pt"})
            path.chmod(mode)  # safetensors leaves a file that only its owner can read
            sync(path)
            file_of |= dict.fromkeys(shard, path.name)
            size += sum(tensor.nbytes for tensor in shard.values())
            if packed is not None:
                crc32 |= {name: files.checksum(tensor) for name, tensor in shard.items()}
        listing = files.Index(metadata={"total_size": size}, weight_map=file_of)
        if packed is not None:
            listing.dsquant = files.Saved(version=files.VERSION, crc32=crc32, packed=packed)
        new_index.write_text(listing.model_dump_json(indent=1), encoding="utf-8")
        for name, text in texts.items():
            write_text(folder / name, text)
        undo.pop_all()  # from here on, an interrupt must not take away what the index may name
    for file in old:
        file.unlink()


def _shards(tensors: Named) -> Iterator[Tensors]:
    """One dict, which is emptied between shards."""
    shard, room = Tensors(), _SHARD_BYTES
    for name, tensor in tensors:
        if shard and tensor.nbytes > room:
            yield shard
            shard.clear()
            room = _SHARD_BYTES
        shard[name] = _own_memory(tensor)
        room -= tensor.nbytes
    yield shard


def _own_memory(tensor: torch.Tensor) -> torch.Tensor:
    """safetensors refuses tensors that are strided or that overlap."""
    tensor = tensor.cpu().contiguous()
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()
