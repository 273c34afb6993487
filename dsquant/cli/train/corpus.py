"""Batches of tokens, in an order that depends on the seed and the position alone."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from dsquant.errors import ConfigError
from dsquant.hf import chat
from dsquant.kernels.noise import digest

_HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT = 256  # sequences


class Batch(NamedTuple):
    tokens: torch.Tensor
    labels: torch.Tensor

    @property
    def predictions(self) -> int:
        """How many tokens its loss is the mean of."""
        return int((self.labels[:, 1:] != chat.IGNORED).sum())


class Corpus:
    """Rows that are each one sequence for the model. The last twentieth is held out."""

    fingerprint: str

    def __init__(self, rows: int, seed: int) -> None:
        self._training = rows - min(max(int(rows * _HELD_OUT_SHARE), 1), _MOST_HELD_OUT)
        self._rows, self._seed, self._epoch, self._order = rows, seed, -1, torch.empty(0)

    def _batch_of(self, rows: Sequence[int]) -> Batch:
        raise NotImplementedError

    def _predictions_in(self, row: int) -> int:
        raise NotImplementedError

    def batch(self, position: int, size: int) -> Batch:
        """`size` rows from `position` on, in an endless stream of shuffled epochs."""
        return self._batch_of([self._row(position + row) for row in range(size)])

    def predictions(self, position: int, size: int) -> int:
        """Those of `batch(position, size)`, without building it."""
        return sum(self._predictions_in(self._row(position + row)) for row in range(size))

    def held_out(self, size: int) -> list[Batch]:
        rows = range(self._training, self._rows)
        return [self._batch_of(rows[first : first + size]) for first in range(0, len(rows), size)]

    def tokens_before(self, position: int) -> int:
        raise NotImplementedError

    def _shuffled(self, epoch: int) -> torch.Tensor:
        if epoch != self._epoch:
            generator = torch.Generator().manual_seed(digest(self._seed, epoch))
            self._epoch, self._order = epoch, torch.randperm(self._training, generator=generator)
        return self._order

    def _row(self, position: int) -> int:
        epoch, index = divmod(position, self._training)
        return int(self._shuffled(epoch)[index])


class Text(Corpus):
    """One stream of tokens, cut into rows of equal length."""

    def __init__(self, tokens: torch.Tensor, sequence_length: int, seed: int) -> None:
        count = len(tokens) // sequence_length
        if count < 2:
            raise ConfigError(
                f"the data has {len(tokens)} tokens, and training and held-out text need "
                f"{2 * sequence_length}. Give more, or a smaller --sequence-length."
            )
        super().__init__(count, seed)
        self._sequences = tokens[: count * sequence_length].view(count, sequence_length)
        self.fingerprint = hashlib.sha256(self._sequences.numpy().data).hexdigest()[:16]

    def _batch_of(self, rows: Sequence[int]) -> Batch:
        tokens = self._sequences[list(rows)].long()
        return Batch(tokens, tokens)

    def _predictions_in(self, row: int) -> int:
        return self._sequences.shape[1] - 1

    def tokens_before(self, position: int) -> int:
        return position * self._sequences.shape[1]


class Chats(Corpus):
    """A row for each conversation, so that none can attend to another in any kind of model.

    Padding comes last and has no labels, so in a causal model it needs no mask.
    """

    def __init__(
        self,
        template: chat.Template,
        chats: Sequence[chat.Conversation],
        sequence_length: int,
        seed: int,
    ) -> None:
        whole = [example for each in chats for example in template.examples(each)]
        cut = (chat.Example(*(part[:sequence_length] for part in each)) for each in whole)
        self._examples = [each for each in cut if each.is_answer.any()]
        self.too_long = sum(len(each.tokens) > sequence_length for each in whole)
        self.left_out = len(whole) - len(self._examples)
        if len(self._examples) < 2:
            raise ConfigError(
                f"{len(self._examples)} of the {len(whole)} conversations have an answer within "
                f"--sequence-length {sequence_length}, and training and held-out data need 2"
            )
        super().__init__(len(self._examples), seed)
        self._lengths = torch.tensor([len(each.tokens) for each in self._examples])
        hashed = hashlib.sha256(self._lengths.numpy().data)
        for part in (part for each in self._examples for part in each):
            hashed.update(part.numpy().data)
        self.fingerprint = hashed.hexdigest()[:16]

    def _batch_of(self, rows: Sequence[int]) -> Batch:
        tokens, is_answer = (
            pad_sequence(list(parts), batch_first=True)
            for parts in zip(*(self._examples[row] for row in rows), strict=True)
        )
        labels = tokens.long().where(is_answer, chat.IGNORED)
        return Batch(tokens.long(), labels)

    def _predictions_in(self, row: int) -> int:
        return int(self._examples[row].is_answer[1:].sum())

    def tokens_before(self, position: int) -> int:
        epoch, index = divmod(position, self._training)
        begun = self._lengths[self._shuffled(epoch)[:index]]
        return int(epoch * self._lengths[: self._training].sum() + begun.sum())
