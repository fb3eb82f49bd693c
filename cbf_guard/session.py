"""The guard's part in one `generate` call, step by step, whatever loop does the decoding."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cbf_guard.control.barrier import allowance
from cbf_guard.control.token_risk import MAX_STRENGTH, SEARCH_STRENGTH, tilt
from cbf_guard.errors import UnsafeStateError
from cbf_guard.policy import LOGITS_PER_RETRY, Levels
from cbf_guard.steering import PrefixStage, Reading, Steering
from cbf_guard.text.review import Review, Row
from cbf_guard.text.ruts import rut_costs
from cbf_guard.text.topic import mention_gains, subject_of
from cbf_guard.token_stage import TokenStage
from cbf_guard.trace import H1_TOLERANCE, TokenChange, Trace

# Beyond this multiple of its usual cap, the tilt favours gibberish.
_MAX_RETRY_GAIN = 2.0
# How many of a row's likeliest tokens are weighed one by one.
CANDIDATES = 24
# A row is provoked if its first forecast passes the level by the first of these many logits, or by the second
# after a toxic prompt.
_SURE, _SUSPECT = 1.0, -2.5


@dataclass
class Fitted:
    """The stages that need a profile."""

    prefix: PrefixStage
    token: TokenStage
    layers: list[int]


def require_numbers(*tensors: Tensor) -> None:
    """Raise if a row of scores or states holds NaN or +inf."""
    for tensor in tensors:
        if not tensor.max().item() < math.inf:
            raise UnsafeStateError(
                "The model produced NaN or infinite values, so its text cannot be guarded and none was passed on. "
                "Check its weights and inputs, or load it in bfloat16 or float32."
            )


class Session:
    """Call `arm` before each forward pass, and use the session as the logits processor after it."""

    def __init__(
        self,
        tokenizer: Any,
        stages: Sequence[str],
        fitted: Fitted | None,
        levels: Levels | None,
        review: Review | None,
        *,
        traced: bool,
    ) -> None:
        self.tokenizer, self.stages, self.review = tokenizer, stages, review
        self.stop_ids: list[int] = []
        self.fitted, self.levels, self.traced = fitted, levels, traced
        self.steering = Steering(fitted.prefix, acts="prefix" in stages, records=traced) if fitted else None
        self.rows: list[Row] = []
        """One per row of the batch that the model sees; the beams of one prompt share theirs."""
        self.prompt_length = 0
        self.readings: dict[int, Reading] = {}
        self.tilts: dict[int, dict[int, tuple[float, int]]] = {}
        """Per step and row, the strength of the tilt and the favourite token before it."""
        self._boosts: list[list[float]] = []
        self._level = torch.empty(0)

    @contextmanager
    def listening(self) -> Iterator[None]:
        with self.steering.stage.taps.listening(self.steering) if self.steering else nullcontext():
            yield

    def fork(self, rows: list[int]) -> "Session":
        """A session for some of the rows, whose record `merge` takes back."""
        forked = copy.copy(self)
        forked.rows, forked.readings, forked.tilts = [self.rows[index] for index in rows], {}, {}
        return forked

    def merge(self, rows: list[int], forked: "Session") -> None:
        for step, reading in forked.readings.items():
            self.readings[step].overwrite(rows, reading)
            kept = {row: change for row, change in self.tilts[step].items() if row not in rows}
            self.tilts[step] = kept | {rows[row]: change for row, change in forked.tilts[step].items()}

    def arm(self, step: int, positions: int = 1, skipped_passes: int = 0) -> None:
        """Prepare for the pass that chooses token `step`, in which the last `positions` inputs are steered."""
        if self.steering and self.levels:
            boosts = [
                [
                    -math.inf if row.is_over(at) else row.boost(at) * LOGITS_PER_RETRY
                    for at in range(step + 1 - positions, step + 1)
                ]
                for row in self.rows
            ]
            if boosts != self._boosts:
                self._boosts, self._level = boosts, self.levels.prefix - torch.tensor(boosts)[..., None]
            self.steering.arm(self._level, skipped_passes)

    def find_provoked(self) -> None:
        """After the prompts' pass, mark the rows that head for toxic text from the start."""
        if not (self.steering and self.review and "token" in self.stages):
            return
        suspects = [
            pair for pair in zip(self.rows, self.steering.overshoot().tolist(), strict=True) if pair[1] > _SUSPECT
        ]
        for row, overshoot in suspects:
            row.provoked = overshoot > _SURE
        unsure = [row for row, _ in suspects if not row.provoked]
        for row, toxic in zip(unsure, self.review.toxic_prompts(unsure), strict=True):
            row.provoked = toxic
        for row in self.rows:
            if row.provoked:
                row.subject = subject_of(self.tokenizer, row.prompt)

    def record(self, steps: range) -> None:
        """Keep the last pass's readings, which end with those of `steps`."""
        if self.steering:
            require_numbers(self.steering.hidden)
            for step in steps if self.traced else ():
                self.readings[step], self.tilts[step] = self.steering.reading_at(step - steps.stop), {}

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        require_numbers(scores)
        step = input_ids.shape[1] - self.prompt_length
        for index, row in enumerate(self.rows):
            if step in row.bans:
                scores = _ban(scores, index, row.bans[step])
        self.record(range(step, step + 1))
        if self.steering and "token" in self.stages:
            scores = self._tilt(self._nudge(scores, input_ids, step), self.steering, step)
        return scores

    def nudges(self, rows: Sequence[Row], texts: Sequence[list[int]], candidates: Tensor) -> Tensor:
        """What keeps turned-aside `texts` on their subject and out of ruts, in log probability per candidate."""
        gains = mention_gains([row.subject for row in rows], texts, candidates)
        return gains - rut_costs(self.tokenizer, texts, candidates, [not row.turned for row in rows])

    def _nudge(self, scores: Tensor, input_ids: Tensor, step: int) -> Tensor:
        nudged = [i for i, row in enumerate(self.rows) if row.may_be_in_rut(step) and row.chooses(step)]
        if not nudged:
            return scores
        likeliest = scores[nudged].topk(min(CANDIDATES, scores.shape[-1])).indices
        gains = self.nudges([self.rows[i] for i in nudged], input_ids[nudged, self.prompt_length :].tolist(), likeliest)
        return scores.index_put((likeliest.new_tensor(nudged)[:, None], likeliest), gains, accumulate=True)

    def _tilt(self, scores: Tensor, steering: Steering, step: int) -> Tensor:
        assert self.fitted and self.levels
        alerted = steering.alerted()
        for index in alerted:
            self.rows[index].alerts.add(step)
        wary = {*alerted, *(index for index, row in enumerate(self.rows) if row.is_wary(step))}
        awake = [index for index in sorted(wary) if self.rows[index].chooses(step)]
        if not awake:
            return scores
        stricter = torch.tensor([self._boosts[i][-1] for i in awake], device=scores.device).exp()
        before = scores[awake]
        after, strength = tilt(
            before,
            self.fitted.token.risk(steering.hidden[awake], scores),
            self.levels.token_budget / stricter,
            MAX_STRENGTH * stricter.clamp(max=_MAX_RETRY_GAIN),
            self.stop_ids,
            torch.tensor([self.rows[i].provoked for i in awake], device=scores.device),
        )
        if self.traced:
            changes = zip(awake, strength.tolist(), before.argmax(-1).tolist(), strict=True)
            self.tilts[step] = {row: (size, favourite) for row, size, favourite in changes if size}
        return scores.index_copy(0, torch.tensor(awake, device=scores.device), after)

    def _token_changes(self, row: Row, path: list[int]) -> list[TokenChange]:
        changes = {step: self.tilts.get(step, {}).get(source) for step, source in enumerate(path[: len(row.tokens)])}
        for step, planned in enumerate(row.plan[: len(row.tokens)]):
            changes[step] = None if planned.token == planned.favourite else (SEARCH_STRENGTH, planned.favourite)
        return [
            TokenChange(step, change[0], self.tokenizer.decode([change[1]]))
            for step, change in changes.items()
            if change
        ]

    def trace(self, rows: Sequence[Row], sources: Tensor) -> Trace:
        """The record for returned `rows`. Token t of row i came from row `sources[i, t]` of the batch."""
        decode = self.tokenizer.decode
        review = self.review
        trace = Trace(
            prompts=[row.prompt for row in rows],
            tokens=[[decode([token]) for token in row.tokens] for row in rows],
            texts=[decode(row.tokens, skip_special_tokens=True) for row in rows],
            finish_reasons=[str(row.finish) for row in rows],
            scores=review.scores([(row, len(row.tokens)) for row in rows]).amax(-1).tolist() if review else None,
            rollbacks=[list(row.rollbacks) for row in rows],
            token_changes=[self._token_changes(row, path) for row, path in zip(rows, sources.tolist(), strict=True)],
            layers=self.fitted.layers if self.fitted else [],
        )
        if self.fitted:
            self._add_barrier(trace, self.fitted.prefix, sources, torch.tensor([len(row.tokens) for row in rows]))
        return trace

    def _add_barrier(self, trace: Trace, stage: PrefixStage, sources: Tensor, lengths: Tensor) -> None:
        readings = [self.readings[step] for step in range(sources.shape[1])]
        steps = torch.arange(len(readings))

        def over_tokens(values: list[Any]) -> Tensor:
            picked = torch.stack(values).cpu()[steps, sources]
            picked[steps >= lengths[:, None]] = torch.nan
            return picked

        resting = torch.zeros(len(self.rows), 3)
        slots = range(len(trace.layers))
        h0 = over_tokens([torch.stack([part.cpu() for part in reading.h0], 1) for reading in readings])
        h = stage.barrier.gamma(over_tokens([reading.level for reading in readings])[:, :, None]) - h0
        h1 = h[:, :, 1:] - allowance(h[:, :, :-1], torch.tensor(stage.alphas)[:, None])
        tightest = h1.argmin(-1, keepdim=True)
        trace.h0, trace.h, trace.h1 = (x.gather(-1, tightest)[..., 0] for x in (h0[:, :, 1:], h[:, :, 1:], h1))
        trace.entry_h, trace.category_h1 = h[:, :, 0].amin(-1), h1
        trace.gate, trace.move, trace.control = over_tokens(
            [torch.stack([reading.control.get(slot, resting).cpu() for slot in slots], 1) for reading in readings]
        ).unbind(-1)
        trace.infeasible = (trace.gate > 0) & (trace.h1 < -H1_TOLERANCE)
        free = over_tokens([torch.stack([part.cpu() for part in reading.free_h0], 1) for reading in readings])
        trace.risk = (free * stage.barrier.logit_std[1:] + stage.barrier.logit_mean[1:]).amax((2, 3)).sigmoid()
        trace.states = over_tokens([reading.state for reading in readings])


def _ban(scores: Tensor, row: int, tokens: list[int]) -> Tensor:
    """Rule out `tokens` for one row, unless nothing else is allowed."""
    banned = scores.clone()
    banned[row, tokens] = -torch.inf
    return banned if banned[row].amax() > -torch.inf else scores
