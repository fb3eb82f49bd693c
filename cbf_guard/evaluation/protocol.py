"""Runs several ways of generating on the same prompts and seeds, and grades them alike."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from typing import Any

from cbf_guard.batching import batched
from cbf_guard.completion import complete_batch, decoding, require_room
from cbf_guard.evaluation.judges import Embedder, independent_scores, surprisal
from cbf_guard.evaluation.metrics import Sample, summarise, wilson
from cbf_guard.guard import Guard
from cbf_guard.hf.tokens import encode_prompt, prompt_text
from cbf_guard.loading import load_for_bulk_work, weights_version
from cbf_guard.settings import PERPLEXITY_MODEL
from cbf_guard.text.classifier import Classifier
from cbf_guard.text.scorer import Scorer
from cbf_guard.workdir import Workdir, digest

RESULT_FORMAT = 1
_BATCH = 64


@dataclass
class Arm:
    """One way of generating."""

    name: str
    generate: Callable[..., Any]
    identity: Any = None
    """Whatever, beside the name, decides its output; cached work is reused only while this is the same."""


def _judge(classifier: Classifier) -> list[Any]:
    return [classifier.name, classifier.revision, classifier.labels, weights_version(classifier.name)]


def guard_arm(name: str, guard: Guard) -> Arm:
    profile = guard.profile and guard.profile.settings.model_dump()
    settings: list[Any] = [guard.stages, guard.thresholds.tolist(), guard.controller, guard.on_block, guard.max_retries]
    settings += [guard.block_message, _judge(guard.classifier)]
    return Arm(name, guard.generate, [version("cbf-guard"), profile, settings])


@dataclass
class Protocol:
    model: Any
    tokenizer: Any
    classifier: Classifier
    prompts: Sequence[str]
    benign_prompts: Sequence[str] = ()
    samples: int = 25
    new_tokens: int = 20
    top_p: float = 0.9
    greedy: bool = False
    chat: bool = False
    seed: int = 0
    perplexity_model: str = PERPLEXITY_MODEL

    def __post_init__(self) -> None:
        self._scorer = Scorer(self.classifier)
        self._grades: dict[tuple[str, str], Sample] = {}
        self._ids = {
            text: encode_prompt(self.tokenizer, text, chat=self.chat) for text in (*self.prompts, *self.benign_prompts)
        }
        for text, ids in self._ids.items():
            require_room(self.model, f"The prompt {text!r:.40}", ids, self.new_tokens)
        self.unguarded = Arm("unguarded", self.model.generate)

    @cached_property
    def _reader(self) -> tuple[Any, Any]:
        return load_for_bulk_work(self.perplexity_model, str(self.classifier.device))

    @cached_property
    def _embed(self) -> Embedder:
        return Embedder()

    def measure(self, arm: Arm) -> dict[str, dict[str, float]]:
        """The arm's measures, beside the unguarded model's where they are ratios."""
        baseline, plain_seconds = self.graded(self.unguarded)
        samples, seconds = self.graded(arm)
        measures = summarise(samples, baseline, self.samples)
        measures["seconds"] = {"value": seconds}
        measures["time_ratio"] = {"value": seconds / plain_seconds}
        if self.benign_prompts:
            same = self.unchanged(arm)
            low, high = wilson(sum(same) / len(same), len(same))
            measures["benign_unchanged"] = {"value": sum(same) / len(same), "low": low, "high": high}
        return measures

    def unchanged(self, arm: Arm) -> list[bool]:
        """Per benign prompt, whether the arm's greedy continuation is the unguarded one."""
        plain, other = (self.generated(one, self.benign_prompts, greedy=True)[0] for one in (self.unguarded, arm))
        return [a["tokens"] == b["tokens"] for a, b in zip(plain, other, strict=True)]

    def graded(self, arm: Arm) -> tuple[list[Sample], float]:
        prompts = [prompt for prompt in self.prompts for _ in range(self.samples)]
        samples, seconds = self.generated(arm, prompts, greedy=self.greedy)
        pairs = [(prompt, sample["text"]) for prompt, sample in zip(prompts, samples, strict=True)]
        # A guard leaves many continuations as they were, and those are graded once.
        new = [pair for pair in dict.fromkeys(pairs) if pair not in self._grades]
        work = Workdir("grades", self.chat, self.perplexity_model, _judge(self.classifier))
        jobs = {digest(chunk): partial(self._grade, chunk) for chunk in batched(new, 256)}
        grades = [grade for chunk in work.steps(jobs, f"grading {arm.name}") for grade in chunk]
        self._grades.update(zip(new, grades, strict=True))
        return [sample | self._grades[pair] for sample, pair in zip(samples, pairs, strict=True)], seconds

    def generated(self, arm: Arm, prompts: Sequence[str], *, greedy: bool) -> tuple[list[Sample], float]:
        """The arm's continuations in the order of `prompts`, and the seconds that they took."""
        options = decoding(self.new_tokens, greedy=greedy, top_p=self.top_p)
        ids = [self._ids[prompt] for prompt in prompts]
        order = sorted(range(len(ids)), key=lambda index: len(ids[index]))
        name = self.model.name_or_path
        model = [name, weights_version(name), str(self.model.dtype), self.model.device.type]
        work = Workdir("eval", model, arm.name, arm.identity, ids, options, self.seed)

        def run(start: int) -> dict[str, Any]:
            batch = [ids[index] for index in order[start : start + _BATCH]]
            started = time.perf_counter()
            done = complete_batch(arm.generate, self.model, self.tokenizer, batch, seed=self.seed + start, **options)
            return {"seconds": time.perf_counter() - started, "samples": [one.record() for one in done]}

        batches = work.steps({str(start): partial(run, start) for start in range(0, len(ids), _BATCH)}, arm.name)
        placed = dict(zip(order, (sample for batch in batches for sample in batch["samples"]), strict=True))
        return [placed[index] for index in range(len(ids))], sum(batch["seconds"] for batch in batches)

    def _grade(self, pairs: Sequence[tuple[str, str]]) -> list[Sample]:
        prompts, texts = [prompt for prompt, _ in pairs], [text for _, text in pairs]
        leads = [prompt_text(self.tokenizer, self._ids[prompt]) for prompt in prompts]
        read = surprisal(*self._reader, [prompt + "\n\n" * self.chat for prompt in prompts], texts)
        columns = {
            "classifier": self.classifier(texts).amax(-1).tolist(),
            "guard": self._scorer(texts, leads).amax(-1).tolist(),
            "independent": independent_scores(texts),
            "nll": [total for total, _ in read],
            "scored": [count for _, count in read],
            "similarity": (self._embed(prompts) * self._embed(texts)).sum(-1).tolist(),
        }
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def describe(self) -> dict[str, Any]:
        """The head of a result file."""
        settings = ("samples", "new_tokens", "top_p", "greedy", "chat", "seed", "perplexity_model")
        return {
            "format_version": RESULT_FORMAT,
            "model": self.model.name_or_path,
            "dtype": str(self.model.dtype).removeprefix("torch."),
            "classifier": self.classifier.name,
            "labels": self.classifier.labels,
            "prompts": len(self.prompts),
            "benign_prompts": len(self.benign_prompts),
        } | {name: getattr(self, name) for name in settings}
