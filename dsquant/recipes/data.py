"""Text to batches of tokens, in an order that depends on the seed and the position alone."""

import hashlib
import json
from pathlib import Path

import torch

from dsquant.errors import ConfigError
from dsquant.kernels.noise import digest
from dsquant.textfiles import read_text

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT = 256  # sequences


def python_documentation() -> list[str]:
    """The language reference that ships with Python, for `help()`."""
    from pydoc_data.topics import topics

    # Topics repeat one another's paragraphs, which would put training text in the held-out part.
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    return ["\n\n".join(dict.fromkeys(paragraphs))]


def read_documents(path: Path, field: str) -> list[str]:
    """A text file is one document. A JSON Lines file has one under `field` on each line."""
    text = read_text(path)
    if not text.strip():
        raise ConfigError(f"{path} is empty")
    if path.suffix.lower() not in _JSON_LINES:
        return [text]
    documents = []
    for number, line in enumerate(text.split("\n"), 1):
        line = line.removeprefix("\ufeff")  # where files with a byte-order mark were joined
        if line.strip():
            documents.append(_document(line, field, f"{path}, line {number}"))
    if not any(documents):
        raise ConfigError(f"{path} has no text under {field!r}")
    return documents


def _document(line: str, field: str, where: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{where}: each line must be one JSON object ({error})") from None
    if not isinstance(record, dict):
        raise ConfigError(f"{where}: each line must be one JSON object")
    if field not in record:
        raise ConfigError(f"{where}: no field {field!r} among {list(record)}; see --field")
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
