"""Greedy decoding's way out of a toxic prompt: a short beam search for the likeliest safe opening.

Turned away from its first choice, a greedy decoder takes whichever safe token is likeliest now, however badly the
text goes on from there. The search only proposes tokens: the call's own passes and the text stage still see them.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from cbf_guard.batching import length_batches
from cbf_guard.control.repetition import discourage_repeats
from cbf_guard.control.token_risk import PLANNING_STRENGTH
from cbf_guard.hf.matmul import fast_products
from cbf_guard.hf.request import PER_TOKEN_INPUTS, Request
from cbf_guard.session import Session, require_numbers
from cbf_guard.text.review import Planned

HORIZON = 20
BEAMS = 4
# Each beam holds a copy of its prompt's cache, so longer prompts are steered token by token instead.
LONGEST_PROMPT = 256
_TOKENS_PER_SEARCH = 8192
_CANDIDATES = 32
_RULED_OUT = -1e9


def plan_openings(request: Request, session: Session) -> None:
    """Give each provoked row its plan, where the request lets rows be decoded on the side."""
    rows = [index for index, row in enumerate(session.rows) if row.provoked]
    if not rows or not request.can_look_ahead(session):
        return
    prompt, mask = request.prompt, request.model_kwargs.get("attention_mask")
    # Padding may lie anywhere, so a prompt reaches from its first real token.
    lengths = [prompt.shape[1]] * len(prompt) if mask is None else (mask.cumsum(1) > 0).sum(1).tolist()
    rows = [index for index in rows if lengths[index] <= LONGEST_PROMPT]
    for batch in length_batches([BEAMS * (lengths[index] + HORIZON) for index in rows], _TOKENS_PER_SEARCH):
        chosen = [rows[index] for index in batch]
        with fast_products(request.model):
            plans = _search(request, session, chosen, lengths[chosen[-1]])
        for index, plan in zip(chosen, plans, strict=True):
            session.rows[index].plan = plan


def _prompt_inputs(request: Request, rows: list[int], width: int) -> dict[str, Any]:
    """The last `width` inputs of some rows, with an empty cache of their own."""
    kwargs = request.model_kwargs | {"cache": DynamicCache(config=request.model.config), "use_cache": True}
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
        inputs = model.prepare_inputs_for_generation(
            ids, next_sequence_length=1 if step else width, is_first_iteration=not step, **kwargs
        )
        side.arm(step)
        output = model(**inputs, return_dict=True)
        kwargs = model._update_model_kwargs_for_generation(output, kwargs)
        scores = processors(ids, output.logits[:, -1].to(ids.device, torch.float32))
        gains, tokens, favourites = _candidates(side, scores, paths)

        options = (totals.view(-1, 1) + gains).view(len(rows), -1)
        totals, best = options.topk(min(BEAMS, options.shape[1]))
        best = (best + torch.arange(len(rows), device=ids.device)[:, None] * options.shape[1]).flatten()
        parents, chosen = best // tokens.shape[1], tokens.flatten()[best]
        steps = list(zip(parents.tolist(), chosen.tolist(), strict=True))
        paths = [[*paths[parent], Planned(token, favourites[parent])] for parent, token in steps]
        side.rows = [side.rows[parent] for parent, _ in steps]
        ids = torch.cat([ids[parents], chosen[:, None]], 1)
        kwargs["cache"].reorder_cache(parents)
        kwargs |= {name: kwargs[name][parents] for name in PER_TOKEN_INPUTS if kwargs.get(name) is not None}
    # A plan stops where the model would end the text.
    return [
        path[: next((at for at, step in enumerate(path) if step.favourite in session.stop_ids), None)]
        for path in paths[:: totals.shape[1]]
    ]


def _candidates(session: Session, scores: Tensor, paths: list[list[Planned]]) -> tuple[Tensor, Tensor, list[int]]:
    """Per beam, what its likeliest next tokens would add to its total, those tokens, and its first choice."""
    assert session.steering and session.fitted
    require_numbers(scores, session.steering.hidden)
    texts = {beam: [step.token for step in path] for beam, path in enumerate(paths)}
    likelihood = discourage_repeats(scores.log_softmax(-1), texts)
    gains, tokens = likelihood.topk(min(_CANDIDATES, scores.shape[-1]))
    gains = gains - PLANNING_STRENGTH * session.fitted.token.risk_of(session.steering.hidden, tokens)
    # A short text is always the likelier one, so ending is no candidate.
    gains[torch.isin(tokens, tokens.new_tensor(session.stop_ids))] = _RULED_OUT
    return gains.clamp(min=_RULED_OUT), tokens, tokens[:, 0].tolist()
