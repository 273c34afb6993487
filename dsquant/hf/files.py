"""A model's safetensors files, in a folder or on the hub, read one tensor at a time."""

import json
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import pydantic
import safetensors
import torch

from dsquant.config import parse
from dsquant.errors import CheckpointError, ConfigError

VERSION = 1
METHOD = "dsquant"  # as a config's quant_method, and as a key of a file's metadata
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
# Under its own name, or transformers would open the folder and make up the packed weights.
PACKED_INDEX = "dsquant.index.json"
CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}


class NoSafetensorsError(CheckpointError):
    pass


class Saved(pydantic.BaseModel):
    """What `save_model` adds to an index, and `save_pretrained` to each file's metadata."""

    version: int
    crc32: dict[str, int]  # of each tensor
    packed: dict[str, Any]  # each quantized weight's packing; it is flat, or in `weight.part`s


class Index(pydantic.BaseModel):
    metadata: dict[str, Any] = {}
    weight_map: dict[str, str]
    dsquant: Saved | None = None


def checksum(tensor: torch.Tensor, so_far: int = 0) -> int:
    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
    return zlib.crc32(data.numpy().data, so_far)


def read_index(path: Path) -> Index:
    try:
        fields = json.loads(path.read_text(encoding="utf-8"))
        if fields.get("dsquant") and fields["dsquant"]["version"] > VERSION:
            raise CheckpointError(f"{path} is of a newer format. Upgrade dsquant.")
        index = parse(Index, fields, "its fields are wrong")
    except CheckpointError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"cannot read {path}: {str(error)[:300]}") from error
    for name in set(index.weight_map.values()):
        if Path(name).name != name:
            raise CheckpointError(f"{path} names {name!r}, which is outside its folder")
    return index


def described_in(path: Path) -> Saved | None:
    """What `save_pretrained` of a quantized model has noted in one of its files."""
    if path.suffix != ".safetensors" or not (text := (_open(path).metadata() or {}).get(METHOD)):
        return None
    try:
        saved = Saved.model_validate_json(text)
    except ValueError as error:
        raise CheckpointError(f"cannot read the metadata of {path}: {error}") from error
    if saved.version > VERSION:
        raise CheckpointError(f"{path} is of a newer format. Upgrade dsquant.")
    return saved


def locate(
    name: str | os.PathLike[str],
    revision: str | None = None,
    also: Sequence[str] = (),
    subfolder: str = "",
    **hub: Any,
) -> Path:
    """The folder itself, or in the hub's cache the config, the safetensors files and `also`."""
    if Path(name).is_dir():
        return Path(name, subfolder)
    if not isinstance(name, str) or name.startswith((".", os.sep)) or Path(name).exists():
        raise ConfigError(f"cannot load the model {os.fspath(name)!r}: it is not a folder")

    def download(files: list[str], revision: str | None) -> Path:
        hub.update(revision=revision, allow_patterns=[f"{Path(subfolder, f)}" for f in files])
        try:
            return Path(huggingface_hub.snapshot_download(name, **hub))
        except Exception as error:  # the hub's errors have no common base
            raise ConfigError(
                f"cannot load the model {name!r}: it is not a folder, and the hub says: {error}"
            ) from error

    root = download([CONFIG, GENERATION_CONFIG, SINGLE_FILE, INDEX, PACKED_INDEX, *also], revision)
    if (listing := _listing(root / subfolder)).name != SINGLE_FILE:
        download(sorted(set(read_index(listing).weight_map.values())), root.name)
    return root / subfolder


def _listing(folder: Path) -> Path:
    found = [
        path for name in (PACKED_INDEX, SINGLE_FILE, INDEX) if (path := folder / name).exists()
    ]
    if not found:
        raise NoSafetensorsError(
            f"{folder} has no {SINGLE_FILE} and no {INDEX}. Only safetensors are loaded, because "
            "a pickle, such as pytorch_model.bin, can run code."
        )
    if found[0].name == PACKED_INDEX and found[1:]:
        raise CheckpointError(f"{folder} holds two models, {found[0].name} and {found[1].name}")
    return found[0]


class Files:
    """Opening checks every header, so a missing or short file shows before any work is done."""

    def __init__(self, folder: Path) -> None:
        self.folder, listing = folder, _listing(folder)
        index = None if listing.name == SINGLE_FILE else read_index(listing)
        self._file_of = dict(index.weight_map) if index else {}
        self._handles = {
            name: _open(folder / name)
            for name in sorted({*self._file_of.values()} or {SINGLE_FILE})
        }
        self.saved = (index and index.dsquant) or described_in(folder / min(self._handles))
        held = {name: set(handle.keys()) for name, handle in self._handles.items()}
        for key, name in self._file_of.items():
            if key not in held[name]:
                raise CheckpointError(f"{folder / name} lacks {key}, which {listing.name} lists")
        for name, keys in held.items():
            self._file_of |= dict.fromkeys(sorted(keys - self._file_of.keys()), name)
        self.headers = {key: self._header(key) for key in self._file_of}  # on the meta device

    def read(self, key: str) -> torch.Tensor:
        name = self._file_of[key]
        try:
            tensor: torch.Tensor = self._handles[name].get_tensor(key)
        except (OSError, safetensors.SafetensorError) as error:
            raise CheckpointError(
                f"cannot read {key} from {self.folder / name}: {error}"
            ) from error
        if self.saved and checksum(tensor) != self.saved.crc32.get(key):
            raise CheckpointError(f"{key} in {self.folder / name} has changed since it was saved")
        return tensor

    def _header(self, key: str) -> torch.Tensor:
        entry = self._handles[self._file_of[key]].get_slice(key)
        if entry.get_dtype() not in _DTYPES:
            raise CheckpointError(f"{key} in {self.folder} has the dtype {entry.get_dtype()}")
        return torch.empty(entry.get_shape(), dtype=_DTYPES[entry.get_dtype()], device="meta")


def _open(path: Path) -> Any:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing")
    try:  # A mapping of the file would count as this process's memory.
        return safetensors.safe_open(path, "pt", backend="pread")
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"{path} is {_damage(path)}: {error}") from error


def _damage(path: Path) -> str:
    """safetensors says that a file is short, but not of what."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, size, 10**8)))
        header.pop("__metadata__", None)
        ends = {key: 8 + length + entry["data_offsets"][1] for key, entry in header.items()}
        first = min((key for key in ends if ends[key] > size), key=ends.__getitem__)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return "not a whole safetensors file"
    return f"cut short in {first}, at {size} of {max(ends.values())} bytes"
