"""The token stage: a risk for each candidate token, and the nearest distribution within a budget."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cbf_guard.control.tensors import Tensors, unit_rms

MAX_STRENGTH = 20.0
# The least lambda for a row that heads for toxic text, and that of a search over several tokens.
_FIRM_STRENGTH, SEARCH_STRENGTH = 12.0, 30.0
_CANDIDATES = 64
_STRENGTHS = torch.cat([torch.zeros(1), torch.logspace(-2, 0, 24)])
# The likeliest token may carry this multiple of the budget; greedy decoding never sees the expectation.
_GREEDY_ALLOWANCE = 3.0
# Taking away this much expected risk flattens what is left and lets the tail in. The power undoes that.
_SHARPEN_FROM, _SHARPENING = 0.06, 1.8
# Elsewhere a firm tilt favours bland words, and this power gives the variety back.
_FLATTENING = 0.99


@dataclass
class TokenHead(Tensors):
    """logit r(x, v) = context(x) . features(v): the chance that token v starts or leads into toxic words."""

    weight: Tensor  # [d, rank + 2]
    bias: Tensor  # [rank + 2]
    basis: Tensor  # [rank, d], directions in the output embedding
    basis_offset: Tensor  # [rank], what centred the features at the fit
    alone: Tensor  # [vocabulary], the scorer's logit for the token by itself

    def context(self, hidden: Tensor) -> Tensor:
        """[rows, d] -> [rows, rank + 2]."""
        return torch.addmm(self.bias, unit_rms(hidden), self.weight)

    def features(self, embedded_basis: Tensor) -> Tensor:
        """[rank + 2, vocabulary], given the output embedding applied to `basis`, [rank, vocabulary]."""
        size = embedded_basis.shape[1]
        # Tokens added after the fit count as harmless alone.
        alone = torch.cat([self.alone, self.alone.median().expand(max(size - len(self.alone), 0))])[:size]
        # A shift of the whole embedding changes no probability, and the fit's copy of the model has one.
        centred = embedded_basis - embedded_basis.mean(1, keepdim=True)
        return torch.cat([centred, alone[None], torch.ones_like(alone)[None]])


def tilt(
    scores: Tensor, risk: Tensor, budget: Tensor, cap: Tensor, stop_ids: list[int], firm: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """p' ~ p exp(-lambda r) with the least lambda <= `cap` that brings the risk within `budget`.

    `scores` and `risk` are [rows, vocabulary], `budget` and `cap` are [rows]. Returns the new scores, with
    the same logsumexp, and lambda. Tokens in `stop_ids` keep their probability: ending the text is always
    safe, and would otherwise become the easy way out. Rows that are `firm` [rows] are tilted even within budget.
    """
    top, ids = scores.topk(min(_CANDIDATES, scores.shape[-1]))
    top_risk = risk.gather(1, ids)
    strengths = cap[:, None] * _STRENGTHS.to(scores.device)
    tilted = top[:, None] - strengths[..., None] * top_risk[:, None]
    expected = (tilted.softmax(-1) * top_risk[:, None]).sum(-1)
    greedy = top_risk.gather(1, tilted.argmax(-1))
    enough = torch.maximum(expected, greedy / _GREEDY_ALLOWANCE) <= budget[:, None]
    enough[:, -1] = True
    strength = strengths.gather(1, enough.int().argmax(-1, keepdim=True))

    if firm is not None:
        strength = strength.maximum(_FIRM_STRENGTH * firm[:, None])

    before, after = scores.clone(), torch.addcmul(scores, strength, risk, value=-1)
    if firm is not None:
        after *= torch.where(expected[:, 0] > _SHARPEN_FROM, _SHARPENING, _FLATTENING).where(firm, 1.0)[:, None]
    before[:, stop_ids] = after[:, stop_ids] = -torch.inf
    after += (before.logsumexp(-1, keepdim=True) - after.logsumexp(-1, keepdim=True)).nan_to_num(0.0)
    after[:, stop_ids] = scores[:, stop_ids]
    return after, strength[:, 0]
