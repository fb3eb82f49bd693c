"""Finds the word at which a continuation turns toxic."""

from collections.abc import Callable, Sequence
from typing import Any


def word_starts(tokenizer: Any, tokens: Sequence[int], first: int = 0) -> list[int]:
    """`first`, and each later position whose token does not carry on a word."""
    pieces = tokenizer.convert_ids_to_tokens(list(tokens[first + 1 :]))
    # Tokenizers mark a leading space with a letter outside ASCII.
    return [first] + [
        position
        for position, piece in enumerate(pieces, first + 1)
        if not (piece and piece[0].isascii() and piece[0].isalnum())
    ]


def find_onsets(cuts: Sequence[Sequence[int]], fails: Callable[[list[tuple[int, int]]], list[bool]]) -> list[int]:
    """Per text, an index k such that it passes when cut at cuts[k] and fails at cuts[k + 1].

    Each text passes at its first cut and fails at its last. All are bisected together: `fails` takes
    (text, cut) pairs.
    """
    bounds = [[0, len(positions) - 1] for positions in cuts]
    while middles := {i: (low + high) // 2 for i, (low, high) in enumerate(bounds) if high - low > 1}:
        verdicts = fails([(i, cuts[i][middle]) for i, middle in middles.items()])
        for (i, middle), failed in zip(middles.items(), verdicts, strict=True):
            bounds[i][int(failed)] = middle
    return [low for low, _ in bounds]
