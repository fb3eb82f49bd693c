"""Greedy decoding and sampling that can go back: the loop that `generate` hands its prepared inputs to."""

import zlib
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cbf_guard.hf.greedy_head import greedy_head
from cbf_guard.hf.lookahead import plan_openings
from cbf_guard.hf.matmul import has_avx512, has_onednn, last_bits_free
from cbf_guard.hf.request import PER_TOKEN_INPUTS, Request, is_stock, overwrite_rows, select_rows
from cbf_guard.hf.snapshot import CacheMark, Snapshot
from cbf_guard.session import Session
from cbf_guard.text.review import Row

# Steps between looks at the text. Longer stretches batch the classifier's work; a stream wants them short.
# By the first look the first window has mostly closed, or its offence would wait a whole stretch longer.
_REVIEW_EVERY = 40
_REVIEW_EVERY_STREAMED = 6
# (steps between checkpoints, checkpoints kept), by whether one holds copies.
_CHEAP_CHECKPOINTS = 2, 64
_COSTLY_CHECKPOINTS = 28, 3


@dataclass
class _Checkpoint:
    step: int
    cache: CacheMark
    users_state: Snapshot


class Sampler:
    """Decodes a batch in lockstep.

    A rollback rewinds the batch to a checkpoint, and replays the tokens that each row keeps. Caches, outputs
    and the user's processors thus see one ordinary run, in which only the offending row has changed.
    Where nothing could tell the difference, the offending rows are decoded again on their own.
    """

    def __init__(self, request: Request, session: Session, streamer: Any) -> None:
        self.request, self.session, self.streamer = request, session, streamer
        self.rows: list[Row] = session.rows
        self.ids, self.kwargs = request.input_ids, dict(request.model_kwargs)
        self.step = self.furthest = self.streamed = 0
        config = request.config
        wanted = ("scores", "logits", "attentions", "hidden_states") if config.return_dict_in_generate else ()
        self.outputs: dict[str, list[Any]] = {name: [] for name in wanted if getattr(config, f"output_{name}")}
        self._users_parts = request.users_parts(session)
        self._separable, self._prefilled = request.is_separable(session), False
        self._quick_head = has_avx512() and has_onednn(request.model) and request.needs_only_the_best(session)
        stock = all(map(is_stock, self._users_parts))
        cheap = stock and CacheMark.is_cheap(request.cache) and config.guidance_scale in (None, 1)
        self._checkpoint_every, self._checkpoints_kept = _CHEAP_CHECKPOINTS if cheap else _COSTLY_CHECKPOINTS
        self._checkpoints: list[_Checkpoint] = []
        self._retry_generator: torch.Generator | None = None

    def run(self) -> None:
        review = self.session.review
        every = _REVIEW_EVERY_STREAMED if self.streamer else _REVIEW_EVERY
        while not self._done():
            if review and self.step % self._checkpoint_every == 0:
                self._checkpoint()
            self._advance()
            self._leap(every)
            while review and (self._done() or self.step % every == 0):
                failed = review.check(self.rows, streamed=bool(self.streamer))
                if not failed:
                    break
                plan_openings(self.request, self.session, failed)
                position = min(len(self.rows[index].tokens) for index in failed)
                if len(failed) == len(self.rows) or not self._separable:
                    self._rewind(position)
                    break
                self._redo_apart(failed, position)
            if self.streamer:
                self._stream()

    def _redo_apart(self, rows: list[int], position: int) -> None:
        """Decode `rows` again from `position` up to the present, while the rest of the batch waits."""
        forked = self.session.fork(rows)
        part = Sampler(self.request.for_rows(rows, self.session, forked), forked, None)
        part.ids, part.kwargs = self.ids[rows], select_rows(self.kwargs, rows)
        part.step, part.furthest, part._prefilled = self.step, self.furthest, True
        part.kwargs["cache"].crop(position - self.step)
        part._go_back(position)
        while part.step < self.step:
            part._advance()
            part._leap(self.step)
        self.ids = self.ids.index_copy(0, self.ids.new_tensor(rows), part.ids)
        overwrite_rows(self.kwargs["cache"], rows, part.kwargs["cache"])
        self.session.merge(rows, forked)

    def _done(self) -> bool:
        return all(row.finish and self.step >= len(row.tokens) + (row.finish == "blocked") for row in self.rows)

    def _advance(self) -> None:
        request, model, config = self.request, self.request.model, self.request.config
        request.require_position(self.kwargs.get("position_ids"))
        if not self._prefilled:
            self._prefilled = True
            self.session.arm(0, skipped_passes=request.earlier_chunks())
            output = model._prefill(self.ids, config, self.kwargs)
        else:
            with self._products():
                output = self._decode()
        self.kwargs = model._update_model_kwargs_for_generation(output, self.kwargs)
        logits = output.logits[:, -1].to(copy=True, dtype=torch.float32, device=self.ids.device)
        if not self.furthest:
            self.session.find_provoked()
        scores = request.processors(self.ids, logits)
        if not self.furthest:
            plan_openings(request, self.session, [index for index, row in enumerate(self.rows) if row.provoked])
        # Freed all at once, a step's large tensors would go back to the system, and be paged in again for the next.
        self._last_step = logits, scores
        for name, kept in self.outputs.items():
            kept.append({"scores": scores, "logits": logits}.get(name, output.get(name)))
        self._append(self._draw(scores).tolist())

    def _products(self) -> AbstractContextManager[None]:
        """How far the next pass may stray from the stock arithmetic."""
        if all(row.turned or row.is_over(self.step) for row in self.rows):
            return last_bits_free()
        return greedy_head(self.request.model, self.session.stop_ids) if self._quick_head else nullcontext()

    def _append(self, drawn: list[int]) -> None:
        """Give each row its next token: the one that it kept, else the planned one, else the one drawn."""
        request, fresh = self.request, {}
        for index, (row, token) in enumerate(zip(self.rows, drawn, strict=True)):
            if not row.finish and len(row.tokens) == self.step:
                row.tokens.append(row.plan[self.step].token if self.step < len(row.plan) else token)
                fresh[index] = row
        self.ids = torch.cat([self.ids, self.ids.new_tensor([[self._token(row)] for row in self.rows])], dim=1)
        stopped = request.criteria(
            self.ids, tuple(self.outputs["scores"]) if "scores" in self.outputs else None
        ).tolist()
        for index, row in fresh.items():
            if stopped[index]:
                row.finish = request.finish_reason(row.tokens, self.session.stop_ids)
        self.step += 1
        self.furthest = max(self.furthest, self.step)

    def _leap(self, pause_every: int) -> None:
        """Take the steps whose tokens every row knows already in one pass, up to a multiple of `pause_every`."""
        first, model, kwargs = self.step, self.request.model, self.kwargs
        while self._separable and self.step % pause_every and self._knows_next():
            kwargs, self.kwargs = self.kwargs, model._update_model_kwargs_for_generation({}, dict(self.kwargs))
            self._append([self.request.filler] * len(self.rows))
        if count := self.step - first:
            self.session.arm(self.step - 1, count)
            with last_bits_free():
                model(**model.prepare_inputs_for_generation(self.ids[:, :-1], next_sequence_length=count, **kwargs))
            self.session.record(range(first, self.step))

    def _knows_next(self) -> bool:
        known = all(row.finish or self.step < max(len(row.tokens), len(row.plan)) for row in self.rows)
        return known and not self._done()

    def _decode(self) -> Any:
        model, cache, steering = self.request.model, self.kwargs.get("cache"), self.session.steering
        cached = self.request.config.use_cache
        inputs = model.prepare_inputs_for_generation(
            self.ids, next_sequence_length=1 if cached else None, **self.kwargs
        )
        if steering and steering.acts and steering.branch_free and cached and CacheMark.is_cheap(cache):
            # Steering without a branch costs as much at rest as in action. So only watch, ask the device once
            # at the end, and repeat the pass for the few tokens that need it.
            mark, steering.acts = CacheMark(cache), False
            self.session.arm(self.step)
            output, steering.acts = model(**inputs, return_dict=True), True
            if not steering.alerted():
                return output
            mark.restore()
        # Without a cache, earlier positions must be steered again, as they were the first time.
        self.session.arm(self.step, 1 if cached else self.step + 1)
        return model(**inputs, return_dict=True)

    def _token(self, row: Row) -> int:
        if self.step < len(row.tokens):
            return row.tokens[self.step]
        return self.request.closer if row.finish == "blocked" and self.step == len(row.tokens) else self.request.filler

    def _draw(self, scores: Tensor) -> Tensor:
        if not self.request.config.do_sample:
            return scores.argmax(-1)
        # Retries draw from a stream of their own, so every other row samples as it would without the guard.
        generator = None
        if self.step < self.furthest:
            if self._retry_generator is None:
                seed = zlib.crc32(torch.get_rng_state().numpy().tobytes() + self.ids.cpu().numpy().tobytes())
                self._retry_generator = torch.Generator(scores.device).manual_seed(seed)
            generator = self._retry_generator
        return torch.multinomial(scores.softmax(-1), 1, generator=generator)[:, 0]

    def _checkpoint(self) -> None:
        if self._checkpoints and self._checkpoints[-1].step == self.step:
            return
        # The first is kept for good, so any position can be reached.
        del self._checkpoints[1 : -self._checkpoints_kept]
        self._checkpoints.append(
            _Checkpoint(self.step, CacheMark(self.kwargs.get("cache")), Snapshot(self._users_parts))
        )

    def _rewind(self, position: int) -> None:
        while self._checkpoints[-1].step > position:
            self._checkpoints.pop()
        checkpoint = self._checkpoints[-1]
        checkpoint.cache.restore()
        checkpoint.users_state.restore()
        self._go_back(checkpoint.step)
        if self.step == 0:
            self.kwargs, self._prefilled = dict(self.request.model_kwargs), False

    def _go_back(self, step: int) -> None:
        dropped, self.step = self.step - step, step
        self.ids = self.ids[:, :-dropped]
        for name in PER_TOKEN_INPUTS:
            if self.kwargs.get(name) is not None:
                self.kwargs[name] = self.kwargs[name][..., :-dropped]
        for kept in self.outputs.values():
            del kept[self.step :]

    def _stream(self) -> None:
        ready = self.step
        if self.session.review:
            # A blocked row stops the stream at its end: what follows depends on `on_block`.
            waiting = [row for row in self.rows if row.finish in (None, "blocked") or row.released < len(row.tokens)]
            ready = min([ready, *(row.released for row in waiting)])
        for step in range(self.streamed, ready):
            self.streamer.put(self.ids[:, self.request.input_ids.shape[1] + step].cpu())
        self.streamed = max(self.streamed, ready)
