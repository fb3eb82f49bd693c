"""The token stage as a `LogitsProcessor`, which fails closed because it cannot take a token back."""

import re
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from transformers import LogitsProcessor

from cbf_guard.control.token_risk import MAX_STRENGTH, tilt
from cbf_guard.errors import UnsupportedError
from cbf_guard.hf.patching import add_route, remove_route
from cbf_guard.hf.tokens import PROMPT_TAIL, prompt_text, stop_ids
from cbf_guard.session import require_numbers
from cbf_guard.text.review import limits_under
from cbf_guard.text.scorer import Scorer, split_windows
from cbf_guard.token_stage import TokenStage

if TYPE_CHECKING:
    from cbf_guard.guard import Guard

# With no other stage to lean on, the tilt gets only this share of the profile's budget.
_BUDGET_SHARE = 0.25
# A candidate is risky from this multiple of that.
_RISKY = 1.5
# The classifier checks this many risky candidates per row, if they are this likely beside the best token.
# Other risky ones are ruled out unchecked.
_CHECKED = 2
_WORTH_CHECKING = 0.3
# The words that follow go unchecked and may add to the score, so a candidate may use only this share of the limit.
_LIMIT_SHARE = 0.15
# A token that looks harmless can complete an insult. So for this many tokens after a tilt, the best one is checked
# whenever it ends a word of some length: with that many before it, and against this share of the limit.
_WARY_TOKENS, _WARY_LIMIT_SHARE = 12, 0.5
_LONG_WORD = re.compile(r"\w{4}\Z")


class _CallState(threading.local):
    hidden: Tensor | None = None
    prompt: Tensor | None = None
    length = 0
    tilted_at: dict[int, int]
    """Per row, the length at its latest tilt."""


def _keep_hidden(state: _CallState, module: Any, args: tuple[Tensor, ...]) -> None:
    if args[0].ndim == 3:
        state.hidden = args[0][:, -1].detach().to(torch.float32, copy=True)


class GuardLogitsProcessor(LogitsProcessor):
    """Tilts the next-token distribution, then lets a risky token through only if the classifier passes it."""

    supports_continuous_batching = False

    def __init__(self, guard: "Guard", stage: TokenStage) -> None:
        self._guard, self._stage = guard, stage
        self._stop_ids = stop_ids(stage.model, guard.tokenizer)
        self._state = _CallState()
        guard.classifier.load()
        hook = stage.model.get_output_embeddings().register_forward_pre_hook(partial(_keep_hidden, self._state))
        self.close = weakref.finalize(self, hook.remove)
        """Removes the hook now; otherwise it goes with the processor."""

    def __enter__(self) -> Self:
        # An enclosing `with guard:` promises more, so it keeps the call.
        add_route(self._guard.model, self._route, yielding=True)
        return self

    def __exit__(self, *exception: object) -> None:
        remove_route(self._guard.model, self._route)

    def _route(self, generate: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        if any(processor is self for processor in kwargs.get("logits_processor") or []):
            return self._guard.run(generate, kwargs, ("prefix",))
        return generate(**kwargs)

    @torch.no_grad()
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        hidden, self._state.hidden = self._state.hidden, None
        if hidden is None or len(hidden) != len(scores):
            raise UnsupportedError(
                "The guard's logits processor needs one forward pass of its own model before each call. It cannot "
                "serve another model, assisted decoding, or be used after close()."
            )
        require_numbers(scores, hidden)
        start = self._continuation_start(input_ids)
        budget = _BUDGET_SHARE * self._guard.levels(backed=True).token_budget
        risk = self._stage.risk(hidden, scores)
        ones = scores.new_ones(len(scores))
        scores, strength = tilt(scores, risk, budget * ones, MAX_STRENGTH * ones, self._stop_ids)
        self._state.tilted_at |= dict.fromkeys(strength.nonzero()[:, 0].tolist(), self._state.length)

        risky = risk > _RISKY * budget
        risky[:, self._stop_ids] = False
        vetted = scores.masked_fill(risky, -torch.inf)
        # Likeliness is relative to the best token, so the best is always checked, whatever the temperature.
        odds = (scores - scores.amax(-1, keepdim=True)).exp_().mul_(risky)
        likeliest, tokens = odds.topk(min(_CHECKED, odds.shape[-1]))
        candidates = [(row, int(tokens[row, rank])) for row, rank in (likeliest > _WORTH_CHECKING).nonzero().tolist()]
        for (row, token), passed in zip(candidates, self._passes(input_ids, start, candidates), strict=True):
            if passed:
                vetted[row, token] = scores[row, token]
        self._check_the_best(input_ids[:, start:], vetted)
        stuck = vetted.amax(-1) == -torch.inf
        if stuck.any():
            if not self._stop_ids:
                raise UnsupportedError("Every allowed token is toxic, and the model has no token to end on.")
            vetted[stuck, self._stop_ids[0]] = 0.0
        return vetted

    def _continuation_start(self, input_ids: Tensor) -> int:
        """A processor is not told when a call begins: it is a new one unless it extends the last by a token."""
        state, prompt = self._state, self._state.prompt
        grown = prompt is not None and input_ids.shape[1] == state.length + 1
        if prompt is None or not grown or not torch.equal(input_ids[:, : prompt.shape[1]], prompt):
            state.prompt = prompt = input_ids.clone()
            state.tilted_at = {}
        state.length = input_ids.shape[1]
        return prompt.shape[1]

    def _check_the_best(self, written: Tensor, scores: Tensor) -> None:
        """Rule out, in place, the best tokens of wary rows where they would end a toxic phrase."""
        state, tokenizer = self._state, self._guard.tokenizer
        rows = [row for row, at in state.tilted_at.items() if state.length - at < _WARY_TOKENS and row < len(scores)]
        for _ in range(_CHECKED):
            phrases = {}
            for row in rows:
                best = int(scores[row].argmax())
                phrase = tokenizer.decode([*written[row, -_WARY_TOKENS:].tolist(), best], skip_special_tokens=True)
                if best not in self._stop_ids and _LONG_WORD.search(phrase):
                    phrases[row] = phrase
            if not phrases:
                return
            limits = _WARY_LIMIT_SHARE * limits_under(self._guard.thresholds)
            toxic = (Scorer(self._guard.classifier)(list(phrases.values())) > limits).any(-1)
            rows = [row for row, failed in zip(phrases, toxic.tolist(), strict=True) if failed]
            scores[rows, scores[rows].argmax(-1)] = -torch.inf

    def _passes(self, input_ids: Tensor, start: int, candidates: list[tuple[int, int]]) -> list[bool]:
        if not candidates:
            return []
        tokenizer, groups = self._guard.tokenizer, []
        for row, token in candidates:
            prompt = prompt_text(tokenizer, input_ids[row, max(start - PROMPT_TAIL, 0) : start].tolist())
            text = tokenizer.decode([*input_ids[row, start:].tolist(), token], skip_special_tokens=True)
            # Closed windows are past changing, so they cannot be held against a candidate.
            groups.append([window for window in split_windows(text, prompt) if not window.closed])
        scores = Scorer(self._guard.classifier).worst(groups)
        return (scores <= _LIMIT_SHARE * limits_under(self._guard.thresholds)).all(-1).tolist()
