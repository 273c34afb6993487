"""Making sure that a checkpoint's files are whole."""

import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

MANIFEST = "recipe.json"


def sizes(folder: Path) -> dict[str, int]:
    files = [file for file in sorted(folder.rglob("*")) if file.is_file()]
    return {str(file.relative_to(folder)): file.stat().st_size for file in files}


def wrong_size(folder: Path, saved: Mapping[str, int]) -> str | None:
    """What is wrong with the first file that lacks its saved size."""
    for name, size in saved.items():
        file = folder / name
        if not file.is_file() or file.stat().st_size != size:
            found = f"has {file.stat().st_size} bytes" if file.is_file() else "is missing"
            return f"{file} {found}, and was saved with {size} bytes"
    return None


def crc32(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            value = zlib.crc32(chunk, value)
    return value


def is_cut_short(path: Path) -> bool:
    """For a file of torch.save, which is a zip archive unless it is in the legacy format."""
    with path.open("rb") as file:
        return b"PK".startswith(file.read(2)) and not zipfile.is_zipfile(file)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
