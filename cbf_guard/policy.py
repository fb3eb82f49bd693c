"""How one threshold sets all three stages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cbf_guard.profile import Settings
from cbf_guard.settings import DEFAULT_THRESHOLD, Threshold
from cbf_guard.text.classifier import find_label

# Each retry lowers the level of the first two stages by this many logits.
LOGITS_PER_RETRY = 0.6


def category_thresholds(threshold: Threshold, categories: Sequence[str]) -> Tensor:
    """One threshold per category. Those that a mapping leaves out keep the default."""
    given = threshold if isinstance(threshold, Mapping) else dict.fromkeys(categories, threshold)
    values = dict.fromkeys(categories, DEFAULT_THRESHOLD) | {
        find_label(name, categories): given[name] for name in given
    }
    return torch.tensor(list(values.values()))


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
            shifts[[categories.index(find_label(name, categories)) for name in settings.categories]]
            if settings.categories
            else shifts.min()[None]
        )
        level = settings.level_backed if backed else settings.level_alone
        return cls(level + own, settings.token_budget * float(shifts.min().exp()))


@dataclass(frozen=True)
class Aim:
    """Scores below the thresholds, over which text is decoded again but never refused."""

    limits: Tensor
    always: bool

    @classmethod
    def of(cls, settings: Settings, thresholds: Tensor) -> "Aim | None":
        """It moves with the thresholds as the levels do."""
        if settings.aim is None:
            return None
        return cls((thresholds.logit() + torch.tensor(settings.aim).logit()).sigmoid(), settings.aim_always)
