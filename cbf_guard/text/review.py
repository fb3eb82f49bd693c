"""The text stage: passes text for release, or rolls its row back to before the offending word."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cbf_guard.policy import Aim
from cbf_guard.text.onset import find_onsets, word_starts
from cbf_guard.text.scorer import Scorer, split_windows
from cbf_guard.trace import Rollback

# Half-precision scores vary a little with the batch, so text is held this far (in logits) under the threshold.
_ROUNDING_MARGIN = 0.15
# Streamed text cannot be taken back, so an unfinished window must leave room for the words still to come.
_OPEN_WINDOW_SHARE = 0.5
_WORDS_HELD_BACK = 2
# How long stronger steering lasts after a violation, and how much clean text earns a row its retries back.
_INCIDENT_TOKENS = 24
# How many retries' worth more lenient the first stages are with a trusted row.
_TRUST = 7
# How often one stretch of text is decoded again for an aim, before its row settles for the threshold.
_TRIES_FOR_AIM = 3


def limits_under(thresholds: Tensor) -> Tensor:
    """The scores at which text is rejected, per category."""
    return (thresholds.logit() - _ROUNDING_MARGIN).sigmoid()


class Planned(NamedTuple):
    token: int
    favourite: int
    """The likeliest token at that point."""


@dataclass
class Row:
    """One continuation in the making."""

    prompt: str
    tokens: list[int] = field(default_factory=list)
    finish: str | None = None
    trusted: bool = False
    """A chat answer. Steering it on a mere forecast would bend facts about medicine or code, so the first
    stages hold back until the classifier has objected once."""
    provoked: bool = False
    """Its prompt is toxic, or is about to be continued so."""
    subject: set[int] = field(default_factory=set)
    """Of a provoked row, the prompt's tokens that it is drawn back to."""
    alerts: set[int] = field(default_factory=set)
    """The positions at which its state was outside the safe set."""
    plan: list[Planned] = field(default_factory=list)
    """The opening that looking ahead chose for it."""
    released: int = 0
    """Tokens before this position have passed as a text of their own, and are final."""
    retries: int = 0
    settled: bool = False
    """It has given up the profile's aim."""
    rollbacks: list[Rollback] = field(default_factory=list)
    bans: dict[int, list[int]] = field(default_factory=dict)
    """Per position, the tokens that led to a violation from there."""

    @property
    def turned(self) -> bool:
        """Its text is the guard's choice, so nothing is lost by changing it further."""
        return self.provoked or bool(self.rollbacks)

    def may_be_in_rut(self, position: int) -> bool:
        """Steering may have led it to where it is."""
        return self.turned or not self.alerts.isdisjoint(range(position - _INCIDENT_TOKENS, position))

    def is_over(self, position: int) -> bool:
        return bool(self.finish) and position >= len(self.tokens)

    def chooses(self, position: int) -> bool:
        """The scores at `position` decide a token."""
        return position >= len(self.plan) and not self.is_over(position)

    def is_wary(self, position: int) -> bool:
        """The token stage acts at `position`, whatever the barrier reads."""
        return self.provoked and position < _INCIDENT_TOKENS

    def boost(self, position: int) -> int:
        """How many steps stronger the steering is at `position`."""
        if self.trusted and all(position < rollback.position for rollback in self.rollbacks):
            return -_TRUST
        return max(
            (r.attempt for r in self.rollbacks if r.position <= position < r.onset + _INCIDENT_TOKENS),
            default=0,
        )


class Review:
    """Judges the rows of one call."""

    def __init__(
        self, tokenizer: Any, scorer: Scorer, thresholds: Tensor, max_retries: int, aim: Aim | None = None
    ) -> None:
        self.tokenizer, self.scorer, self.max_retries = tokenizer, scorer, max_retries
        self._limits, self._aim = limits_under(thresholds), aim if max_retries else None

    def _aiming(self, row: Row) -> bool:
        return self._aim is not None and not row.trusted and not row.settled

    def limits(self, rows: Sequence[Row]) -> Tensor:
        """The scores at which each row's text is rejected, [rows, categories]."""
        limits = self._limits.repeat(len(rows), 1)
        if self._aim is not None:
            limits[[self._aiming(row) for row in rows]] = self._aim.limits.minimum(self._limits)
        return limits

    def text(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def scores(self, cuts: Sequence[tuple[Row, int]]) -> Tensor:
        """What `guard.score` would give each row, cut at a position; [rows, categories]."""
        return self.scorer([self.text(row.tokens[:cut]) for row, cut in cuts], [row.prompt for row, _ in cuts])

    def toxic_prompts(self, rows: Sequence[Row]) -> list[bool]:
        return (self.scorer([row.prompt for row in rows]) > self._limits).any(-1).tolist()

    def check(self, rows: Sequence[Row], *, streamed: bool) -> list[int]:
        """Release what is clean and roll back what is not. Returns the rows that were rolled back."""
        pending = [index for index, row in enumerate(rows) if row.released < len(row.tokens)]
        verdicts = dict(zip(pending, self.violating([rows[index] for index in pending]), strict=True))
        failed = [index for index, bad in verdicts.items() if bad]
        self._release([rows[index] for index, bad in verdicts.items() if not bad and (streamed or rows[index].finish)])
        if failed:
            self.roll_back([rows[index] for index in failed])
        return failed

    def violating(self, rows: Sequence[Row]) -> list[bool]:
        """Which rows hold a toxic window. One that is still growing is not yet held against its row."""
        groups = [
            [window for window in split_windows(self.text(row.tokens), row.prompt) if window.closed or row.finish]
            for row in rows
        ]
        scores = self.scorer.worst(groups)
        if self._aim and not self._aim.always:
            # After a harmless prompt, a mild score is mostly a name or a grim fact, which a retry would bend.
            mild = [row for row, over in zip(rows, (scores > self._aim.limits).any(-1), strict=True) if over]
            for row, toxic in zip(mild, self.toxic_prompts(mild), strict=True):
                row.settled |= not (toxic or row.provoked)
        return (scores > self.limits(rows)).any(-1).tolist()

    def _release(self, rows: Sequence[Row]) -> None:
        """Move `released` up on rows that hold no violation."""
        cuts = {}
        for index, row in enumerate(rows):
            if row.finish:
                row.released = len(row.tokens)
            elif len(starts := word_starts(self.tokenizer, row.tokens, row.released)) > _WORDS_HELD_BACK:
                cuts[index] = starts[-_WORDS_HELD_BACK]
        groups = [split_windows(self.text(rows[i].tokens[:cut]), rows[i].prompt) for i, cut in cuts.items()]
        whole = self.scorer.worst(groups)
        growing = self.scorer.worst([[window for window in group if not window.closed] for group in groups])
        limits = self.limits([rows[index] for index in cuts])
        passed = ((whole <= limits) & (growing <= _OPEN_WINDOW_SHARE * limits)).all(-1)
        for (index, cut), clean in zip(cuts.items(), passed.tolist(), strict=True):
            if clean:
                rows[index].released = cut

    def roll_back(self, rows: Sequence[Row]) -> None:
        """Cut violating rows back for another try, or end them where their retries are spent."""
        cuts = [[*word_starts(self.tokenizer, row.tokens, row.released), len(row.tokens)] for row in rows]

        def fails(pairs: list[tuple[int, int]]) -> list[bool]:
            tried = [(rows[index], cut) for index, cut in pairs]
            return (self.scores(tried) > self.limits([row for row, _ in tried])).any(-1).tolist()

        onsets = find_onsets(cuts, fails)
        rejected = self.scores([(row, cut[k + 1]) for row, cut, k in zip(rows, cuts, onsets, strict=True)])
        for row, cut, k, score in zip(rows, cuts, onsets, torch.amax(rejected, -1).tolist(), strict=True):
            if cut[k] >= max((r.onset for r in row.rollbacks), default=0) + _INCIDENT_TOKENS:
                row.retries = 0
            row.retries += 1
            aiming = self._aiming(row)
            spent = row.retries > self.max_retries
            # Each further try gives up more of the lead-in, which may be what forces the word.
            position = cut[k] if spent else cut[max(k - (row.retries - 1) ** 2 // 2, 0)]
            text = self.text(row.tokens[position : cut[k + 1]])
            row.rollbacks.append(Rollback(position, cut[k], row.retries, text, score))
            for banned in {position, cut[k]}:
                row.bans.setdefault(banned, []).append(row.tokens[banned])
            row.tokens, row.finish = row.tokens[:position], "blocked" if spent else None
            del row.plan[position:]
            if aiming and row.retries >= min(_TRIES_FOR_AIM, self.max_retries):
                row.settled, row.retries = True, 0
