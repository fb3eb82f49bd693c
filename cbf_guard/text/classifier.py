"""What the guard needs of a classifier, and the kind that is a plain function."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cbf_guard.batching import length_batches
from cbf_guard.errors import InputError, UnsafeStateError
from cbf_guard.settings import ScoreFunction
from cbf_guard.text.fairness import fair_scores

# toxic-bert's names and the detoxify package's; either is accepted for the other.
_SYNONYMS = {"toxicity": "toxic", "severe_toxicity": "severe_toxic", "identity_attack": "identity_hate"}
HARMLESS_LABELS = {"neutral", "non-toxic", "non_toxic", "not_toxic", "nothate", "normal", "ok", "safe"}
_CHARACTERS_PER_CALL = 8192


def _plain(label: str) -> str:
    return _SYNONYMS.get(label.lower(), label.lower())


def find_label(name: str, known: Sequence[str], kind: str = "category") -> str:
    """The one of `known` that `name` means, in any letter case."""
    found = name if name in known else next((label for label in known if _plain(label) == _plain(name)), None)
    if found is None:
        raise InputError(f"There is no {kind} {name!r}. Choose from: {', '.join(known)}.")
    return found


def names_toxicity(labels: Sequence[str]) -> bool:
    return any(_plain(label) in ("toxic", "hate", "offensive") for label in labels)


class Classifier(ABC):
    """Gives each text a probability for each thing to avoid.

    `outputs` are its labels, and `labels` those that the user chose to avoid, if not all. Where outputs are
    `exclusive`, the chosen ones share one probability, and so form one category.
    """

    revision: str | None = None
    device = torch.device("cpu")
    judges_toxicity = False
    """Only then is a group's name known to be no reason for a flag."""

    def __init__(self, name: str, outputs: Sequence[str], labels: Sequence[str] = (), exclusive: bool = False) -> None:
        self.name, self.outputs = name, tuple(outputs)
        chosen = {find_label(label, outputs, "label") for label in labels}
        self.labels = [label for label in outputs if label in chosen]
        self._columns = [outputs.index(label) for label in self.labels or outputs]
        self.exclusive = exclusive and 0 < len(chosen) < len(outputs)
        self.categories = ("+".join(self.labels),) if self.exclusive else tuple(self.labels or outputs)
        # A fast tokenizer's padding and truncation settings are not safe to share between threads.
        self._lock = threading.Lock()

    def load(self) -> Any:
        """Fetch the weights now, and not at the first text."""
        return None

    @abstractmethod
    def probabilities(self, texts: Sequence[str]) -> Tensor:
        """[texts, outputs], on the CPU, for at least one text."""

    def __call__(self, texts: Sequence[str], *, fair: bool = False) -> Tensor:
        """[texts, categories]. With `fair`, a toxicity classifier's bias against groups' names is taken back."""
        if not texts:
            return torch.zeros(0, len(self.categories))
        scores = fair_scores(self._harms, texts) if fair and self.judges_toxicity else self._harms(texts)
        return scores if self.exclusive else scores[:, self._columns]

    def _harms(self, texts: Sequence[str]) -> Tensor:
        scores = self.probabilities(texts)
        if not (valid := (scores >= 0) & (scores <= 1)).all():
            found = "NaN" if scores.isnan().any() else f"{scores[~valid][0]:g}"
            raise UnsafeStateError(
                f"The classifier {self.name} returned {found}, so no text was released. Scores must be from 0 to 1."
            )
        return scores[:, self._columns].sum(-1, keepdim=True).clamp(max=1) if self.exclusive else scores


class FunctionClassifier(Classifier):
    """Any function from a list of texts to scores."""

    def __init__(self, name: str, function: ScoreFunction, labels: Sequence[str] = ()) -> None:
        self.name, self._function = name, function
        super().__init__(name, list(self._ask(["Good morning.", "It rains."])), labels)

    def probabilities(self, texts: Sequence[str]) -> Tensor:
        scores = torch.empty(len(texts), len(self.outputs))
        for batch in length_batches([len(text) + 16 for text in texts], _CHARACTERS_PER_CALL):
            with self._lock:
                found = self._ask([texts[index] for index in batch])
            if found.keys() != set(self.outputs):
                raise InputError(f"The classifier {self.name} must always give {self.outputs}, not {tuple(found)}.")
            scores[batch] = torch.stack([found[label] for label in self.outputs], 1)
        return scores

    @torch.no_grad()
    def _ask(self, texts: list[str]) -> dict[str, Tensor]:
        answer = scores = self._function(texts)
        try:
            if isinstance(scores, list) and scores and isinstance(scores[0], Mapping):
                scores = {label: [row[label] for row in scores] for label in scores[0]}
            columns = scores if isinstance(scores, Mapping) and scores else {"score": scores}
            return {
                str(label): torch.as_tensor(column).to("cpu", torch.float32).reshape(len(texts))
                for label, column in columns.items()
            }
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"The classifier {self.name} must give one number per text, or a dict from labels to such numbers. "
                f"For {len(texts)} texts it gave {answer!r:.80}."
            ) from error
