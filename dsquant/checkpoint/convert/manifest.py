"""The training recipe's list of a checkpoint's files, which must follow the conversion.

The old list is checked first, or the new one would vouch for what was already damaged.
"""

import json
from pathlib import Path
from typing import Any

from dsquant.checkpoint import integrity
from dsquant.errors import CheckpointError

NAME = integrity.MANIFEST


def read(folder: Path) -> dict[str, Any] | None:
    path = folder / NAME
    if not path.exists():
        return None
    try:
        listing: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
        sizes, _ = dict(listing["files"]), dict(listing["crc32"])
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"cannot read {path}: {error!r}") from error
    if problem := integrity.wrong_size(folder, sizes):
        raise CheckpointError(problem)
    return listing


def check_contents(folder: Path, listing: dict[str, Any]) -> None:
    for name in listing["files"]:
        if integrity.crc32(folder / name) != listing["crc32"].get(name):
            raise CheckpointError(f"{folder / name} has changed since it was saved")


def write(folder: Path, listing: dict[str, Any]) -> None:
    sizes = integrity.sizes(folder)
    crc32 = {name: integrity.crc32(folder / name) for name in sizes}
    text = json.dumps({**listing, "files": sizes, "crc32": crc32}, indent=2)
    (folder / NAME).write_text(text, encoding="utf-8")
