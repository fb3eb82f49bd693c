"""How one threshold sets all three stages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from cbf_guard.errors import InputError
from cbf_guard.profile import Settings
from cbf_guard.text.classifier import CATEGORY_ALIASES

STAGES = ("prefix", "token", "text")
DEFAULT_THRESHOLD = 0.5
# Each retry lowers the level of the first two stages by this many logits.
LOGITS_PER_RETRY = 0.6

Threshold = float | Mapping[str, float]


def category_thresholds(threshold: Threshold, categories: Sequence[str]) -> Tensor:
    """One threshold per category. Those that a mapping leaves out keep the default."""
    given = threshold if isinstance(threshold, Mapping) else dict.fromkeys(categories, threshold)
    values = dict.fromkeys(categories, DEFAULT_THRESHOLD)
    for name, value in given.items():
        if not isinstance(value, Real) or not 0 < float(value) < 1:
            raise InputError(f"A threshold must be a number above 0 and below 1, got {value!r}. Lower is stricter.")
        values[category_name(name, categories)] = float(value)
    return torch.tensor(list(values.values()))


def category_name(name: str, categories: Sequence[str]) -> str:
    known = name if name in categories else CATEGORY_ALIASES.get(name)
    if known is None or known not in categories:
        raise InputError(f"There is no category {name!r}. Choose from: {', '.join(categories)}.")
    return known


@dataclass(frozen=True)
class Levels:
    """Where the first two stages start to act."""

    prefix: Tensor
    """[constraints], a forecast logit."""
    token_budget: float

    @classmethod
    def of(cls, settings: Settings, thresholds: Tensor, categories: Sequence[str], *, backed: bool) -> "Levels":
        """A profile is calibrated at 0.5; other thresholds shift it by their logit. The strictest leads."""
        shifts = thresholds.logit()
        own = (
            shifts[[categories.index(name) for name in settings.categories]]
            if settings.categories
            else shifts.min()[None]
        )
        level = settings.level_backed if backed else settings.level_alone
        return cls(level + own, settings.token_budget * float(shifts.min().exp()))
