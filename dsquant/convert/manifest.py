"""The training recipe's list of a checkpoint's files, which must follow the conversion.

The old list is checked first, or the new one would vouch for what was already damaged.
"""

import json
import zlib
from pathlib import Path
from typing import Any

from dsquant.errors import CheckpointError

NAME = "recipe.json"


def read(folder: Path) -> dict[str, Any] | None:
    path = folder / NAME
    if not path.exists():
        return None
    try:
        listing: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
        sizes, _ = dict(listing["files"]), dict(listing["crc32"])
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"cannot read {path}: {error!r}") from error
    for name, size in sizes.items():
        file = folder / name
        if not file.is_file() or file.stat().st_size != size:
            found = f"has {file.stat().st_size} bytes" if file.is_file() else "is missing"
            raise CheckpointError(f"{file} {found}, and was saved with {size} bytes")
    return listing


def check_contents(folder: Path, listing: dict[str, Any]) -> None:
    for name in listing["files"]:
        if _checksum(folder / name) != listing["crc32"].get(name):
            raise CheckpointError(f"{folder / name} has changed since it was saved")


def write(folder: Path, listing: dict[str, Any]) -> None:
    files = {str(f.relative_to(folder)): f for f in sorted(folder.rglob("*")) if f.is_file()}
    sizes = {name: file.stat().st_size for name, file in files.items()}
    checksums = {name: _checksum(file) for name, file in files.items()}
    text = json.dumps({**listing, "files": sizes, "crc32": checksums}, indent=2)
    (folder / NAME).write_text(text, encoding="utf-8")


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            value = zlib.crc32(chunk, value)
    return value
