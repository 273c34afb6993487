"""Verifying the CRCs in the files of torch.save, which torch.load never checks."""

import io
import os
import zipfile
from pathlib import Path
from typing import Any

_CHUNK_BYTES = 2**22
_LEGACY_START = b"\x80"  # torch.save's legacy format is a series of pickles, without checksums


def damage_in(
    path: Path, start: int = 0, length: int | None = None, *, tensors: bool = True
) -> str | None:
    """What is wrong with the file, or None if it is undamaged.

    `start` and `length` select one archive among several, as in a file of DCP. Without `tensors`
    only the pickle is checked. Memory is bounded, and nothing is unpickled.
    """
    try:
        with path.open("rb") as file:
            window = _Window(file, start, path.stat().st_size - start if length is None else length)
            if window.read(1) != _LEGACY_START:
                _read_records(window, tensors)
    except OSError as error:
        return f"{path} cannot be read: {error.strerror or error}"
    except Exception as error:  # a damaged directory can make zipfile raise anything
        return f"{path} is truncated or damaged ({error})"
    return None


def _read_records(file: Any, tensors: bool) -> None:
    with zipfile.ZipFile(file) as archive:
        records = archive.infolist()
        if not any(record.CRC for record in records):  # saved under set_crc32_options(False)
            return
        for record in records:
            if tensors or record.filename.endswith(".pkl"):
                with archive.open(record) as content:
                    while content.read(_CHUNK_BYTES):  # the last read compares the CRC
                        pass


class _Window(io.RawIOBase):
    """A range of a file's bytes as a file of its own. DCP's view cannot seek as zipfile does."""

    def __init__(self, file: io.BufferedReader, start: int, length: int) -> None:
        self._file, self._start, self._length, self._position = file, start, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._length)[whence] + offset)
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._length - self._position)
        self._file.seek(self._start + self._position)
        data = self._file.read(left if size < 0 else min(size, left))
        self._position += len(data)
        return data
