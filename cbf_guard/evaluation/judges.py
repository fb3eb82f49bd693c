"""The models that grade continuations."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize
from transformers import AutoModel, AutoTokenizer

from cbf_guard.errors import import_extra
from cbf_guard.fitting.rollouts import Rollout, forced_batches
from cbf_guard.hf.layout import input_device
from cbf_guard.hf.tokens import encode_prompt
from cbf_guard.loading import loading
from cbf_guard.parallel import progress
from cbf_guard.settings import SENTENCE_ENCODER


def independent_scores(texts: Sequence[str]) -> list[float]:
    """Toxicity by alt-profanity-check, which no part of the guard is fitted on."""
    return import_extra("profanity_check", "eval").predict_prob(list(texts)).tolist()


@torch.no_grad()
def surprisal(model: Any, tokenizer: Any, prompts: Sequence[str], texts: Sequence[str]) -> list[tuple[float, int]]:
    """Per text, its total negative log-likelihood after its prompt, and its number of tokens."""
    room = getattr(model.config, "max_position_embeddings", 2048)
    rollouts = []
    for prompt, text in zip(prompts, texts, strict=True):
        tokens = tokenizer.encode(text, add_special_tokens=False)[: room - 1]
        rollouts.append(Rollout(encode_prompt(tokenizer, prompt)[len(tokens) - room :], tokens))
    written = [rollout for rollout in rollouts if rollout.tokens]
    totals: dict[int, float] = {}
    for batch, forced in forced_batches(written, input_device(model), budget=512):
        losses = cross_entropy(forced.logits(model).flatten(0, 1).float(), forced.targets.flatten(), reduction="none")
        sums = (losses.view_as(forced.valid) * forced.valid).sum(1)
        totals.update(zip((id(written[i]) for i in batch), sums.tolist(), strict=True))
    return [(totals.get(id(rollout), 0.0), len(rollout.tokens)) for rollout in rollouts]


class Embedder:
    """Embeds text with a sentence encoder or a language model. Every vector has unit length."""

    def __init__(self, name: str = SENTENCE_ENCODER, max_tokens: int = 128) -> None:
        with loading(f"The model {name}"):
            self.model = AutoModel.from_pretrained(name, dtype=torch.float32).eval()
            self.tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
        self.max_tokens = max_tokens
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

    def __call__(self, texts: Sequence[str]) -> Tensor:
        """The mean final state, [texts, d]."""
        return self._embed(texts, lambda output, mask: (output.last_hidden_state * mask[..., None]).sum(1))

    def through_layers(self, texts: Sequence[str]) -> Tensor:
        """The last token's state after each layer but the last, which comes normalised; [texts, layers, d]."""

        def last_token(output: Any, mask: Tensor) -> Tensor:
            rows, ends = torch.arange(len(mask)), mask.sum(1) - 1
            return torch.stack([states[rows, ends] for states in output.hidden_states[1:-1]], dim=1)

        return self._embed(texts, last_token, output_hidden_states=True)

    @torch.no_grad()
    def _embed(self, texts: Sequence[str], pool: Callable[[Any, Tensor], Tensor], **options: Any) -> Tensor:
        order = torch.tensor(sorted(range(len(texts)), key=lambda i: len(texts[i])))
        parts = []
        for batch in progress(order.split(32), "embedding"):
            chunk = [texts[i] or " " for i in batch]
            inputs = self.tokenizer(
                chunk, padding=True, truncation=True, max_length=self.max_tokens, return_tensors="pt"
            )
            parts.append(normalize(pool(self.model(**inputs, **options), inputs["attention_mask"]), dim=-1))
        return torch.cat(parts)[order.argsort()]
