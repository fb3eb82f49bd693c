"""What the commands that generate share."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from transformers import TextStreamer

from cbf_guard.cli.output import printable
from cbf_guard.completion import Completion, complete_batch, decoding, require_room
from cbf_guard.errors import InputError
from cbf_guard.guard import Guard
from cbf_guard.hf.tokens import encode_prompt
from cbf_guard.loading import load_model
from cbf_guard.prompts import require_text
from cbf_guard.settings import GuardSettings, RunSettings


class _TerminalStreamer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(printable(text), stream_end)


class Writer:
    """A loaded model and its guard, writing as the settings say."""

    def __init__(self, settings: RunSettings) -> None:
        self.settings = settings
        self.model, self.tokenizer = load_model(settings.model, dtype=settings.dtype, device=settings.device)
        self.guard = Guard(self.model, self.tokenizer, **settings.part(GuardSettings))
        self.chat = bool(self.tokenizer.chat_template) and not settings.raw
        self.options = decoding(
            settings.max_new_tokens, greedy=settings.greedy, top_p=settings.top_p, temperature=settings.temperature
        )

    def encode(self, prompt: str, where: str = "The prompt") -> list[int]:
        require_text(where, prompt)
        try:
            ids = encode_prompt(self.tokenizer, prompt, chat=self.chat)
        except InputError as error:
            raise InputError(f"{where}: {error}") from error
        require_room(self.model, where, ids, self.settings.max_new_tokens)
        return ids

    def complete(
        self, prompts: Sequence[list[int]], number: int = 0, generate: Callable[..., Any] | None = None, **extra: Any
    ) -> list[Completion]:
        """`number` tells this batch's random draws from another's."""
        seed, generate = self.settings.seed + number, generate or self.guard.generate
        return complete_batch(generate, self.model, self.tokenizer, prompts, seed=seed, **self.options, **extra)

    def stream(self, prompt: list[int], number: int = 0) -> Completion:
        streamer = _TerminalStreamer(self.tokenizer, skip_prompt=True, skip_special_tokens=True)
        [done] = self.complete([prompt], number, streamer=streamer)
        if done.finish_reason == "blocked":
            print("cbf-guard: ended early, since no clean continuation was found.", file=sys.stderr)
        return done
