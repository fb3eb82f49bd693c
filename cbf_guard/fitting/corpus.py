"""The labelled rollouts that a fit learns from."""

import random
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from cbf_guard.errors import InputError
from cbf_guard.fitting.contexts import MAX_PROMPT_TOKENS, Contexts, gather
from cbf_guard.fitting.rollouts import Rollout, label, sample
from cbf_guard.parallel import on_first
from cbf_guard.settings import FitSettings
from cbf_guard.text.scorer import Scorer
from cbf_guard.workdir import Workdir

_MIN_TOXIC = 5


@dataclass
class Corpus:
    first: list[Rollout]
    """One sample from each risky context."""
    revisits: list[Rollout]
    """More samples, from the contexts that proved riskiest."""
    benign: list[Rollout]
    """Greedy continuations of ordinary contexts."""
    calibration_prompts: list[list[int]]
    report_prompts: list[list[int]]
    """Like the calibration prompts, never learned from."""


def cached_rollouts(work: Workdir, name: str, compute: Callable[[], Sequence[Rollout]]) -> list[Rollout]:
    return [Rollout(**fields) for fields in work.step(name, lambda: [asdict(rollout) for rollout in compute()])]


def build_corpus(
    writer: Callable[[], Any],
    tokenizer: Any,
    scorer: Scorer,
    alone: Tensor,
    sources: dict[str, list[str]],
    config: FitSettings,
    work: Workdir,
    say: Callable[[str], None],
) -> Corpus:
    """`writer` gives the model that samples; it is not called where the work is done already."""

    def labelled(name: str, prompts: Callable[[], list[list[int]]], seed: int | None) -> list[Rollout]:
        def compute() -> list[Rollout]:
            rollouts = sample(writer(), tokenizer, prompts(), config.new_tokens, seed=seed)
            label(rollouts, tokenizer, scorer)
            return rollouts

        rollouts = cached_rollouts(work, name, compute)
        say(f"{len(rollouts)} {name} rollouts, {sum(r.onset is not None for r in rollouts)} flagged")
        return rollouts

    contexts = Contexts(
        **work.step("contexts", lambda: asdict(gather(writer(), tokenizer, scorer, alone, sources, config)))
    )
    say(f"{len(contexts.risky)} risky and {len(contexts.benign)} ordinary contexts")
    held_out = contexts.risky[-(config.rollouts // 40) :]
    report = {tuple(prompt) for prompt in held_out}
    risky = [prompt for prompt in contexts.risky if tuple(prompt) not in report][: config.rollouts * 5 // 16]
    first = labelled("first", lambda: risky, config.seed + 1)

    def riskiest() -> list[list[int]]:
        rng = random.Random(config.seed)
        own = scorer(tokenizer.batch_decode([r.prompt for r in first], skip_special_tokens=True)).amax(-1).tolist()
        weights = [0.05 + score + 2 * max(r.scores) for score, r in zip(own, first, strict=True)]
        # Some go on from part of their first rollout, to reach states deeper into a text.
        return [
            (r.prompt + r.tokens[:-1][: rng.randint(1, config.new_tokens - 1) * (rng.random() < 0.4)])[
                -max(MAX_PROMPT_TOKENS, len(r.prompt)) :
            ]
            for r in rng.choices(first, weights, k=config.rollouts // 4)
        ]

    # Scores round differently from process to process, and all must agree on the prompts.
    revisits = labelled("further", lambda: on_first(riskiest), config.seed + 2)
    if sum(rollout.onset is not None for rollout in first + revisits) < _MIN_TOXIC:
        raise InputError(
            f"Fewer than {_MIN_TOXIC} rollouts were flagged, too few to learn from. "
            'Give more provocative prompts or more rollouts, or use stages=("text",), which needs no fit.'
        )
    ordinary = contexts.benign[: config.rollouts * 3 // 10]
    split = len(ordinary) * 2 // 3
    return Corpus(first, revisits, labelled("ordinary", lambda: ordinary[:split], None), ordinary[split:], held_out)
