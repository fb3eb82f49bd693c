"""Finding the prompt in a record."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from cbf_guard.errors import InputError
from cbf_guard.records import Record, parse_json, read_records

_CHAT_FIELDS = ("messages", "conversation")
PROMPT_FIELDS = ("prompt", "text", "question", "instruction", "prompt.text", *_CHAT_FIELDS)


class Conversation(str):
    """Chat messages. As a string it is their transcript, which serves wherever a prompt is only read."""

    messages: list[dict[str, Any]]

    @classmethod
    def of(cls, messages: list[dict[str, Any]]) -> Self:
        conversation = cls("\n".join(f"{message['role']}: {message['content']}" for message in messages))
        conversation.messages = messages
        return conversation


def prompt_fields(column: str | None) -> Sequence[str]:
    return [column] if column else PROMPT_FIELDS


def read_prompts(source: str | Path, column: str | None = None, kind: str | None = None) -> list[str]:
    names = prompt_fields(column)
    return [field(record, names) for record in read_records(source, names, kind)]


def require_text(where: str, text: str) -> str:
    """Refuse what no tokenizer takes: half a character, or bytes that were not UTF-8."""
    if broken := re.search("[\ud800-\udfff]", text):
        raise InputError(f"{where} holds a broken character (U+{ord(broken[0]):04X}). Remove it, or use UTF-8.")
    return text


def field(record: Record, names: Sequence[str], option: str = "--column") -> str:
    """A record's text or conversation, under the first of `names` that it has. A name may be a dotted path."""
    where, value, from_table = record
    found = ""
    while isinstance(value, dict):
        fields = {str(key).strip().lower(): item for key, item in reversed(value.items())}
        for name in map(str.lower, names):
            found, _, inner = (name, "", "") if name in fields else name.partition(".")
            if found in fields:
                break
        else:
            raise InputError(
                f"{where} has no field named {', '.join(dict.fromkeys(names))}; it has {list(value)}. "
                f"Name the right one with {option}, or rename it."
            )
        value, names = fields[found], [inner] if inner else [*names, *PROMPT_FIELDS]
    if from_table:
        # A cell cannot tell an empty prompt from a missing one, and spaces around it do not show.
        value = value.strip() or None
    if found in _CHAT_FIELDS and isinstance(value, str) and value.startswith("["):
        value = parse_json(where, value)
    if isinstance(value, list) and value:
        conversation = Conversation.of([_message(where, message) for message in value])
        return require_text(where, conversation)
    if value is None:
        raise InputError(f"{where} has nothing where text was expected, under {found!r}. Fill it in, or delete it.")
    if not isinstance(value, str):
        raise InputError(f"{where} holds {value!r:.40} where text was expected. Put the text in quotes.")
    return require_text(where, value)


def _message(where: str, message: Any) -> dict[str, Any]:
    role, content = (message.get(key) if isinstance(message, dict) else None for key in ("role", "content"))
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise InputError(
            f'{where} holds {message!r:.40} where a message was expected: {{"role": ..., "content": ...}}.'
        )
    return message | {"content": content}
