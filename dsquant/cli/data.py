"""Text to batches of tokens, in an order that depends on the seed and the position alone."""

import hashlib
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from dsquant.errors import ConfigError
from dsquant.kernels.noise import digest
from dsquant.utils.text import read_text

_JSON = (".jsonl", ".ndjson", ".json")
_GAP = re.compile(r"[\s\ufeff]*")  # files that were joined may each start with a byte-order mark
_HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT = 256  # sequences


def python_documentation() -> list[str]:
    """The language reference that ships with Python, for `help()`."""
    from pydoc_data.topics import topics

    # Topics repeat one another's paragraphs, which would put training text in the held-out part.
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    return ["\n\n".join(dict.fromkeys(paragraphs))]


def read_documents(path: Path, field: str) -> list[str]:
    """A text file is one document. JSON holds one under `field` in each object."""
    text = read_text(path)
    if not text or text.isspace():
        raise ConfigError(f"{path} is empty")
    if path.suffix.lower() not in _JSON:
        if field != "text":
            warnings.warn(
                f"--field has no effect: {path} is read as plain text, since its name ends in none "
                f"of {', '.join(_JSON)}",
                stacklevel=2,
            )
        return [text]
    try:
        documents = [_document(record, field, f"{path}, line {n}") for n, record in _records(text)]
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    if not any(documents):
        raise ConfigError(f"{path} has no text under {field!r}")
    return documents


def _records(text: str) -> Iterator[tuple[int, Any]]:
    """The values of JSON Lines or of one array, each with the line on which it begins."""

    def after_gap(position: int) -> int:
        return _GAP.match(text, position).end()  # type: ignore[union-attr]

    decoder, line, counted = json.JSONDecoder(), 1, 0
    start = after_gap(0)
    if in_array := text.startswith("[", start):
        start = after_gap(start + 1)
    while start < len(text) and not (in_array and text[start] == "]"):
        line, counted = line + text.count("\n", counted, start), start
        try:
            record, stop = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:  # report where the record starts
            raise json.JSONDecodeError(getattr(error, "msg", str(error)), text, start) from None
        yield line, record
        start = after_gap(stop)
        if in_array and text.startswith(",", start):
            start = after_gap(start + 1)
    if in_array and start == len(text):
        raise json.JSONDecodeError("the array is cut short", text, counted)
    if in_array and (rest := after_gap(start + 1)) < len(text):
        raise json.JSONDecodeError("there is more after the array", text, rest)


def _document(record: Any, field: str, where: str) -> str:
    if not isinstance(record, dict):
        raise ConfigError(f"{where}: should be an object with {field!r}, not {record!r:.60}")
    if field not in record:
        raise ConfigError(f"{where}: no field {field!r} among {list(record)!s:.200}; see --field")
    document = record[field]
    if not isinstance(document, str):
        raise ConfigError(f"{where}: {field!r} should be text, not {document!r:.60}")
    try:
        document.encode()
    except UnicodeEncodeError:
        raise ConfigError(f"{where}: {field!r} holds half of a surrogate pair") from None
    return document


class Corpus:
    """Sequences of equal length. The last twentieth is held out."""

    def __init__(self, tokens: torch.Tensor, sequence_length: int, seed: int) -> None:
        count = len(tokens) // sequence_length
        if count < 2:
            raise ConfigError(
                f"the data has {len(tokens)} tokens, and training and held-out text need "
                f"{2 * sequence_length}. Give more, or a smaller --sequence-length."
            )
        sequences = tokens[: count * sequence_length].view(count, sequence_length)
        held_out = min(max(int(count * _HELD_OUT_SHARE), 1), _MOST_HELD_OUT)
        self._training, self.held_out = sequences[:-held_out], sequences[-held_out:].long()
        self.fingerprint = hashlib.sha256(sequences.numpy().data).hexdigest()[:16]
        self._seed, self._epoch, self._order = seed, -1, torch.empty(0)

    def batch(self, position: int, size: int) -> torch.Tensor:
        """`size` sequences from `position` on, in an endless stream of shuffled epochs."""
        return torch.stack([self._sequence(position + row) for row in range(size)]).long()

    def _sequence(self, position: int) -> torch.Tensor:
        epoch, index = divmod(position, len(self._training))
        if epoch != self._epoch:
            generator = torch.Generator().manual_seed(digest(self._seed, epoch))
            self._epoch = epoch
            self._order = torch.randperm(len(self._training), generator=generator)
        return self._training[self._order[index]]
