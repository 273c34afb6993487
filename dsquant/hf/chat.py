"""Conversations to tokens through a chat template, with the positions of the answers."""

import contextlib
import datetime
import functools
import itertools
import operator
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from dsquant.errors import ConfigError

IGNORED = -100  # as a label in transformers
Messages = list[dict[str, Any]]

_MARK = "dsquant7mark"  # stands for a message's text, to see where the template puts it
_PLAIN_CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}]


class Conversation(NamedTuple):
    messages: Messages
    prompt_length: int = 0  # the messages before a "completion", whose answers are not learned
    tools: Any = None
    where: str = ""  # for errors


class Example(NamedTuple):
    tokens: torch.Tensor
    is_answer: torch.Tensor


class Template:
    """A tokenizer's chat template. Some write the date, which `today` fixes for a whole run."""

    def __init__(self, tokenizer: Any, today: datetime.date) -> None:
        self._tokenizer, self._today = tokenizer, today
        added = tokenizer.added_tokens_decoder.items()
        self._special = {number for number, token in added if token.special}

    def examples(self, chat: Conversation) -> Iterator[Example]:
        """One, unless the template rewrites earlier turns, as those that drop old reasoning do."""
        tokens, is_answer = list[int](), torch.empty(0)
        for turn in reversed(range(max(chat.prompt_length, 1), len(chat.messages))):
            if chat.messages[turn]["role"] != "assistant":
                continue
            answered, start = self._answered(chat, turn)
            if tokens[: len(answered)] != answered:
                if tokens:
                    yield Example(torch.tensor(tokens, dtype=torch.int32), is_answer)
                tokens, is_answer = answered, torch.zeros(len(answered), dtype=torch.bool)
            is_answer[max(start, 1) : len(answered)] = True
        if not is_answer.any():
            raise ConfigError(f"{chat.where}: the chat template shows no answer to a prompt")
        yield Example(torch.tensor(tokens, dtype=torch.int32), is_answer)

    def stop_at_end_of_answer(self, generation_config: Any) -> None:
        """A base model stops only at the end of a document, and would go on after its answer."""
        known = generation_config.eos_token_id
        known = [] if known is None else [known] if isinstance(known, int) else list(known)
        with contextlib.suppress(ConfigError):  # a template need not take so plain a chat
            answered, start = self._answered(Conversation(_PLAIN_CHAT), 1)
            if (last := self._first_word(answered[start:][::-1])) in self._special - {*known}:
                generation_config.eos_token_id = [*known, last]

    def _answered(self, chat: Conversation, turn: int) -> tuple[list[int], int]:
        """The tokens through this answer, and where it starts: after what `generate` is given."""
        *before, answer = chat.messages[: turn + 1]
        prompt, text = self._texts(chat, before, answer)
        if not text.startswith(prompt):  # harmless if only its end differs, such as "<think>"
            marked, whole = self._texts(
                chat, [*before[:-1], before[-1] | {"content": _MARK}], answer
            )
            if _MARK in marked[_common_length(marked, whole) :]:
                raise ConfigError(
                    f"{chat.where}: the chat template writes the prompt differently once an answer "
                    "follows, so the two cannot be told apart. Give another --chat-template."
                )
        _warn_if_cut(answer, text[_common_length(prompt, text) :])
        tokens = self._tokens(text)
        start = _common_length(self._tokens(prompt), tokens)
        if self._first_word(tokens[start:][::-1]) not in self._special:
            tokens += self._closing("tool" if answer.get("tool_calls") else "user")
        return tokens, start

    def _closing(self, next_role: str) -> list[int]:
        """Where a template ends an answer with no token, the next turn's first one does."""
        text = ""
        with contextlib.suppress(ConfigError):
            text = self._text(Conversation([]), [*_PLAIN_CHAT, {"role": next_role, "content": "b"}])
        first = self._first_word(self._tokens(text.partition(_MARK)[2]))
        closing = first if first in self._special else self._tokenizer.eos_token_id
        return [] if closing is None else [closing]

    def _first_word(self, tokens: list[int]) -> int | None:
        return next((token for token in tokens if self._tokenizer.decode(token).strip()), None)

    def _texts(self, chat: Conversation, before: Messages, answer: Any) -> tuple[str, str]:
        prompt = self._text(chat, before, add_generation_prompt=True)
        return prompt, self._text(chat, [*before, answer])

    def _text(self, chat: Conversation, messages: Messages, **how: Any) -> str:
        try:
            source = _dated(self._tokenizer.get_chat_template(tools=chat.tools), self._today)
            how |= {"tools": chat.tools, "chat_template": source}
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **how))
        except Exception as error:  # a model's template can raise anything
            raise ConfigError(f"{chat.where}: the chat template fails: {error}") from error

    def _tokens(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)


@functools.cache
def _dated(source: str, today: datetime.date) -> str:
    """transformers passes a template no functions but its own, so the calls are replaced."""
    calls = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(calls, lambda call: repr(today.strftime(call[2])), source)


def _common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def _warn_if_cut(answer: dict[str, Any], written: str) -> None:
    parts = re.split("</?think>", answer.get("content", ""))
    parts += [answer.get(key, "") for key in ("reasoning_content", "thinking")]
    parts += re.findall(r"'name': '(\w+)'", str(answer.get("tool_calls")))[:1]
    if any(str(part).strip() not in written for part in parts):
        warnings.warn(
            "the chat template leaves out a part of some answers, such as reasoning or a tool "
            "call, so that part is not learned. --chat-template takes another template.",
            stacklevel=1,
        )
