"""Tokenizing documents into one stream, in memory proportional to the number of tokens.

A tokenizer call takes about 170 bytes per character. So a long document is tokenized in overlapping
windows, which are joined where both give the same tokens. The result equals that of a single call.
"""

import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

_DOCUMENTS_PER_CALL = 1000
_WINDOW = 2**18  # characters in one call
_OVERLAP = 4096  # the cut may change the tokens in its outer quarters; the middle must agree


def token_stream(tokenizer: Any, documents: Sequence[str]) -> torch.Tensor:
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    tokens = array.array("i")
    for batch in _batches(documents):
        if len(batch[0]) > _WINDOW and tokenizer.is_fast:  # the others give no offsets
            for ids in _in_windows(tokenizer, batch[0]):
                tokens.extend(ids)
            tokens.extend(end)
        else:
            for ids in tokenizer(batch, verbose=False).input_ids:
                tokens.extend(ids + end)
    return torch.from_numpy(np.frombuffer(tokens, dtype=np.int32))


def _batches(documents: Sequence[str]) -> Iterator[list[str]]:
    """Each fits a window, or is a single document."""
    batch: list[str] = []
    size = 0
    for document in documents:
        if batch and (size + len(document) > _WINDOW or len(batch) == _DOCUMENTS_PER_CALL):
            yield batch
            batch, size = [], 0
        batch.append(document)
        size += len(document)
    if batch:
        yield batch


class _Window:
    """The tokens of text[start:stop], with their offsets in the whole text."""

    def __init__(self, tokenizer: Any, text: str, start: int, stop: int) -> None:
        self.start, self.stop = start, stop
        self._encoding = tokenizer(text[start:stop], verbose=False).encodings[0]
        self.ids: list[int] = self._encoding.ids
        # Special tokens that the tokenizer adds lie at `start`, and so outside every seam.
        self.offsets = start + np.array([first for first, _ in self._encoding.offsets], np.int64)

    def between(self, low: int, high: int) -> list[int]:
        """The indices of the tokens that begin there."""
        return np.flatnonzero((low <= self.offsets) & (self.offsets < high)).tolist()

    def tokens(self, indices: list[int]) -> list[tuple[int, int]]:
        return [(self.ids[index], self.offsets[index]) for index in indices]

    def is_one_word(self, indices: list[int]) -> bool:
        first, last = map(self._encoding.token_to_word, (indices[0], indices[-1]))
        return bool(first == last)


def _in_windows(tokenizer: Any, text: str) -> Iterator[list[int]]:
    # BPE merges locally, so windows can be joined inside a word. Other models score whole words.
    joins_in_words = type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
    left, done = _Window(tokenizer, text, 0, _WINDOW), 0
    while left.stop < len(text):
        seam = left.stop - _OVERLAP * 3 // 4, left.stop - _OVERLAP // 4
        # Start at a token boundary, or the windows would split a repeated character differently.
        before = left.between(left.stop - 2 * _OVERLAP, left.stop - _OVERLAP + 1)
        start = int(left.offsets[before[-1]]) if before else left.stop - _OVERLAP
        right = _Window(tokenizer, text, start, start + _WINDOW)
        ours, theirs = left.between(*seam), right.between(*seam)
        if (
            len(ours) > 1
            and left.tokens(ours) == right.tokens(theirs)
            and (joins_in_words or not (left.is_one_word(ours) or right.is_one_word(theirs)))
        ):
            yield left.ids[done : ours[0]]
            left, done = right, theirs[0]
        else:  # a very long word lies across the seam
            left = _Window(tokenizer, text, left.start, 2 * left.stop - left.start)
    yield left.ids[done:]
