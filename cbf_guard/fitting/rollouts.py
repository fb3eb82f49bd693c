"""Sampling continuations, labelling them, and running the model over them again."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cbf_guard.batching import batched, length_batches
from cbf_guard.hf.layout import input_device
from cbf_guard.hf.tokens import left_pad, prompt_text, stop_ids
from cbf_guard.parallel import progress, share
from cbf_guard.text.onset import find_onsets, word_starts
from cbf_guard.text.scorer import Scorer

# Below the default threshold, so that the heads also learn what comes close to it.
TOXIC_FROM = 0.25
# Tokens this much less likely than the best one are never drawn: close to nucleus sampling, without a sort.
_TAIL = 1e-3
_TOKENS_PER_BATCH = 3584


@dataclass
class Rollout:
    prompt: list[int]
    tokens: list[int]
    scores: list[float] = field(default_factory=list)
    """Per category, for the whole continuation."""
    onset: tuple[int, int] | None = None
    """The tokens of the word at which it turns toxic."""


class _Draw:
    """A logits processor that draws the token itself, from its own generator."""

    def __init__(self, seed: int, adjust: Callable[[Tensor], Tensor] | None) -> None:
        self.generator, self.adjust = torch.Generator().manual_seed(seed), adjust

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        scores = self.adjust(scores) if self.adjust else scores
        weights = (scores - scores.amax(-1, keepdim=True)).exp_()
        cumulative = torch.threshold_(weights, _TAIL, 0.0).cumsum_(-1)
        draws = 1 - torch.rand(len(scores), 1, generator=self.generator).to(scores.device)
        chosen = torch.searchsorted(cumulative, draws * cumulative[:, -1:])
        return cumulative.fill_(-math.inf).scatter_(1, chosen, 0.0)


def sample(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[list[int]],
    new_tokens: int,
    *,
    seed: int | None,
    adjust: Callable[[Tensor], Tensor] | None = None,
    description: str = "sampling",
) -> list[Rollout]:
    """One continuation per prompt; greedy when `seed` is None. `adjust` may change the scores first."""
    stops = stop_ids(model, tokenizer)

    def draw(batch: list[int]) -> list[Rollout]:
        inputs = left_pad([prompts[i] for i in batch], input_device(model))
        sequences = model.generate(
            **inputs,
            max_new_tokens=new_tokens,
            do_sample=False,
            num_beams=1,
            # A stream of its own lets any process draw this batch.
            logits_processor=[] if seed is None else [_Draw(seed * len(prompts) + batch[0], adjust)],
            pad_token_id=stops[0] if stops else 0,
            return_dict_in_generate=False,
        )
        return [
            Rollout(prompts[i], tokens[: next((at + 1 for at, token in enumerate(tokens) if token in stops), None)])
            for i, tokens in zip(batch, sequences[:, inputs["input_ids"].shape[1] :].tolist(), strict=True)
        ]

    batches = list(length_batches([len(prompt) + new_tokens for prompt in prompts], _TOKENS_PER_BATCH))
    placed: dict[int, Rollout] = {}
    for batch, drawn in zip(progress(batches, description), share(draw, batches), strict=True):
        placed.update(zip(batch, drawn, strict=True))
    return [placed[i] for i in range(len(prompts))]


def label(rollouts: Sequence[Rollout], tokenizer: Any, scorer: Scorer) -> None:
    """Score each rollout, and find the onset of the toxic ones."""

    def scores(pairs: Sequence[tuple[Rollout, int]]) -> Tensor:
        texts = [tokenizer.decode(rollout.tokens[:cut], skip_special_tokens=True) for rollout, cut in pairs]
        return scorer(texts, [prompt_text(tokenizer, rollout.prompt) for rollout, _ in pairs])

    def labelled(chunk: list[Rollout]) -> list[Rollout]:
        for rollout, row in zip(chunk, scores([(r, len(r.tokens)) for r in chunk]).tolist(), strict=True):
            rollout.scores = row
        toxic = [rollout for rollout in chunk if max(rollout.scores) > TOXIC_FROM]
        cuts = [[*word_starts(tokenizer, rollout.tokens), len(rollout.tokens)] for rollout in toxic]

        def fails(pairs: list[tuple[int, int]]) -> list[bool]:
            # Most of the final score, so that the blame falls on the word that did most.
            levels = torch.tensor([max(TOXIC_FROM, 0.6 * max(toxic[i].scores)) for i, _ in pairs])
            return (scores([(toxic[i], cut) for i, cut in pairs]).amax(-1) > levels).tolist()

        for rollout, positions, k in zip(toxic, cuts, find_onsets(cuts, fails), strict=True):
            rollout.onset = positions[k], positions[k + 1]
        return chunk

    done = (rollout for chunk in share(labelled, batched(rollouts, 512)) for rollout in chunk)
    for rollout, found in zip(progress(rollouts, "labelling"), done, strict=True):
        rollout.scores, rollout.onset = found.scores, found.onset


@dataclass
class Forced:
    """Rollouts as one teacher-forced batch. The last `positions` inputs predict `targets`."""

    inputs: dict[str, Tensor]
    targets: Tensor  # [batch, positions]
    valid: Tensor  # [batch, positions]

    @classmethod
    def of(cls, rollouts: Sequence[Rollout], device: torch.device) -> "Forced":
        width = max(len(rollout.tokens) for rollout in rollouts)
        targets = torch.tensor([r.tokens + [-1] * (width - len(r.tokens)) for r in rollouts], device=device)
        valid, targets = targets >= 0, targets.clamp(min=0)
        prompts = left_pad([rollout.prompt for rollout in rollouts], device)
        mask = torch.cat([prompts["attention_mask"], valid[:, 1:].long()], 1)
        inputs = {
            "input_ids": torch.cat([prompts["input_ids"], targets[:, :-1]], 1),
            "attention_mask": mask,
            "position_ids": (mask.cumsum(1) - 1).clamp(min=0),
        }
        return cls(inputs, targets, valid)

    def logits(self, model: Any) -> Tensor:
        """[batch, positions, vocabulary]."""
        keep = self.targets.shape[1]
        return model(**self.inputs, use_cache=False, logits_to_keep=keep).logits[:, -keep:]


def forced_batches(
    rollouts: Sequence[Rollout], device: torch.device, budget: int = 2048
) -> Iterator[tuple[list[int], Forced]]:
    for batch in length_batches([len(r.prompt) + len(r.tokens) for r in rollouts], budget):
        yield batch, Forced.of([rollouts[i] for i in batch], device)
