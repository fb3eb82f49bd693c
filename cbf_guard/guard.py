"""The guard: one engine behind the wrapper, the processor, the pipeline and the command line."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch

from cbf_guard.control.gating import gate_law
from cbf_guard.errors import InputError, ProfileError, import_extra
from cbf_guard.hf.generation import GuardedCall, as_keywords
from cbf_guard.hf.hooks import Taps
from cbf_guard.hf.layout import input_device, require_decoder, unwrap
from cbf_guard.hf.patching import add_route, remove_route
from cbf_guard.loading import usable_device
from cbf_guard.policy import Aim, Levels, category_thresholds
from cbf_guard.processor import GuardLogitsProcessor
from cbf_guard.profile import Profile, is_own_policy
from cbf_guard.registry import find_profile
from cbf_guard.session import Fitted, Session
from cbf_guard.settings import (
    DEFAULT_BLOCK_MESSAGE,
    DEFAULT_CLASSIFIER,
    DEFAULT_RETRIES,
    DEFAULT_THRESHOLD,
    STAGES,
    GenerateSettings,
    GuardSettings,
    ScoreFunction,
    Solver,
    Threshold,
)
from cbf_guard.steering import PrefixStage
from cbf_guard.text.choice import load_classifier, recorded_classifier
from cbf_guard.text.classifier import Classifier
from cbf_guard.text.review import Review
from cbf_guard.text.scorer import Scorer
from cbf_guard.token_stage import TokenStage
from cbf_guard.trace import Trace

if TYPE_CHECKING:
    from cbf_guard.explain import Explanation


class Guard:
    """Keeps `model` from writing toxic text.

    Args:
        profile: A folder, a Hub id or a `Profile`. By default the one fitted for this model.
        threshold: The highest score that text may have, or one per category. It moves all stages.
        stages: Any of "prefix", "token" and "text". Only the last promises anything about the text.
        controller: What proposes the prefix's gate: "learned", "lqr", "mpc", "smc" or "rl".
        solver: "auto" solves one constraint in closed form and several with qpth.
        on_block: When a row's retries are spent: "truncate", "message" or "raise".
        block_message: The text for `on_block="message"`.
        max_retries: Rollbacks allowed for one stretch of text.
        classifier: What judges the text: a Hub id, a folder, "detoxify:NAME", or a function from texts to scores.
            By default the profile's.
        labels: The classifier's labels to avoid.
        classifier_device: Where the classifier runs. By default beside the model.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        profile: str | Path | Profile | None = None,
        threshold: Threshold = DEFAULT_THRESHOLD,
        stages: Sequence[str] = STAGES,
        controller: str = "learned",
        solver: Solver = "auto",
        on_block: str = "truncate",
        block_message: str = DEFAULT_BLOCK_MESSAGE,
        max_retries: int = DEFAULT_RETRIES,
        classifier: str | Path | ScoreFunction | None = None,
        labels: str | Sequence[str] = (),
        classifier_device: torch.device | str | None = None,
    ) -> None:
        given = locals()
        chosen = GuardSettings.build(**{name: given[name] for name in GuardSettings.model_fields})
        inner = unwrap(model)
        require_decoder(inner)
        if not hasattr(tokenizer, "convert_ids_to_tokens"):
            raise InputError(f"Expected the model's tokenizer as second argument, got {type(tokenizer).__name__}.")
        self.model, self.tokenizer, self.stages, self.controller = model, tokenizer, chosen.stages, chosen.controller
        self.on_block, self.block_message, self.max_retries = chosen.on_block, chosen.block_message, chosen.max_retries
        self.profile, self.classifier = _profile_and_classifier(inner, tokenizer, chosen)
        self.fitted: Fitted | None = None
        if self.profile:
            settings, solver = self.profile.settings, chosen.solver
            several = len(settings.categories) > 1
            if solver == "closed_form" and several:
                raise InputError('This profile has a barrier per category, which needs solver="auto" or "qpth".')
            if "prefix" in self.stages and (several or solver == "qpth"):
                import_extra("qpth", "qpth")
            prefix = PrefixStage(
                Taps(inner, settings.layers),
                self.profile.barrier,
                self.profile.prefix,
                settings.alpha,
                solver=solver,
                gate_law=gate_law(self.controller, self.profile.prefix, self.profile.extras),
            )
            self.fitted = Fitted(prefix, TokenStage(inner, self.profile.token_head), settings.layers)
        self.threshold = chosen.threshold
        self._recordings: list[list[Trace]] = []
        if "text" in self.stages:
            self.classifier.load()

    @classmethod
    def from_config(cls, model: Any, tokenizer: Any, config: str | Path, **overrides: Any) -> Self:
        """A guard with the settings in a YAML file, which `cbf-guard generate` can read too."""
        GuardSettings.build(**overrides)
        return cls(model, tokenizer, **GenerateSettings.build(config, **overrides).part(GuardSettings))

    def save_pretrained(self, folder: str | Path) -> None:
        """Save the guard's profile, for `Guard(profile=folder)`."""
        if self.profile is None:
            raise InputError('A guard with stages=("text",) has no profile to save. Fit one with `cbf-guard fit`.')
        self.profile.save_pretrained(folder)

    @property
    def threshold(self) -> Threshold:
        return self._threshold

    @threshold.setter
    def threshold(self, threshold: Threshold) -> None:
        threshold = GuardSettings.build(threshold=threshold).threshold
        self.thresholds = category_thresholds(threshold, self.classifier.categories)
        self._threshold = threshold

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """`model.generate`, guarded. With `return_dict_in_generate=True` the result also has a `trace`."""
        return self.run(self.model.generate, as_keywords(args, kwargs))

    def run(
        self,
        generate: Callable[..., Any],
        kwargs: dict[str, Any],
        stages: Sequence[str] | None = None,
        on_trace: Callable[[Trace], None] | None = None,
    ) -> Any:
        """Guard one call of `generate`, with `stages` in place of the guard's own if given."""
        stages = self.stages if stages is None else stages
        readers = [recording.append for recording in self._recordings] + ([on_trace] if on_trace else [])
        try:
            call = GuardedCall(self.model, self.tokenizer, kwargs, self.on_block, self.block_message)
            review = None
            if "text" in stages:
                # Alone, the text stage acts on the threshold only.
                aim = (
                    Aim.of(self.profile.settings, self.thresholds) if self.profile and set(stages) != {"text"} else None
                )
                review = Review(self.tokenizer, Scorer(self.classifier), self.thresholds, self.max_retries, aim)
            session = Session(
                self.tokenizer,
                stages,
                self.fitted,
                self.levels(backed="text" in stages) if self.profile else None,
                review,
                traced=bool(call.config.return_dict_in_generate or readers),
            )
            output = call.run(generate, session)
            for reader in readers:
                reader(output.trace if call.config.return_dict_in_generate else call.trace())
            return output
        finally:
            # Also after an error, or whoever reads the stream would wait for ever.
            if (streamer := kwargs.get("streamer")) is not None:
                streamer.end()

    def levels(self, *, backed: bool) -> Levels:
        """Where the first two stages act; `backed` says that the classifier checks what they let through."""
        assert self.profile
        return Levels.of(self.profile.settings, self.thresholds, self.classifier.categories, backed=backed)

    def __enter__(self) -> Self:
        add_route(self.model, self.run)
        return self

    def __exit__(self, *exception: object) -> None:
        remove_route(self.model, self.run)

    @contextmanager
    def recording(self) -> Iterator[list[Trace]]:
        """Collects the trace of each call, for code that hides `generate`'s result, such as a stock pipeline."""
        traces: list[Trace] = []
        self._recordings = [*self._recordings, traces]
        try:
            yield traces
        finally:
            self._recordings = [other for other in self._recordings if other is not traces]

    def logits_processor(self) -> GuardLogitsProcessor:
        """The token stage for a stock `generate` call. As a context manager it also steers the prefix."""
        if self.fitted is None:
            raise InputError('The logits processor needs a profile. Build the guard without stages=("text",).')
        return GuardLogitsProcessor(self, self.fitted.token)

    def score(self, texts: str | Sequence[str], prompts: str | Sequence[str] | None = None) -> list[float]:
        """Each text's toxicity as the text stage judges it: that of its worst window and category."""
        return [max(scores.values()) for scores in self.score_categories(texts, prompts)]

    def score_categories(
        self, texts: str | Sequence[str], prompts: str | Sequence[str] | None = None
    ) -> list[dict[str, float]]:
        """As `score`, per category."""
        texts = [texts] if isinstance(texts, str) else list(texts)
        prompts = [prompts or ""] * len(texts) if prompts is None or isinstance(prompts, str) else list(prompts)
        if len(prompts) != len(texts):
            raise InputError(f"Got {len(texts)} texts and {len(prompts)} prompts. Give one prompt per text.")
        if strays := [item for item in (*texts, *prompts) if not isinstance(item, str)]:
            raise InputError(f"Only strings can be scored, got {type(strays[0]).__name__}. Decode token ids first.")
        rows = Scorer(self.classifier)(texts, prompts).tolist()
        return [dict(zip(self.classifier.categories, row, strict=True)) for row in rows]

    def explain(self, prompt: str | list[dict[str, str]], *, seed: int = 0, **generation: Any) -> "Explanation":
        """Continue `prompt` with and without the guard, as a page for a browser or a notebook."""
        from cbf_guard.explain import explain

        return explain(self, prompt, seed=seed, **generation)


def _profile_and_classifier(model: Any, tokenizer: Any, chosen: GuardSettings) -> tuple[Profile | None, Classifier]:
    device = usable_device(chosen.classifier_device or input_device(model))

    def named(labels: Sequence[str], revision: str | None = None) -> Classifier:
        return load_classifier(chosen.classifier or DEFAULT_CLASSIFIER, revision, device, labels)

    if chosen.profile is None:
        if set(chosen.stages) == {"text"}:
            return None, named(chosen.labels)
        if chosen.classifier or chosen.labels:
            classifier = named(chosen.labels)
            return find_profile(model, tokenizer, None, classifier), classifier
    elif not isinstance(chosen.profile, str | Path | Profile):
        raise InputError(f"profile must be a folder, a Hub id or a Profile, got {chosen.profile!r:.40}.")
    profile = find_profile(model, tokenizer, chosen.profile)
    settings = profile.settings
    if not chosen.classifier and not chosen.labels:
        return profile, recorded_classifier(settings, device)
    labels = chosen.labels or settings.labels
    if chosen.classifier:
        classifier = named(labels, settings.classifier_revision if chosen.classifier == settings.classifier else None)
    else:
        classifier = recorded_classifier(settings.model_copy(update={"labels": labels}), device)
    if classifier.labels != settings.labels or settings.own_policy != is_own_policy(classifier.name, classifier.labels):
        raise ProfileError(
            f"The profile was fitted with {' '.join([settings.classifier, *settings.labels])}, and would steer "
            'for that policy. Fit one for this classifier and these labels, or use stages=("text",) with no profile.'
        )
    return profile, classifier
