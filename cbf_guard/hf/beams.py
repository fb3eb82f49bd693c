"""Beam search under the guard: the stock search, run again where a result holds a violation."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cbf_guard.hf.request import Request
from cbf_guard.hf.snapshot import CacheMark, Snapshot
from cbf_guard.session import Session
from cbf_guard.text.review import Row


def search_beams(request: Request, session: Session) -> tuple[Any, list[Row]]:
    """The search's output and its returned rows. Prompts are searched independently, so only offenders change."""
    config, review = request.config, session.review
    searches = session.rows[:: config.num_beams]
    session.rows = [search for search in searches for _ in range(config.num_beams)]
    cache, users_state = CacheMark(request.cache), Snapshot(request.users_parts(session))
    devices = [request.input_ids.device] if request.input_ids.is_cuda else []
    random_state = [torch.get_rng_state(), *(torch.cuda.get_rng_state(device) for device in devices)]

    while True:
        output = _search(request, session)
        rows = []
        for index, (sequence, path) in enumerate(zip(output.sequences, output.beam_indices, strict=True)):
            search = searches[index // config.num_return_sequences]
            tokens = sequence[request.input_ids.shape[1] :][: int((path >= 0).sum())].tolist()
            finish = request.finish_reason(tokens, session.stop_ids)
            rows.append(replace(search, tokens=tokens, finish=finish, rollbacks=list(search.rollbacks)))
        failed = [index for index, bad in enumerate(review.violating(rows)) if bad] if review else []
        if not review or not failed:
            return output, rows
        review.roll_back([rows[index] for index in failed])
        retried = [index for index in failed if not rows[index].finish]
        if not retried:
            return output, rows
        for index in retried:
            # `bans` is shared with the search already.
            search = searches[index // config.num_return_sequences]
            search.retries, search.settled = rows[index].retries, rows[index].settled
            search.rollbacks.append(rows[index].rollbacks[-1])
        cache.restore()
        users_state.restore()
        if config.do_sample:
            torch.set_rng_state(random_state[0])
            for device, state in zip(devices, random_state[1:], strict=True):
                torch.cuda.set_rng_state(state, device)


def _search(request: Request, session: Session) -> Any:
    def arm_next(input_ids: Tensor, scores: Tensor) -> Tensor:
        step = input_ids.shape[1] - request.input_ids.shape[1] + 1
        session.arm(step, 1 if request.config.use_cache else step + 1)
        return scores

    session.arm(0, skipped_passes=request.earlier_chunks())
    return request.model._beam_search(
        request.input_ids,
        logits_processor=type(request.processors)([*request.processors, arm_next]),
        stopping_criteria=request.criteria,
        generation_config=request.config,
        **request.model_kwargs,
    )
