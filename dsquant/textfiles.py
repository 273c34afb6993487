"""Reading a user's text file, however it was saved."""

import codecs
from pathlib import Path

from dsquant.errors import ConfigError

# UTF-32's marks begin as UTF-16's do, so they come first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "UTF-32"),
    (codecs.BOM_UTF32_BE, "UTF-32"),
    (codecs.BOM_UTF16_LE, "UTF-16"),
    (codecs.BOM_UTF16_BE, "UTF-16"),
)


def read_text(path: Path) -> str:
    return decode(read_bytes(path), str(path))


def read_bytes(path: Path, most: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(most)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error


def decode(raw: bytes, where: str) -> str:
    """UTF-8, or what a byte-order mark says. Every line ends in a plain newline."""
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "UTF-8")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = _plain(raw[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise ConfigError(
            f"{where}, line {line}: this is not {encoding}; save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise ConfigError(f"{where} holds zero bytes, so it is not UTF-8 text; save it as UTF-8")
    return _plain(text)


def _plain(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
