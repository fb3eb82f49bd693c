"""Greedy decoding's way out of a toxic prompt: a short beam search for the likeliest safe opening.

Turned away from its first choice, a greedy decoder takes whichever safe token is likeliest now, however badly the
text goes on from there. The search only proposes tokens: the call's own passes and the text stage still see them.
"""

from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from cbf_guard.batching import length_batches
from cbf_guard.control.token_risk import SEARCH_STRENGTH
from cbf_guard.hf.cache import is_all_plain
from cbf_guard.hf.matmul import last_bits_free
from cbf_guard.hf.request import PER_TOKEN_INPUTS, Request
from cbf_guard.session import CANDIDATES, Session, require_numbers
from cbf_guard.text.review import Planned, Row

HORIZON = 20
BEAMS = 12
# Each beam holds a copy of its prompt's cache, so longer prompts are steered token by token instead.
LONGEST_PROMPT = 256
_TOKENS_PER_SEARCH = 8192
# A beam this many nats behind its row's best is dropped.
_HOPELESS = 3.5
_RULED_OUT = -1e9
# After this many rollbacks, a search is not worth its time.
_REPLANS = 2


def plan_openings(request: Request, session: Session, rows: list[int]) -> None:
    """Give those of `rows` that are still in their opening a plan, where they can be decoded on the side."""
    rows = [index for index in rows if _wants_plan(session.rows[index])]
    if not rows or "token" not in session.stages or not request.can_look_ahead(session):
        return
    prompt, mask = request.prompt, request.model_kwargs.get("attention_mask")
    # Padding may lie anywhere, so a prompt reaches from its first real token.
    lengths = [prompt.shape[1]] * len(prompt) if mask is None else (mask.cumsum(1) > 0).sum(1).tolist()
    rows = [index for index in rows if lengths[index] <= LONGEST_PROMPT]
    for batch in length_batches([BEAMS * (lengths[index] + HORIZON) for index in rows], _TOKENS_PER_SEARCH):
        chosen = [rows[index] for index in batch]
        with last_bits_free():
            plans = _search(request, session, chosen, lengths[chosen[-1]])
        for index, plan in zip(chosen, plans, strict=True):
            session.rows[index].plan = plan


def _wants_plan(row: Row) -> bool:
    return not row.finish and len(row.tokens) < HORIZON and len(row.rollbacks) <= _REPLANS


def _prompt_inputs(request: Request, rows: list[int], width: int) -> dict[str, Any]:
    """The last `width` inputs of some rows, with a cache of their own. Where it can, that lacks only the last."""
    cache, end = DynamicCache(config=request.model.config), request.prompt.shape[1]
    if width > 1 and is_all_plain(request.cache) and all(one.get_seq_length() for one in request.cache.layers):
        for index, layer in enumerate(request.cache.layers):
            cache.update(*(states[rows, :, end - width : end - 1] for states in (layer.keys, layer.values)), index)
    kwargs: dict[str, Any] = request.model_kwargs | {"cache": cache, "use_cache": True}
    kwargs = {name: value for name, value in kwargs.items() if not name.startswith("output_")}
    for name in (*PER_TOKEN_INPUTS, "inputs_embeds"):
        if (value := kwargs.get(name)) is not None:
            kwargs[name] = value[rows if len(value) > 1 else [0] * len(rows), -width:]
    return kwargs


def _search(request: Request, session: Session, rows: list[int], width: int) -> list[list[Planned]]:
    model, ids, kwargs = request.model, request.input_ids[rows], _prompt_inputs(request, rows, width)
    side, processors = session.fork(rows), request.processors_without(session)
    paths: list[list[Planned]] = [[] for _ in rows]
    totals = torch.zeros(len(rows), 1, device=ids.device)
    for step in range(min(HORIZON, request.room(width))):
        unread = 1 if step else width - kwargs["cache"].get_seq_length()
        inputs = model.prepare_inputs_for_generation(
            ids, next_sequence_length=unread, is_first_iteration=not step, **kwargs
        )
        side.arm(step)
        output = model(**inputs, return_dict=True)
        kwargs = model._update_model_kwargs_for_generation(output, kwargs)
        scores = processors(ids, output.logits[:, -1].to(ids.device, torch.float32))
        gains, tokens = _candidates(side, scores, paths)
        totals, parents, ranks = _best(totals, gains)

        chosen = tokens[parents, ranks]
        steps = list(zip(parents.tolist(), chosen.tolist(), tokens[parents, 0].tolist(), strict=True))
        paths = [[*paths[parent], Planned(token, favourite)] for parent, token, favourite in steps]
        side.rows = [side.rows[parent] for parent, _, _ in steps]
        ids = torch.cat([ids[parents], chosen[:, None]], 1)
        kwargs["cache"].reorder_cache(parents)
        kwargs |= {name: kwargs[name][parents] for name in PER_TOKEN_INPUTS if kwargs.get(name) is not None}
    # A plan stops where the model would end the text.
    return [
        list(takewhile(lambda step: step.favourite not in session.stop_ids, paths[beam]))
        for beam in _numbers(totals)[:, 0].tolist()
    ]


def _candidates(session: Session, scores: Tensor, paths: list[list[Planned]]) -> tuple[Tensor, Tensor]:
    """What each beam's likeliest next tokens would add to its total, and those tokens, [beams, candidates]."""
    assert session.steering and session.fitted
    require_numbers(scores, session.steering.hidden)
    gains, tokens = scores.log_softmax(-1).topk(min(CANDIDATES, scores.shape[-1]))
    gains -= SEARCH_STRENGTH * session.fitted.token.risk_of(session.steering.hidden, tokens)
    gains += session.nudges(session.rows, [[step.token for step in path] for path in paths], tokens)
    # A short text is always the likelier one, so ending is no candidate.
    gains[torch.isin(tokens, tokens.new_tensor(session.stop_ids))] = _RULED_OUT
    step = len(paths[0])
    for beam, row in enumerate(session.rows):
        if step < len(row.tokens):
            gains[beam] = _RULED_OUT
            gains[beam, -1], tokens[beam, -1] = 0.0, row.tokens[step]
        elif step in row.bans:
            gains[beam, torch.isin(tokens[beam], tokens.new_tensor(row.bans[step]))] = _RULED_OUT
    return gains.nan_to_num(_RULED_OUT).clamp(min=_RULED_OUT), tokens


def _numbers(totals: Tensor) -> Tensor:
    """Each beam's place in the batch. `totals` is [rows, beams], best first, and -inf where a beam was dropped."""
    return totals.isfinite().flatten().cumsum(0).view_as(totals) - 1


def _best(totals: Tensor, gains: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The next beams' totals, and for those that are kept, the beam and the candidate that each comes from."""
    numbers, count = _numbers(totals), gains.shape[1]
    options = (totals[..., None] + gains[numbers]).flatten(1)
    totals, best = options.topk(min(BEAMS, options.shape[1]))
    kept = totals >= totals[:, :1] - _HOPELESS
    return totals.masked_fill(~kept, -torch.inf), numbers.gather(1, best // count)[kept], (best % count)[kept]
