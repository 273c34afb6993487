"""recipe.json: what `dsquant train` records in a checkpoint about the run and the other files."""

import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import pydantic

from dsquant import config
from dsquant.errors import CheckpointError, ConfigError, UnsupportedError

NAME = "recipe.json"
VERSION = 1


class Manifest(pydantic.BaseModel):
    version: int
    step: int
    engine: str
    settings: dict[str, Any]  # those that a resumed run must keep
    files: dict[str, int]  # sizes in bytes
    crc32: dict[str, int]
    shapes: dict[str, list[int]]  # of the model's parameters

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / NAME
        try:
            fields = json.loads(path.read_text(encoding="utf-8"))
            if fields["version"] > VERSION:
                raise UnsupportedError(f"{path} is of a newer format. Upgrade dsquant.")
            return config.parse(cls, fields, f"cannot read {path}")
        except ConfigError as error:
            raise CheckpointError(str(error)) from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise CheckpointError(f"cannot read {path}: {error}") from error

    def write(self, folder: Path) -> None:
        (folder / NAME).write_text(self.model_dump_json(indent=2), encoding="utf-8")

    def require_sizes(self, folder: Path, names: Iterable[str]) -> None:
        for name in names:
            file, size = folder / name, self.files[name]
            if not file.is_file() or file.stat().st_size != size:
                found = f"has {file.stat().st_size} bytes" if file.is_file() else "is missing"
                raise CheckpointError(f"{file} {found}, and was saved with {size} bytes")

    def require_checksums(self, folder: Path, found: Mapping[str, int]) -> None:
        for name, crc32 in found.items():
            if crc32 != self.crc32.get(name):
                raise CheckpointError(f"{folder / name} has changed since it was saved")


def sizes(folder: Path) -> dict[str, int]:
    files = [file for file in sorted(folder.rglob("*")) if file.is_file()]
    return {str(file.relative_to(folder)): file.stat().st_size for file in files}


def checksums(folder: Path, names: Iterable[str]) -> dict[str, int]:
    found = dict.fromkeys(names, 0)
    for name in found:
        with (folder / name).open("rb") as file:
            while chunk := file.read(2**22):
                found[name] = zlib.crc32(chunk, found[name])
    return found
