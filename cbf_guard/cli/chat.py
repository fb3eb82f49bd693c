"""`cbf-guard generate --chat`."""

import io
import sys
from collections.abc import Iterator

from cbf_guard.cli.common import Writer
from cbf_guard.cli.output import printable
from cbf_guard.completion import prompt_room
from cbf_guard.errors import BlockedError, InputError
from cbf_guard.hf.tokens import encode_prompt
from cbf_guard.prompts import Conversation, require_text
from cbf_guard.settings import DEFAULT_CHAT_MODEL, GenerateSettings

# An answer needs more room than a continuation, and the default model is no instruct model.
_DEFAULTS = {"model": DEFAULT_CHAT_MODEL, "max_new_tokens": 256}


def run(settings: GenerateSettings) -> None:
    unset = {name: value for name, value in _DEFAULTS.items() if name not in settings.model_fields_set}
    writer = Writer(settings := settings.model_copy(update=unset))
    if not writer.chat:
        raise InputError(f"--chat needs a model with a chat template, such as {DEFAULT_CHAT_MODEL}, and no --raw.")
    system = [{"role": "system", "content": require_text("--system", settings.system)}] if settings.system else []
    room = prompt_room(writer.model, settings.max_new_tokens)
    history: list[dict[str, str]] = []
    for number, message in enumerate(_messages(settings.prompt)):
        try:
            turns = [*history, {"role": "user", "content": require_text("The message", message)}]
            while turns[1:] and len(encode_prompt(writer.tokenizer, system + turns)) > room:
                del turns[:2]
            ids = writer.encode(Conversation.of(system + turns), "The message")
            if len(turns) <= len(history):
                print("cbf-guard: the oldest turns no longer fit the context, and are left out.", file=sys.stderr)
            history = [*turns, {"role": "assistant", "content": writer.stream(ids, number).text}]
        except (InputError, BlockedError) as error:
            if not sys.stdin.isatty():
                raise
            # One bad turn should not cost the conversation.
            print(f"cbf-guard: {printable(str(error))}", file=sys.stderr)


def _messages(first: str | None) -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        # The message that holds such bytes is then named, and the rest of a conversation is kept.
        sys.stdin.reconfigure(errors="surrogateescape")
    if first:
        yield first
    if typed := sys.stdin.isatty():
        print("One message a line. End with /exit or Ctrl-D.", file=sys.stderr)
    while True:
        print("> " * typed, end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line or line.strip() == "/exit":
            return
        if line.strip():
            yield line.strip()
