"""The files of torch.distributed.checkpoint, one entry at a time.

DCP's own reader unpickles whatever it finds, and its writer wants all entries at once.
"""

import io
import itertools
import math
import pickle
import uuid
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint import metadata as md

from dsquant.checkpoint import torch_files
from dsquant.errors import CheckpointError, UnsupportedError

METADATA = ".metadata"
KeyPath = tuple[str | int, ...]  # an entry's place in the nested state dict

_COPY_BYTES = 2**22
_METADATA_CLASSES: tuple[Any, ...] = (
    md.Metadata,
    md.MetadataIndex,
    md.StorageMeta,
    md.BytesStorageMetadata,
    md.TensorStorageMetadata,
    md.ChunkStorageMetadata,
    md.TensorProperties,
    md._MEM_FORMAT_ENCODING,
    filesystem._StorageInfo,
    torch.Size,
    torch.serialization._get_layout,
)
_ALLOWED = {(cls.__module__, cls.__name__): cls for cls in _METADATA_CLASSES}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):  # the saved folder
            return PurePosixPath
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it holds a {module}.{name}, which could run code")
        return _ALLOWED[module, name]


class _Item(NamedTuple):
    """A chunk of a tensor, or a pickled value: bytes that torch.save wrote into a larger file."""

    address: md.MetadataIndex
    chunk: md.ChunkStorageMetadata | None
    file: str
    offset: int
    length: int


class Reader:
    """Checks at once that the files are long enough to hold every entry."""

    def __init__(self, folder: Path) -> None:
        self.folder, path = folder, folder / METADATA
        if not path.is_file():
            raise CheckpointError(f"{path} is missing, so the save did not finish")
        try:
            self.metadata: md.Metadata = _Unpickler(io.BytesIO(path.read_bytes())).load()
            self.entries = dict(self.metadata.state_dict_metadata)
            self.paths: dict[str, KeyPath] = dict(self.metadata.planner_data or {})
            places = dict(self.metadata.storage_data)
        except Exception as error:  # a damaged pickle can raise anything
            raise CheckpointError(f"cannot read {path}: {error}") from error
        self.items = {key: list(self._items(key, places)) for key in self.entries}
        self.files = {item.file for items in self.items.values() for item in items}
        sizes = {name: self._size(name) for name in self.files}
        for key, items in self.items.items():
            for item in items:
                if item.offset + item.length > sizes[item.file]:
                    raise CheckpointError(f"{folder / item.file} is truncated, and lacks {key}")

    def _items(self, key: str, places: dict[md.MetadataIndex, Any]) -> Iterator[_Item]:
        entry, where = self.entries[key], f"{key} in {self.folder / METADATA}"
        chunks: list[Any] = [None]
        if isinstance(entry, md.TensorStorageMetadata):
            chunks = [chunk for chunk in entry.chunks if math.prod(chunk.sizes)] or entry.chunks[:1]
            if (saved := sum(math.prod(chunk.sizes) for chunk in chunks)) != entry.size.numel():
                raise CheckpointError(f"{where} has {saved} of its {entry.size.numel()} elements")
        for chunk in chunks:
            index = md.MetadataIndex(key, chunk.offsets if chunk else None)
            if index not in places:
                raise CheckpointError(f"{where} is in no file")
            place = places[index]
            if getattr(place, "transform_descriptors", None):
                raise UnsupportedError(f"{where} is compressed, which is not converted")
            yield _Item(index, chunk, place.relative_path, place.offset, place.length)

    def _size(self, name: str) -> int:
        if Path(name).name != name or not (self.folder / name).is_file():
            raise CheckpointError(f"{self.folder / name} is missing")
        return (self.folder / name).stat().st_size

    def tensor_entry(self, key: str) -> md.TensorStorageMetadata:
        entry = self.entries.get(key)
        if not isinstance(entry, md.TensorStorageMetadata):
            raise CheckpointError(f"{self.folder} has no tensor {key}")
        return entry

    def read(self, key: str) -> Any:
        """A value, or a whole tensor."""
        entry = self.entries[key]
        if not isinstance(entry, md.TensorStorageMetadata):
            return self._load(self.items[key][0])
        items = self.items[key]
        if len(items) == 1:
            return self._load(items[0])
        whole = torch.empty(entry.size, dtype=entry.properties.dtype)
        for item in items:
            assert item.chunk is not None
            spans = zip(item.chunk.offsets, item.chunk.sizes, strict=True)
            whole[tuple(slice(start, start + size) for start, size in spans)] = self._load(item)
        return whole

    def _load(self, item: _Item) -> Any:
        name = f"{item.address.fqn} in {self.folder / item.file}"
        torch_files.require_undamaged(self.folder / item.file, item.offset, item.length)
        with (self.folder / item.file).open("rb") as file:
            view = filesystem._create_file_view(file, item.offset, item.length)
            value = torch_files.load(view, name)
        if item.chunk and not (torch.is_tensor(value) and value.shape == item.chunk.sizes):
            raise CheckpointError(f"{name} is not the tensor that {METADATA} describes")
        return value


class Writer:
    def __init__(self, folder: Path, source: Reader) -> None:
        self._folder, self._source = folder, source
        self._metadata = md.Metadata(
            {}, {}, {}, md.StorageMeta(save_id=str(uuid.uuid4())), source.metadata.version
        )

    def copy(self, key: str) -> None:
        """Copy an entry byte for byte, after verifying its CRCs."""
        entry, items = self._source.entries[key], self._source.items[key]
        if isinstance(entry, md.TensorStorageMetadata):
            chunks = [item.chunk for item in items if item.chunk]
            entry = md.TensorStorageMetadata(entry.properties, entry.size, chunks)
        self._describe(key, self._source.paths.get(key, (key,)), entry)
        for item in items:
            torch_files.require_undamaged(self._source.folder / item.file, item.offset, item.length)
            with (
                (self._source.folder / item.file).open("rb") as source,
                (self._folder / item.file).open("ab") as file,
            ):
                start = file.tell()
                source.seek(item.offset)
                for done in range(0, item.length, _COPY_BYTES):
                    file.write(source.read(min(_COPY_BYTES, item.length - done)))
                self._place(item.address, item.file, start, file.tell())

    def add(self, key: str, path: KeyPath, value: Any, pieces: int = 1) -> None:
        """A tensor is cut into `pieces` chunks along dimension 0, as ranks read whole chunks."""
        if not torch.is_tensor(value):
            self._describe(key, path, md.BytesStorageMetadata())
            self._append(md.MetadataIndex(key), value, 0)
            return
        parts = value.chunk(pieces) if value.numel() > 1 else (value,)
        starts = itertools.accumulate((len(part) for part in parts[:-1]), initial=0)
        chunks = []
        for number, (start, part) in enumerate(zip(starts, parts, strict=True)):
            offsets = torch.Size([start, *[0] * part.dim()][: part.dim()])
            chunks.append(md.ChunkStorageMetadata(offsets, part.shape))
            # For a view, torch.save would write the whole storage.
            whole = part.untyped_storage().nbytes() == part.nbytes
            self._append(md.MetadataIndex(key, offsets), part if whole else part.clone(), number)
        properties = md.TensorProperties(value.dtype)
        self._describe(key, path, md.TensorStorageMetadata(properties, value.shape, chunks))

    def finish(self) -> None:
        (self._folder / METADATA).write_bytes(pickle.dumps(self._metadata))

    def _append(self, index: md.MetadataIndex, value: Any, number: int) -> None:
        name = f"__{number}_0.distcp"
        with (self._folder / name).open("ab") as file:
            start = file.tell()
            torch_files.save(value, file)
            self._place(index, name, start, file.tell())

    def _describe(self, key: str, path: KeyPath, entry: md.STORAGE_TYPES) -> None:
        self._metadata.state_dict_metadata[key] = entry
        self._metadata.planner_data[key] = path

    def _place(self, index: md.MetadataIndex, file: str, start: int, stop: int) -> None:
        self._metadata.storage_data[index] = filesystem._StorageInfo(file, start, stop - start)
