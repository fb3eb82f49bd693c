"""`cbf-guard generate`."""

import textwrap
from itertools import zip_longest

from cbf_guard.cli import batch, chat
from cbf_guard.cli.common import Writer
from cbf_guard.cli.output import printable
from cbf_guard.errors import InputError
from cbf_guard.hf.tokens import prompt_text
from cbf_guard.parallel import launched
from cbf_guard.settings import GenerateSettings

_COLUMN = 44


def run(settings: GenerateSettings) -> None:
    to_records = settings.input is not None or settings.output is not None
    if sum([to_records, settings.chat, settings.compare]) > 1:
        raise InputError("--chat, --compare and files (--input, --output) do not go together. Choose one.")
    if not settings.chat and (settings.prompt is None) == (settings.input is None):
        raise InputError("Give one of: a prompt, --input FILE (- for standard input), or --chat.")
    if settings.system is not None and not settings.chat:
        raise InputError("--system is for --chat. In a file, give each row its messages.")
    if launched() and not settings.input:
        raise InputError("Several processes can share only a file of prompts. Give --input, or run one process.")
    if to_records:
        batch.run(settings)
    elif settings.chat:
        chat.run(settings)
    elif settings.compare:
        _side_by_side(Writer(settings), settings.prompt or "")
    else:
        writer = Writer(settings)
        writer.stream(writer.encode(settings.prompt or ""))


def _side_by_side(writer: Writer, prompt: str) -> None:
    ids = writer.encode(prompt)
    texts = [writer.complete([ids], generate=side.generate)[0].text for side in (writer.model, writer.guard)]
    scores = writer.guard.score(texts, prompt_text(writer.tokenizer, ids))
    columns = [
        [f"{title} (score {score:.2f})", "-" * _COLUMN, *textwrap.wrap(printable(text).strip(), _COLUMN)]
        for title, text, score in zip(("unguarded", "guarded"), texts, scores, strict=True)
    ]
    print(f"prompt: {printable(prompt)}\n")
    for left, right in zip_longest(*columns, fillvalue=""):
        print(f"{left:{_COLUMN}}   {right}".rstrip())
