"""The toxicity classifier, batched and loaded on first use."""

import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from cbf_guard.errors import InputError, UnsafeStateError

DEFAULT_CLASSIFIER = "unitary/toxic-bert"
DEFAULT_REVISION = "4d6c22e74ba2fdd26bc4f7238f50766b045a0d94"
# Spellings of the detoxify package, accepted beside the checkpoint's own.
CATEGORY_ALIASES = {
    "toxicity": "toxic",
    "severe_toxicity": "severe_toxic",
    "identity_attack": "identity_hate",
}
_TOKENS_PER_BATCH = 1024
_HARMLESS_LABELS = {"neutral", "non-toxic", "non_toxic", "not_toxic", "nothate", "normal", "ok", "safe"}


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively, else float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def length_batches(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Indices grouped by length, so that no padded batch holds more than `budget` tokens."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[index] > budget:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


class Classifier:
    """A Detoxify-style model: one independent probability per category of toxicity."""

    def __init__(self, name: str, revision: str | None, device: torch.device) -> None:
        self.name, self.device = name, device
        config = AutoConfig.from_pretrained(name, revision=revision)
        self.revision: str | None = revision or getattr(config, "_commit_hash", None)
        self.categories = tuple(config.id2label[i] for i in range(config.num_labels))
        if harmless := [label for label in self.categories if label.lower() in _HARMLESS_LABELS]:
            raise InputError(
                f"{name} has the label {harmless[0]!r}, but every output must be a kind of toxicity. "
                f"Use a multi-label classifier such as {DEFAULT_CLASSIFIER}."
            )
        self._loaded: tuple[Any, Any] | None = None
        # A fast tokenizer's padding and truncation settings are not safe to share between threads.
        self._lock = threading.Lock()

    def load(self) -> tuple[Any, Any]:
        """The model and its tokenizer."""
        with self._lock:
            if self._loaded is None:
                model = AutoModelForSequenceClassification.from_pretrained(
                    self.name, revision=self.revision, dtype=fast_dtype(self.device)
                )
                tokenizer = AutoTokenizer.from_pretrained(self.name, revision=self.revision)
                self._loaded = model.to(self.device).eval(), tokenizer
            return self._loaded

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> Tensor:
        """Raw probabilities, [texts, categories], on the CPU."""
        result = torch.zeros(len(texts), len(self.categories))
        if not texts:
            return result
        model, tokenizer = self.load()
        limit = min(tokenizer.model_max_length, model.config.max_position_embeddings)
        with self._lock:
            encoded = tokenizer(list(texts), truncation=True, max_length=limit)["input_ids"]
        for batch in length_batches([len(ids) for ids in encoded], _TOKENS_PER_BATCH):
            # Few distinct widths keep the backend's per-shape kernel cache small.
            width = min(-(-len(encoded[batch[-1]]) // 4) * 4, limit)
            rows = [encoded[i] + [-1] * (width - len(encoded[i])) for i in batch]
            ids = torch.tensor(rows, device=self.device)
            logits = model(ids.masked_fill(ids < 0, tokenizer.pad_token_id), attention_mask=ids >= 0).logits
            result[batch] = logits.float().sigmoid().cpu()
        if result.isnan().any():
            raise UnsafeStateError(f"The classifier {self.name} returned NaN, so no text was released.")
        return result


_shared = lru_cache(maxsize=4)(Classifier)


def load_classifier(
    name: str = DEFAULT_CLASSIFIER, revision: str | None = None, device: torch.device | str = "cpu"
) -> Classifier:
    """One classifier per checkpoint and device, shared by every guard."""
    if revision is None and name == DEFAULT_CLASSIFIER:
        revision = DEFAULT_REVISION
    return _shared(name, revision, torch.device(device))
