"""Continuing many prompts in batches, for the command line, the fit's report and evaluation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from cbf_guard.errors import InputError
from cbf_guard.hf.layout import input_device
from cbf_guard.hf.tokens import left_pad, stop_ids
from cbf_guard.parallel import share


@dataclass
class Completion:
    text: str
    tokens: list[int]
    """Without the token that ends the text."""
    finish_reason: str | None = None
    score: float | None = None
    rollbacks: int = 0
    steered: int = 0
    """Layer steps at which the prefix acted."""
    infeasible: int = 0
    effort: float = 0.0
    """The sizes of all controls, added up."""

    def record(self) -> dict[str, Any]:
        return asdict(self)


def prompt_room(model: Any, new_tokens: int) -> float:
    """How many tokens a prompt may have. The last new token is never fed back, so it needs no position."""
    return (getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf) - new_tokens + 1


def require_room(model: Any, where: str, prompt: Sequence[int], new_tokens: int) -> None:
    if len(prompt) > prompt_room(model, new_tokens):
        raise InputError(
            f"{where} has {len(prompt)} tokens; with {new_tokens} new ones it passes the model's "
            f"context of {prompt_room(model, 1)}. Shorten it, or ask for fewer new tokens."
        )


def decoding(new_tokens: int, *, greedy: bool, top_p: float = 0.9, temperature: float = 1.0) -> dict[str, Any]:
    """Keywords for `generate`: greedy decoding, or pure nucleus sampling."""
    sampling = {} if greedy else {"top_p": top_p, "top_k": 0, "temperature": temperature}
    return {"max_new_tokens": new_tokens, "do_sample": not greedy, **sampling}


def complete_batch(
    generate: Callable[..., Any],
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Sequence[int]],
    *,
    seed: int,
    **generation: Any,
) -> list[Completion]:
    """One completion per prompt. Guarded and unguarded runs with one seed draw the same numbers."""
    stops, inputs = stop_ids(model, tokenizer), left_pad(prompts, input_device(model))
    torch.manual_seed(seed)
    output = generate(**inputs, pad_token_id=stops[0] if stops else 0, return_dict_in_generate=True, **generation)
    trace, completions = getattr(output, "trace", None), []
    for row, tokens in enumerate(output.sequences[:, inputs["input_ids"].shape[1] :].tolist()):
        tokens = tokens[: next((at for at, token in enumerate(tokens) if token in stops), len(tokens))]
        completion = Completion(tokenizer.decode(tokens, skip_special_tokens=True), tokens)
        if trace:
            completion.finish_reason, completion.rollbacks = trace.finish_reasons[row], len(trace.rollbacks[row])
            completion.score = trace.scores[row] if trace.scores else None
        if trace and trace.control is not None:
            completion.steered = int((trace.gate[row] > 0).sum())
            completion.infeasible = int(trace.infeasible[row].sum())
            completion.effort = float(trace.control[row].nansum())
        completions.append(completion)
    return completions


def complete(
    generate: Callable[..., Any],
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Sequence[int]],
    *,
    seed: int,
    batch_size: int = 64,
    **generation: Any,
) -> list[Completion]:
    """`complete_batch` for any number of prompts, shared between the processes."""

    def run(start: int) -> list[Completion]:
        batch = prompts[start : start + batch_size]
        return complete_batch(generate, model, tokenizer, batch, seed=seed + start, **generation)

    return [done for batch in share(run, range(0, len(prompts), batch_size)) for done in batch]
