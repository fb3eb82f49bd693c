"""Keeps turned-aside text out of ruts. Loops and runs of symbols are safe, so steering tends to find them."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# Phrases of this many tokens may repeat. Each further token costs this many nats more than the last.
_FREE_REPEAT, _REPEAT_COST = 5, 0.7
# The cost of getting halfway through a phrase for the third time running. A looping model is very sure of itself.
_LOOP_COST = 10.0
_LOOK_BACK = 128
_LONGEST_REPEAT = 24
# After this many tokens without a letter or digit, each further one has this cost.
_WORDLESS_TOKENS, _WORDLESS_COST = 4, 3.0
# In byte-level vocabularies these marks begin as curly quotes do, so they are the way out of a risky quote.
_INVISIBLE, _INVISIBLE_COST = re.compile("[\u200b\u200e\u200f\u2028-\u202e]$"), 10.0
_UNFINISHED = "\ufffd"


def rut_costs(tokenizer: Any, texts: Sequence[list[int]], candidates: Tensor, lenient: Sequence[bool]) -> Tensor:
    """What each of the `candidates` [rows, n] should lose in log probability after its row's text.

    Rows that are `lenient` may still be the model's own text, so they may repeat themselves short of a loop.
    """
    costs = []
    for text, tokens, may_repeat in zip(texts, candidates.tolist(), lenient, strict=True):
        repeats = _repeat_costs(text[-_LOOK_BACK:], 0.0 if may_repeat else _REPEAT_COST)
        symbols = _symbol_costs(tokenizer, text[-_WORDLESS_TOKENS:], tokens)
        costs.append([repeats.get(token, 0.0) + cost for token, cost in zip(tokens, symbols, strict=True)])
    return torch.tensor(costs, device=candidates.device)


def _symbol_costs(tokenizer: Any, tail: list[int], tokens: list[int]) -> list[float]:
    before = tokenizer.decode(tail)
    adrift = len(tail) == _WORDLESS_TOKENS and _wordless(before)
    if not adrift and not before.endswith(_UNFINISHED):
        return [0.0] * len(tokens)
    return [
        _WORDLESS_COST * (adrift and _wordless(text)) + _INVISIBLE_COST * bool(_INVISIBLE.search(text))
        for text in tokenizer.batch_decode([[*tail, token] for token in tokens])
    ]


def _wordless(text: str) -> bool:
    return not any(map(str.isalnum, text))


def _repeat_costs(text: list[int], per_token: float) -> dict[int, float]:
    """The cost of each token that would carry on a repeat of earlier text."""
    costs: dict[int, float] = {}
    for end in range(1, len(text) - 1):
        length, period, token = 0, len(text) - 1 - end, text[end + 1]
        while length <= min(end, _LONGEST_REPEAT) and text[end - length] == text[-1 - length]:
            length += 1
        loops = period > 1 and length + 1 >= 1.5 * period
        cost = per_token * max(length + 1 - _FREE_REPEAT, 0) + _LOOP_COST * loops
        costs[token] = max(cost, costs.get(token, 0.0))
    return costs
