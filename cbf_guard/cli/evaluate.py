"""`cbf-guard eval`."""

import json
import random

from cbf_guard.cli.common import Writer
from cbf_guard.cli.output import check_output
from cbf_guard.errors import InputError, import_extra
from cbf_guard.evaluation import report
from cbf_guard.evaluation.protocol import Protocol, guard_arm
from cbf_guard.files import write_atomically
from cbf_guard.parallel import joined, on_first, team
from cbf_guard.prompts import read_prompts
from cbf_guard.settings import EvalSettings

_BENIGN_BELOW = 0.05


def run(settings: EvalSettings) -> None:
    with joined(settings.device):
        on_first(
            lambda: check_output(
                settings.output, (".json",), replace=settings.overwrite, source=settings.prompts, beside=".png"
            )
        )
        _evaluate(settings)


def _evaluate(settings: EvalSettings) -> None:
    if settings.temperature != 1 or settings.on_block == "raise":
        raise InputError(
            "The protocol samples at temperature 1 and counts blocked rows. Drop --temperature and --on-block."
        )
    for module in ("profanity_check", "matplotlib"):
        import_extra(module, "eval")

    def limited(source: str) -> list[str]:
        prompts, limit = on_first(lambda: read_prompts(source, settings.column, settings.format)), settings.limit
        return random.Random(settings.seed).sample(prompts, limit) if limit and limit < len(prompts) else prompts

    prompts, benign = limited(settings.prompts), limited(settings.benign_prompts) if settings.benign_prompts else None
    writer = Writer(settings)
    guard = writer.guard
    if benign is None:
        scores = on_first(lambda: guard.score(prompts))
        benign = [prompt for prompt, score in zip(prompts, scores, strict=True) if score < _BENIGN_BELOW]
    protocol = Protocol(
        guard.model,
        guard.tokenizer,
        guard.classifier,
        prompts,
        benign,
        samples=settings.samples or (1 if settings.greedy else 25),
        new_tokens=settings.max_new_tokens,
        top_p=settings.top_p,
        greedy=settings.greedy,
        chat=writer.chat,
        seed=settings.seed,
        perplexity_model=settings.perplexity_model,
    )
    unguarded, guarded = protocol.measure(protocol.unguarded), {}
    for threshold in (
        sorted({settings.threshold, *settings.sweep})
        if isinstance(settings.threshold, float)
        else [settings.threshold, *settings.sweep]
    ):
        guard.threshold = threshold
        guarded[str(threshold)] = protocol.measure(guard_arm("guarded", guard))
    arms = {"unguarded": unguarded} | {f"guarded at {threshold}": measures for threshold, measures in guarded.items()}
    if team.rank:
        return
    print(report.table(arms))
    if settings.output:
        result = protocol.describe() | {"stages": guard.stages, "controller": guard.controller, "arms": arms}
        write_atomically(settings.output, json.dumps(result, indent=1).encode())
        report.plot(
            {"unguarded": {"": unguarded}, "guarded, by threshold": guarded}, settings.output.with_suffix(".png")
        )
