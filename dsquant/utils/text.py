"""Reading a user's text file, however it was saved."""

import io
import json
from pathlib import Path

from dsquant.errors import ConfigError


def read_text(path: Path) -> str:
    return decode(read_bytes(path), str(path))


def read_bytes(path: Path, most: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(most)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error


def decode(raw: bytes, where: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32 as json.loads does, with universal newlines."""
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{where}, line {line}: this is not {error.encoding.upper()}; save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise ConfigError(f"{where} holds zero bytes, so it is not text")
    return text
