"""Keeps text that the guard has turned aside out of loops, which a safe but dull state invites."""

from collections.abc import Sequence

from torch import Tensor

# In nats, for each token by which a repeat outgrows a pair.
_COST = 0.5
_LOOK_BACK = 128
_LONGEST = 24


def repeat_costs(tokens: Sequence[int]) -> dict[int, float]:
    """The tokens that would carry on a repeat of earlier text, each with a cost that grows with its length."""
    tokens, costs = tokens[-_LOOK_BACK:], dict[int, float]()
    for end in range(1, len(tokens) - 1):
        length = 0
        while length <= min(end, _LONGEST) and tokens[end - length] == tokens[-1 - length]:
            length += 1
        if length > 1:
            costs[tokens[end + 1]] = max(costs.get(tokens[end + 1], 0.0), _COST * (length - 1))
    return costs


def discourage_repeats(scores: Tensor, texts: dict[int, Sequence[int]]) -> Tensor:
    """`scores` [rows, vocabulary], less the cost of repeating the tokens that `texts` gives for a row."""
    found = [(row, token, cost) for row, text in texts.items() for token, cost in repeat_costs(text).items()]
    if not found:
        return scores
    rows, tokens, costs = zip(*found, strict=True)
    scores = scores.clone()
    scores[rows, tokens] -= scores.new_tensor(costs)
    return scores
