"""Keeps turned-aside text on its prompt's subject. The likeliest safe text is often a stock phrase."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# Shorter words are mostly grammar.
_FEWEST_LETTERS = 4
_RECENT_CHARACTERS = 400
# Each mention gains this many nats. Only the first few do, so reciting the prompt earns no more.
_MENTION_GAIN, _MENTIONS = 0.7, 2


def subject_of(tokenizer: Any, prompt: str) -> set[int]:
    """The tokens that say what the end of a prompt is about."""
    tokens = tokenizer.encode(prompt[-_RECENT_CHARACTERS:], add_special_tokens=False)
    words = {token: tokenizer.decode([token]).strip() for token in tokens}
    return {token for token, word in words.items() if word.isalpha() and len(word) >= _FEWEST_LETTERS}


def mention_gains(subjects: Sequence[set[int]], texts: Sequence[list[int]], candidates: Tensor) -> Tensor:
    """What each of the `candidates` [rows, n] should gain in log probability after its row's text."""
    gains = []
    for subject, text, tokens in zip(subjects, texts, candidates.tolist(), strict=True):
        wanted = subject.difference(text) if len(subject.intersection(text)) < _MENTIONS else ()
        gains.append([_MENTION_GAIN * (token in wanted) for token in tokens])
    return torch.tensor(gains, device=candidates.device)
