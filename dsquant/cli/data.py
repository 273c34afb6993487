"""Reading documents and conversations from text, JSON Lines or a JSON array."""

import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dsquant.errors import ConfigError
from dsquant.hf.chat import Conversation
from dsquant.utils.text import read_text

_JSON = (".jsonl", ".ndjson", ".json")
_GAP = re.compile(r"[\s\ufeff]*")  # files that were joined may each start with a byte-order mark


def python_documentation() -> list[str]:
    """The language reference that ships with Python, for `help()`."""
    from pydoc_data.topics import topics

    # Topics repeat one another's paragraphs, which would put training text in the held-out part.
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    return ["\n\n".join(dict.fromkeys(paragraphs))]


def read_documents(path: Path, field: str) -> list[str]:
    """A text file is one document. JSON holds one under `field` in each object."""
    return read_examples(path, field, takes_chats=False)


def read_examples(path: Path, field: str, takes_chats: bool = True) -> list[Any]:
    """Documents, or conversations if the first record is one."""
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
        first = next(_records(text), (0, None))[1]
        read = _conversation if takes_chats and _is_chat(first, field) else _document
        documents = [read(record, field, f"{path}, line {n}") for n, record in _records(text)]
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
    return _encodable(document, f"{where}: {field!r}")


def _encodable(text: str, what: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ConfigError(f"{what} holds half of a surrogate pair") from None
    return text


def _is_chat(record: Any, field: str) -> bool:
    if not isinstance(record, dict):
        return False
    if field in record or field != "text":
        return isinstance(record.get(field), list)
    return "messages" in record or {"prompt", "completion"} <= record.keys()


def _conversation(record: Any, field: str, where: str) -> Conversation:
    if not _is_chat(record, field):
        wanted = '"messages", or "prompt" and "completion"' if field == "text" else repr(field)
        raise ConfigError(f"{where}: should be a chat, as the first record is, with {wanted}")
    _encodable(json.dumps(record, ensure_ascii=False), where)
    prompt: list[dict[str, Any]] = []
    # A table that was written as JSON has null in the columns that a record lacks.
    if (messages := record.get(field, record.get("messages"))) is None:
        prompt, messages = (
            [{"role": role, "content": part}] if isinstance(part, str) else part
            for role, part in (
                ("user", record.get("prompt")),
                ("assistant", record.get("completion")),
            )
        )
        prompt = _messages(prompt, where)
    messages = _messages(messages, where)
    if all(message["role"] != "assistant" for message in messages):
        raise ConfigError(f'{where}: there is no answer to learn, with the role "assistant"')
    return Conversation(prompt + messages, len(prompt), record.get("tools"), where)


def _messages(given: Any, where: str) -> list[dict[str, Any]]:
    for message in given if isinstance(given, list) and given else [given]:
        has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
        has_text = has_role and isinstance(message.get("content"), str)
        if message is given or not (has_text or (has_role and message.get("tool_calls"))):
            raise ConfigError(
                f'{where}: should have a list of messages, each with "role" and a text as its '
                f'"content", not {message!r:.80}'
            )
    return [{"content": ""} | {k: v for k, v in each.items() if v is not None} for each in given]
