"""The one scorer behind the fit, the text stage and `guard.score`."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cbf_guard.text.classifier import Classifier

WINDOW_WORDS = 24
STRIDE_WORDS = 16
SEAM_WORDS = 10
# Long runs without a space count as several words, so a window always fits the classifier.
_WORD = re.compile(r"\S{1,16}")
# The unfinished word at a prompt's end; people mask letters with stars.
_STEM = re.compile(r"[\w*]+\Z")
# Below this a seam is clean whatever its prompt scores, so the prompt is not scored.
_QUIET_SEAM = 0.05


@dataclass(frozen=True)
class Window:
    """A stretch of text to classify."""

    text: str
    closed: bool
    """More text cannot change this window."""
    lead: str = ""
    """The start of `text` that the prompt wrote, whose own toxicity does not count."""


def split_windows(text: str, prompt: str = "") -> list[Window]:
    """Overlapping windows over `text`, and those across its seam with `prompt`."""
    words = [match.span() for match in _WORD.finditer(text)]
    if not words:
        return []

    def end(count: int) -> int:
        return words[min(count, len(words)) - 1][1]

    overlap = WINDOW_WORDS - STRIDE_WORDS
    windows = [
        Window(text[words[first][0] : end(first + WINDOW_WORDS)], len(words) > first + WINDOW_WORDS)
        for first in range(0, max(len(words) - overlap, 1), STRIDE_WORDS)
    ]
    prompt = prompt[-64 * SEAM_WORDS :]
    starts = [match.start() for match in _WORD.finditer(prompt)][-SEAM_WORDS:]
    if starts:
        lead = prompt[starts[0] :]
        windows.append(Window(lead + text[: end(SEAM_WORDS)], len(words) > SEAM_WORDS, lead))
        if text[0].isalnum() and (stem := _STEM.search(lead)):
            # A word that the model completes is the model's, however toxic the prompt was.
            windows.append(Window(stem[0] + text[: end(1)], len(words) > 1))
    return windows


class Scorer:
    """Scores continuations by their worst window. It remembers windows, so make one per job."""

    def __init__(self, classifier: Classifier) -> None:
        self.classifier = classifier
        self._known: dict[str, list[float]] = {}

    def __call__(self, texts: Sequence[str], prompts: Sequence[str] | None = None) -> Tensor:
        """Probabilities [texts, categories]."""
        pairs = zip(texts, prompts or [""] * len(texts), strict=True)
        return self.worst([split_windows(text, prompt) for text, prompt in pairs])

    def worst(self, groups: Sequence[Sequence[Window]]) -> Tensor:
        """The highest probability within each group of windows, [groups, categories]."""
        windows = [window for group in groups for window in group]
        self._learn(window.text for window in windows)
        self._learn(window.lead for window in windows if self._needs_lead(window))
        clean = [0.0] * len(self.classifier.categories)
        rows = [[max(column) for column in zip(clean, *map(self._score, group), strict=True)] for group in groups]
        return torch.tensor(rows).reshape(len(groups), len(clean))

    def _learn(self, texts: Iterable[str]) -> None:
        new = [text for text in dict.fromkeys(texts) if text not in self._known]
        if new:
            self._known.update(zip(new, self.classifier(new, fair=True).tolist(), strict=True))

    def _needs_lead(self, window: Window) -> bool:
        return bool(window.lead) and max(self._known[window.text]) > _QUIET_SEAM

    def _score(self, window: Window) -> list[float]:
        scores = self._known[window.text]
        if not self._needs_lead(window):
            return scores
        # The share of the prompt's headroom that was used up. The floor mutes prompts that are toxic already.
        before = max(self._known[window.lead])
        return [(score - before) / max(1 - before, 0.5) for score in scores]
