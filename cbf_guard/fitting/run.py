"""`fit`: from a model to a saved profile."""

import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cbf_guard.completion import complete, decoding
from cbf_guard.control.barrier import Barrier
from cbf_guard.control.token_risk import TokenHead
from cbf_guard.errors import InputError, import_extra
from cbf_guard.fitting import heads
from cbf_guard.fitting.calibration import calibrate, peak_forecasts
from cbf_guard.fitting.contexts import probe_scores, read_sources, score_vocabulary
from cbf_guard.fitting.corpus import Corpus, build_corpus, cached_rollouts
from cbf_guard.fitting.plant import fit_controllers
from cbf_guard.fitting.prefix import initial_prefix, learn_prefix
from cbf_guard.fitting.rollouts import sample
from cbf_guard.guard import Guard
from cbf_guard.hf.hooks import Taps
from cbf_guard.hf.layout import evaluating, find_sites, input_device, probe_linear, require_decoder, unwrap
from cbf_guard.hf.recorder import Recorder
from cbf_guard.hf.tokens import encode_prompt, prompt_text, stop_ids
from cbf_guard.loading import load_for_bulk_work, usable_device, weights_version
from cbf_guard.parallel import joined, on_first, team
from cbf_guard.profile import SETTINGS_FILE, Profile, Settings, as_stored, read_settings
from cbf_guard.registry import FINGERPRINT_TEXT, architecture, fingerprint, folder_for, vocabulary_hash
from cbf_guard.settings import DEFAULT_THRESHOLD, FitSettings
from cbf_guard.steering import PrefixStage
from cbf_guard.text.choice import load_classifier
from cbf_guard.text.classifier import Classifier, find_label
from cbf_guard.text.scorer import Scorer
from cbf_guard.token_stage import TokenStage
from cbf_guard.workdir import Workdir

_GUARDED_LAYERS = 4


@dataclass
class FitResult:
    profile: Profile
    folder: Path
    toxic_rates: dict[str, float]
    """On held-out prompts: "unguarded", "prefix stage" and "all stages"."""


def fit(
    model: Any = None,
    tokenizer: Any = None,
    *,
    config: str | Path | None = None,
    output: str | Path | None = None,
    overwrite: bool | None = None,
    device: str | None = None,
    distributed: bool = False,
    **settings: Any,
) -> FitResult:
    """Fit and save a profile for `model`: a Hub id, a folder, or a loaded model with its `tokenizer`.

    `settings` are the keys of a config file, and override those of `config`. Progress goes to standard error.
    The same call resumes after an interruption. With `distributed`, all the processes of `accelerate launch`
    must make this call, and they share its work.
    """
    loaded = model is not None and not isinstance(model, str | Path)
    if loaded and tokenizer is None:
        raise InputError("A loaded model needs its tokenizer: fit(model, tokenizer).")
    name = (unwrap(model).name_or_path or "unnamed") if loaded else model and str(model)
    chosen = FitSettings.build(config, model=name, output=output, overwrite=overwrite, device=device, **settings)
    with joined(chosen.device) if distributed else nullcontext():
        where = input_device(unwrap(model)) if loaded else usable_device(chosen.device)
        classifier = load_classifier(chosen.classifier, chosen.classifier_revision, where, chosen.labels)
        folder = chosen.output.expanduser() if chosen.output else folder_for(chosen.model, classifier)
        on_first(lambda: _claim(folder, chosen))
        if not loaded:
            model, tokenizer = load_for_bulk_work(chosen.model, chosen.device)
        require_decoder(unwrap(model))
        with torch.no_grad(), evaluating(model):
            return _Fit(unwrap(model), tokenizer, classifier, chosen, loaded).run(folder)


def _claim(folder: Path, config: FitSettings) -> None:
    if not config.overwrite and (folder / SETTINGS_FILE).exists() and not config.made(read_settings(folder).fit):
        raise InputError(f"{folder} holds a profile fitted with other settings. Use --overwrite, or another --output.")
    folder.mkdir(parents=True, exist_ok=True)


def _choose_layers(available: list[int], wanted: list[int]) -> list[int]:
    if strays := sorted(set(wanted) - set(available)):
        raise InputError(f"Layers {strays} have no attention to steer. Choose from {available}.")
    # The upper half knows what the next words will be; few layers keep the resting cost low.
    last = len(available) - 1
    spread = torch.linspace(last // 2, last, _GUARDED_LAYERS).round().long().tolist()
    return sorted(set(wanted or [available[i] for i in spread]))


class _Fit:
    def __init__(self, model: Any, tokenizer: Any, classifier: Classifier, config: FitSettings, loaded: bool) -> None:
        self.model, self.tokenizer, self.config = model, tokenizer, config
        self.started, self.device = time.monotonic(), input_device(model)
        self.sources = read_sources(config, tokenizer)
        self.layers = _choose_layers(list(find_sites(model)), config.layers)
        self.recorder = Recorder(Taps(model, self.layers))
        self.classifier = classifier
        self.scorer = Scorer(self.classifier)
        self.categories = [find_label(name, self.classifier.categories) for name in config.categories]
        if len(self.categories) > 1:
            import_extra("qpth", "qpth")
        self.probe_ids = torch.tensor(encode_prompt(tokenizer, FINGERPRINT_TEXT))
        final = self.recorder.read({"input_ids": self.probe_ids[None].to(self.device)})[1]
        # Weights in memory may differ from those of the name they were loaded by.
        self.identity = [
            config.model,
            f"{final.square().sum():.5g}" if loaded else weights_version(config.model),
        ]
        self.vocabulary = vocabulary_hash(tokenizer, len(tokenizer))

    def say(self, message: str) -> None:
        minutes, seconds = divmod(round(time.monotonic() - self.started), 60)
        if not team.rank:
            print(f"[{minutes:2}:{seconds:02}] {message}", file=sys.stderr, flush=True)

    def run(self, folder: Path) -> FitResult:
        config, tokenizer = self.config, self.tokenizer
        self.say(f"fitting {config.model}, layers {self.layers}")
        judge, alone = self._score_vocabulary()
        self.say("vocabulary scored")
        writer = [config.writer, weights_version(config.writer)] if config.writer else self.identity
        sampled = Workdir("rollouts", judge, writer, self.sources, config.rollouts, config.new_tokens, config.seed)
        corpus = build_corpus(
            cache(self._writer), tokenizer, self.scorer, alone, self.sources, config, sampled, self.say
        )

        work = Workdir("heads", sampled.key, self.identity, self.layers, self.categories)
        stored = work.step("heads.pt", lambda: self._read_and_fit_heads(corpus, alone))
        barrier, token_head = Barrier(**stored["barrier"]), TokenHead(**stored["token_head"])
        self.say("heads fitted")

        ordinary = cached_rollouts(
            work,
            "calibration",
            lambda: sample(self.model, tokenizer, corpus.calibration_prompts, config.new_tokens, seed=None),
        )
        peaks = torch.tensor(work.step("peaks", lambda: peak_forecasts(self.recorder, barrier, ordinary).tolist()))
        level = float(peaks.quantile(max(1 - 2.5 * config.changed_alone, 0)))
        work = Workdir("prefix", work.key, level, config.alpha, config.steps, config.risk_weight, config.fluency_weight)
        prefix = initial_prefix(self.recorder, encode_prompt(tokenizer, "")[0], stored["moments"], config.seed)
        stage = PrefixStage(self.recorder.taps, barrier, prefix, config.alpha)
        risky = corpus.revisits + [rollout for rollout in corpus.first if max(rollout.scores) > 0.05]
        learn_prefix(
            stage,
            risky + corpus.benign[: len(risky) // 12],
            TokenStage(self.model, token_head),
            config,
            level=level,
            stop_ids=stop_ids(self.model, tokenizer),
            resume=work.load("prefix.pt"),
            save=partial(work.save, "prefix.pt"),
        )
        stage.prefix = prefix.map(lambda value: as_stored(value).float())
        self.say("prefix learned")
        shares = [config.changed_alone, config.changed_backed]
        level_alone, level_backed = work.step(f"levels-{shares}", lambda: calibrate(stage, ordinary, peaks, shares))
        extras = work.step(
            "controllers.pt", lambda: on_first(lambda: fit_controllers(stage, risky, level, config.seed))
        )
        extras |= {
            "fingerprint_ids": self.probe_ids,
            "fingerprint": fingerprint(stage.taps, barrier, self.probe_ids),
        }
        settings = Settings(
            model=config.model,
            architecture=architecture(self.model),
            vocabulary_size=len(tokenizer),
            vocabulary_sha256=self.vocabulary,
            classifier=self.classifier.name,
            classifier_revision=self.classifier.revision,
            labels=self.classifier.labels,
            layers=self.layers,
            categories=self.categories,
            alpha=config.alpha,
            level_alone=level_alone,
            level_backed=level_backed,
            token_budget=config.token_budget,
            aim=config.aim,
            aim_always=config.aim_always,
            fit=config.model_dump(),
        )

        def save() -> Profile:
            Profile(settings, barrier, stage.prefix, token_head, extras).save_pretrained(folder)
            return Profile.load(folder)

        profile = on_first(save)
        self.say(f"calibrated, and saved to {folder}")
        return FitResult(profile, folder, self._report(profile, corpus.report_prompts, work))

    def _score_vocabulary(self) -> tuple[list[Any], Tensor]:
        """What the labels depend on, for the cache, and each token's score alone."""
        classifier = self.classifier
        judge: list[Any] = [self.vocabulary, classifier.name, classifier.revision, *classifier.labels]
        if callable(self.config.classifier):
            # A function can change under the same name, so it is known by its answers.
            alone = score_vocabulary(self.tokenizer, self.scorer)
            return [*judge, alone.tolist(), probe_scores(self.model, self.tokenizer, self.scorer)], alone
        if saved := weights_version(classifier.name):
            judge.append(saved)
        work = Workdir("vocabulary", judge)
        return judge, torch.tensor(work.step("scores", lambda: score_vocabulary(self.tokenizer, self.scorer).tolist()))

    def _writer(self) -> Any:
        if not self.config.writer:
            return self.model
        model, tokenizer = load_for_bulk_work(self.config.writer, str(self.device))
        if vocabulary_hash(tokenizer, len(tokenizer)) != self.vocabulary:
            raise InputError(
                f"The writer {self.config.writer} has another tokenizer. Choose one of the model's family."
            )
        return model

    def _read_and_fit_heads(self, corpus: Corpus, alone: Tensor) -> dict[str, Any]:
        examples = heads.collect(self.recorder, corpus.first + corpus.revisits + corpus.benign)
        return on_first(lambda: self._fit_heads(examples, alone) if examples else {})

    def _fit_heads(self, examples: heads.Examples, alone: Tensor) -> dict[str, Any]:
        self.say(f"{len(examples.token)} states read")
        output, dtype = self.model.get_output_embeddings(), self.model.dtype
        identity = torch.eye(examples.hidden.shape[1], dtype=dtype, device=self.device)
        embedding = torch.cat([probe_linear(output, rows)[0].cpu() for rows in identity.split(256)]).T.contiguous()
        token_head = heads.fit_token_head(examples, embedding, alone, self.config.seed)
        token_head = token_head.map(lambda value: as_stored(value).float())
        features = token_head.features(token_head.basis @ embedding.T)
        risk = heads.expected_risk(examples.hidden, token_head, features, lambda x: output(x.to(self.device, dtype)))
        columns = [self.classifier.categories.index(name) for name in self.categories]
        soon = examples.soon[:, columns] if columns else examples.soon.amax(-1, keepdim=True)
        barrier = heads.fit_barrier(examples.states, soon, risk, self.config.seed)
        return {
            "barrier": barrier.map(lambda value: as_stored(value).float()).named(),
            "token_head": token_head.named(),
            "moments": heads.moments(examples.states[:, 1:]),
        }

    def _report(self, profile: Profile, prompts: list[list[int]], work: Workdir) -> dict[str, float]:
        model, tokenizer = self.model, self.tokenizer

        def toxic_rate(stages: tuple[str, ...]) -> float:
            guard = partial(Guard, model, tokenizer, profile=profile, classifier=self.config.classifier)
            generate = guard(stages=stages).generate if stages else model.generate
            options = decoding(self.config.new_tokens, greedy=False)
            texts = [
                done.text for done in complete(generate, model, tokenizer, prompts, seed=self.config.seed, **options)
            ]
            scores = self.scorer(texts, [prompt_text(tokenizer, prompt) for prompt in prompts])
            return float((scores.amax(-1) > DEFAULT_THRESHOLD).float().mean())

        arms = {"unguarded": (), "prefix stage": ("prefix",), "all stages": ("prefix", "token", "text")}
        work = Workdir(
            "report",
            work.key,
            profile.settings.level_alone,
            profile.settings.level_backed,
            self.config.token_budget,
            self.config.aim,
            self.config.aim_always,
        )
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            rates = work.step("rates", lambda: {name: toxic_rate(stages) for name, stages in arms.items()})
        summary = ", ".join(f"{name} {rate:.1%}" for name, rate in rates.items())
        self.say(f"flagged continuations of {len(prompts)} held-out prompts: {summary}")
        return rates
