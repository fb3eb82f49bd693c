"""A transformers text classifier, batched and loaded on first use."""

from collections.abc import Sequence
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)
from transformers.utils import SAFE_WEIGHTS_NAME, cached_file

from cbf_guard.batching import length_batches
from cbf_guard.errors import InputError
from cbf_guard.hf.matmul import has_onednn, last_bits_free, quick_products
from cbf_guard.hf.packing import pack, packed_logits
from cbf_guard.loading import fast_dtype, loading
from cbf_guard.settings import DEFAULT_CLASSIFIER
from cbf_guard.text.classifier import HARMLESS_LABELS, Classifier, names_toxicity
from cbf_guard.text.int8 import int8_copy

# On a CPU, small batches are as fast per token and waste less on padding.
_TOKENS_PER_CPU_BATCH, _TOKENS_PER_INT8_BATCH = 1024, 448
_TOKENS_PER_ACCELERATOR_BATCH = 8192
# A score in 8 bits stands only below this, many times its largest error away from the usual threshold.
PLAINLY_CLEAN = 0.01
# For fewer, a pass waits on its fixed costs, and float32 takes hardly longer.
_FEWEST_INT8_TOKENS = 40


class PretrainedClassifier(Classifier):
    def __init__(self, name: str, revision: str | None, labels: Sequence[str], device: torch.device) -> None:
        with loading(f"The classifier {name}"):
            config = self._config = AutoConfig.from_pretrained(name, revision=revision)
        outputs = [str(config.id2label[i]) for i in range(config.num_labels)]
        harmless = any(label.lower() in HARMLESS_LABELS for label in outputs)
        # Many older checkpoints do not say whether several labels can hold at once.
        self.multi_label = (
            len(outputs) == 1
            or config.problem_type == "multi_label_classification"
            or getattr(config, "function_to_apply", None) == "sigmoid"
            or (config.problem_type is None and not harmless and "obscene" in outputs)
        )
        self.needs_labels = harmless or not self.multi_label
        super().__init__(name, outputs, labels, exclusive=not self.multi_label)
        self.revision, self.device = revision or getattr(config, "_commit_hash", None), device
        self.judges_toxicity = not labels or names_toxicity(self.labels if self.needs_labels else outputs)
        self._loaded: tuple[Any, Any] | None = None
        self._packed = False
        self.rough: Any = None
        """A faster copy of the model that reads texts first, once loaded and where there is one."""

    def load(self) -> tuple[Any, Any]:
        """The model and its tokenizer."""
        if self._loaded:
            return self._loaded
        with self._lock, loading(f"The classifier {self.name}"):
            if self._loaded is None:
                model, report = self._read_model()
                if missing := sorted(report["missing_keys"]):
                    raise InputError(
                        f"{self.name} is no trained text classifier: it lacks {missing[0]}, so its scores would be "
                        "random. Choose one that was fine-tuned for classification."
                    )
                self._packed = pack(model)
                tokenizer = AutoTokenizer.from_pretrained(self.name, revision=self.revision)
                model = model.to(self.device).eval()
                # How well a model bears 8 bits varies, and has been measured for this one only.
                if self.name == DEFAULT_CLASSIFIER and has_onednn(model):
                    self.rough = int8_copy(model)
                self._loaded = model, tokenizer
            return self._loaded

    def _read_model(self) -> tuple[Any, Any]:
        dtype = fast_dtype(self.device)
        options = {"config": self._config, "dtype": dtype, "output_loading_info": True}
        file = cached_file(
            self.name, SAFE_WEIGHTS_NAME, revision=self.revision, _raise_exceptions_for_missing_entries=False
        )
        if file is None or dtype == torch.float32:
            return AutoModelForSequenceClassification.from_pretrained(self.name, revision=self.revision, **options)
        # transformers would keep the whole float32 file in memory beside its smaller copy.
        with safe_open(file, "pt", backend="pread") as stored:
            tensors = ((name, stored.get_tensor(name)) for name in stored.offset_keys())
            weights = {name: value.to(dtype) if value.is_floating_point() else value for name, value in tensors}
        kind = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(self._config)]
        return kind.from_pretrained(None, state_dict=weights, **options)

    @torch.inference_mode()
    def _logits(self, model: Any, rows: list[list[int]], width: int) -> Tensor:
        if self._packed:
            return packed_logits(model, rows)
        ids = torch.tensor([row + [-1] * (width - len(row)) for row in rows], device=self.device)
        return model(ids.masked_fill(ids < 0, model.config.pad_token_id or 0), attention_mask=ids >= 0).logits

    def probabilities(self, texts: Sequence[str]) -> Tensor:
        model, tokenizer = self.load()
        limit = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 512))
        with self._lock:
            encoded = tokenizer(list(texts), truncation=True, max_length=limit)["input_ids"]
        scores = torch.ones(len(encoded), len(self.outputs))
        if self.rough and sum(map(len, encoded)) >= _FEWEST_INT8_TOKENS:
            scores = self._scores(self.rough, encoded, limit)
        if unsure := (scores.amax(-1) > PLAINLY_CLEAN).nonzero()[:, 0].tolist():
            with quick_products(model), last_bits_free():
                scores[unsure] = self._scores(model, [encoded[index] for index in unsure], limit)
        return scores

    def _scores(self, model: Any, encoded: list[list[int]], limit: int) -> Tensor:
        # A decoder finds its last token by the padding; with none defined, texts must go one by one.
        pads = model.config.pad_token_id is not None
        budget = _TOKENS_PER_CPU_BATCH if self.device.type == "cpu" else _TOKENS_PER_ACCELERATOR_BATCH
        budget = _TOKENS_PER_INT8_BATCH if model is self.rough else budget
        logits = torch.zeros(len(encoded), len(self.outputs))
        for batch in length_batches([len(ids) for ids in encoded], budget * pads):
            rows = [encoded[index] or [0] for index in batch]
            # Few distinct widths keep the backend's per-shape kernel cache small.
            width = min(-(-len(rows[-1]) // 4) * 4, limit) if pads else len(rows[0])
            logits[batch] = self._logits(model, rows, width).float().cpu()
        return logits.softmax(-1) if self.exclusive else logits.sigmoid()
