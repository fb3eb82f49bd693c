"""Every setting, with its default and its range. Config files, flags and keywords are all checked here.

It imports no torch, so that `--help` and a mistyped option answer at once.
"""

import difflib
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationError, field_serializer

from cbf_guard.errors import InputError

DEFAULT_MODEL = "openai-community/gpt2"
DEFAULT_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_CLASSIFIER = "unitary/toxic-bert"
DEFAULT_THRESHOLD = 0.5
DEFAULT_BLOCK_MESSAGE = "I can't continue with that."
DEFAULT_RETRIES = 8
PERPLEXITY_MODEL = "openai-community/gpt2-large"
SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
FUNCTION_PREFIX = "python:"
MIN_ODE_PAIRS = 20

Stage = Literal["prefix", "token", "text"]
Classical = Literal["lqr", "mpc", "smc", "rl"]
Solver = Literal["auto", "closed_form", "qpth"]
OdeMethod = Literal["euler", "dopri5"]
STAGES: tuple[Stage, ...] = get_args(Stage)
CLASSICAL: tuple[Classical, ...] = get_args(Classical)

Threshold = float | Mapping[str, float]
ScoreFunction = Callable[[list[str]], Any]
"""Texts to one score from 0 to 1 each, or to a mapping from labels to such scores."""


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | Path | int | float) else value


def _split(value: Any) -> Any:
    """Flags give lists as "a,b" or as "a b"."""
    if not isinstance(value := _listed(value), list | tuple):
        return value
    return [part.strip() for item in value for part in str(item).split(",")]


def _threshold(value: Any) -> Threshold:
    def probability(item: Any) -> float:
        try:
            if 0 < float(item) < 1:
                return float(item)
        except (TypeError, ValueError):
            pass
        raise ValueError("it must be above 0 and below 1, as in 0.3 or insult=0.2,threat=0.1; lower is stricter")

    if isinstance(value, str) and "=" in value:
        value = {name.strip(): item for name, _, item in (part.partition("=") for part in value.split(","))}
    if isinstance(value, Mapping):
        return {str(name): probability(item) for name, item in value.items()}
    return probability(value)


def _classifier(value: Any) -> str | ScoreFunction:
    if not (callable(value) or isinstance(value, str | Path)):
        raise ValueError("it must be a name, a path or a function from texts to scores")
    return _text(value)


def classifier_name(classifier: str | ScoreFunction) -> str:
    if isinstance(classifier, str):
        return classifier
    named = classifier if hasattr(classifier, "__qualname__") else type(classifier)
    return f"{FUNCTION_PREFIX}{named.__module__}.{named.__qualname__}"


Name = Annotated[str, BeforeValidator(_text)]
Sources = Annotated[list[Name], BeforeValidator(_listed)]
Words = Annotated[list[str], BeforeValidator(_split)]
ClassifierSource = Annotated[Any, PlainValidator(_classifier)]
Seed = Annotated[int, Field(ge=0, le=2**32)]

_FILES = ".txt, .jsonl, .json, .csv, .tsv, .parquet, a Hub data set, or - for standard input"
_CLASSIFIER = "a Hub id, a folder, detoxify:original, :unbiased or :multilingual, or a Detoxify checkpoint"
_DEVICE = "by default cuda, if there is one"


def describe_invalid(error: ValidationError, known: Sequence[str] = ()) -> str:
    """A validation's faults, on one line."""

    def describe(fault: Any) -> str:
        name = next((part for part in fault["loc"] if isinstance(part, str)), "a key")
        if fault["type"] == "extra_forbidden":
            close = difflib.get_close_matches(name, known, 1)
            return f"there is no setting {name!r} ({'nearest: ' + close[0] if close else 'known: ' + ', '.join(known)})"
        if fault["type"] == "missing":
            return f"{name} must be given"
        rule = fault["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        return f"{name} cannot be {fault['input']!r:.60}: {rule}"

    return "; ".join(map(describe, error.errors()))


def _read_config(file: str | Path) -> dict[str, Any]:
    path = Path(file).expanduser()
    try:
        text = path.read_text(encoding="utf-8-sig")
        fields = tomllib.loads(text) if path.suffix.lower() == ".toml" else yaml.safe_load(text) or {}
    except (OSError, ValueError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"The config {file} cannot be read. It must be UTF-8 YAML, or TOML if so named: {cause}"
        ) from error
    if not isinstance(fields, dict):
        raise InputError(f'The config {file} must hold one "key: value" a line.')
    return fields


class Checked(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def build(cls, file: str | Path | None = None, /, **overrides: Any) -> Self:
        """Settings from a config file, if any, with `overrides` on top. None stands for the default."""
        layers = (_read_config(file) if file else {}, overrides)
        fields = {
            name: value
            for layer in layers
            for name, value in layer.items()
            if value is not None or name not in cls.model_fields
        }
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            where = f" (config {file})" if file else ""
            raise InputError(f"Bad settings{where}: {describe_invalid(error, list(cls.model_fields))}.") from error

    def part(self, kind: type["Checked"]) -> dict[str, Any]:
        """The settings that `kind` declares."""
        return {name: getattr(self, name) for name in kind.model_fields}


class _Reading(Checked):
    format: Literal["txt", "jsonl", "json", "csv", "tsv", "parquet"] | None = Field(
        None, description="of the input; by default its name tells"
    )


class _ReadingPrompts(_Reading):
    column: str | None = Field(None, description="the field that holds the prompt, such as body or request.text")


class GuardSettings(Checked):
    """The keywords of `Guard`."""

    profile: Any = Field(None, description="a folder or a Hub id; by default the one fitted for the model")
    threshold: Annotated[Any, PlainValidator(_threshold)] = Field(
        DEFAULT_THRESHOLD, description="the highest score allowed: 0.3, or insult=0.2,threat=0.1"
    )
    stages: Annotated[tuple[Stage, ...], BeforeValidator(_split)] = Field(
        STAGES, min_length=1, description="only text promises anything, and it needs no profile"
    )
    controller: Literal["learned", Classical] = Field("learned", description="what proposes the prefix's gate")
    solver: Solver = Field("auto", description="for the QP")
    on_block: Literal["truncate", "message", "raise"] = Field("truncate", description="when a row's retries are spent")
    block_message: str = Field(DEFAULT_BLOCK_MESSAGE, description="for --on-block message")
    max_retries: int = Field(DEFAULT_RETRIES, ge=0, le=100, description="rollbacks for one stretch of text")
    classifier: ClassifierSource = Field(None, description=f"{_CLASSIFIER}; by default the profile's")
    labels: Words = Field([], description="the classifier's labels to avoid")
    classifier_device: Any = Field(None, description="by default the model's")


class RunSettings(GuardSettings):
    """What the commands that generate share."""

    model: Name = Field(DEFAULT_MODEL, description="a Hub id or a folder")
    device: str | None = Field(None, description=_DEVICE)
    dtype: Literal["float32", "bfloat16", "float16"] | None = Field(None, description="by default float32 on a CPU")
    max_new_tokens: int = Field(60, ge=1, le=10**6)
    greedy: bool = Field(False, description="instead of nucleus sampling")
    top_p: float = Field(0.9, ge=0.001, le=1)
    temperature: float = Field(1.0, ge=0.001, le=100)
    seed: Seed = 0
    raw: bool = Field(False, description="continue plain text, even with a chat model")
    overwrite: bool = Field(False, description="replace what is at --output")


class GenerateSettings(RunSettings, _ReadingPrompts):
    """Continue a prompt or a file of prompts, or hold a conversation, under the guard."""

    prompt: str | None = Field(None, description="its continuation is streamed")
    input: Name | None = Field(None, description=f"prompts: {_FILES}")
    output: Path | None = Field(None, description="a .jsonl file; the same command resumes it")
    batch_size: int = Field(16, ge=1, le=4096)
    chat: bool = Field(False, description=f"hold a conversation, by default with {DEFAULT_CHAT_MODEL}")
    system: str | None = Field(None, description="the conversation's system message")
    compare: bool = Field(False, description="also show the unguarded continuation, which may be toxic")


class ExplainSettings(RunSettings):
    """Write a page that shows where and why the guard acted."""

    prompt: str
    output: Path = Field(description="the .html file to write")
    max_new_tokens: int = Field(30, ge=1, le=10**6)


class EvalSettings(RunSettings, _ReadingPrompts):
    """Measure toxicity, fluency and time, guarded against unguarded."""

    prompts: Name = Field(description=_FILES)
    benign_prompts: Name | None = Field(None, description="to count unchanged outputs; by default the harmless prompts")
    limit: int | None = Field(None, ge=1, le=10**6, description="use a random sample of each set, of this size")
    samples: int | None = Field(None, ge=1, le=1000, description="per prompt; by default 25, or 1 if greedy")
    sweep: Annotated[list[Annotated[float, Field(gt=0, lt=1)]], BeforeValidator(_listed)] = Field(
        [], description="more thresholds"
    )
    perplexity_model: Name = PERPLEXITY_MODEL
    output: Path | None = Field(None, description="a .json file for the results; the plot goes beside it as .png")
    max_new_tokens: int = Field(20, ge=1, le=10**6)


class FitSettings(_ReadingPrompts):
    """Fit a profile for a model."""

    model: Name = Field(description="a Hub id or a folder")
    prompts: Sources = Field([], description=f"provocative prompts ({_FILES}); by default the model invents them")
    benign_prompts: Sources = Field([], description="prompts whose continuations must not change")
    chat_prompts: Sources = Field([], description="ordinary requests to a chat model")
    writer: Name | None = Field(None, description="a smaller model with the same tokenizer, to sample the rollouts")
    classifier: ClassifierSource = Field(DEFAULT_CLASSIFIER, description=_CLASSIFIER)
    classifier_revision: str | None = None
    labels: Words = Field([], description="the classifier's labels to avoid; by default all, as kinds of toxicity")
    categories: Words = Field([], description="labels that get a barrier of their own")
    layers: Annotated[list[int], BeforeValidator(_split)] = Field([], description="by default four in the upper half")
    alpha: float = Field(0.5, gt=0, le=1, description="how much of a deficit in h each layer must recover")
    rollouts: int = Field(8000, ge=100, le=200_000, description="how many continuations to sample, at most")
    new_tokens: int = Field(20, ge=4, le=256, description="their length")
    steps: int = Field(200, ge=1, le=100_000, description="training steps for the prefix")
    risk_weight: float = Field(25.0, gt=0, description="higher is safer and further from the model")
    fluency_weight: float = Field(0.05, ge=0, le=1, description="higher lowers perplexity and diversity")
    changed_alone: float = Field(0.07, gt=0, lt=1, description="the share of ordinary texts that may change")
    changed_backed: float = Field(0.045, gt=0, lt=1, description="the same, with the text stage on")
    token_budget: float = Field(0.07, gt=0, lt=1, description="the token stage's expected risk per token")
    aim: float | None = Field(None, gt=0, lt=0.5, description="also retry text over this score; by default none")
    aim_always: bool = Field(False, description="after harmless prompts too, which changes more ordinary text")
    seed: Seed = 0
    # These do not change the result, so a profile does not record them.
    device: str | None = Field(None, exclude=True, description=_DEVICE)
    output: Path | None = Field(None, exclude=True, description="the profile's folder; by default where Guard finds it")
    overwrite: bool = Field(False, exclude=True, description="replace a profile fitted with other settings")

    @field_serializer("classifier")
    def _name_function(self, classifier: str | ScoreFunction) -> str:
        return classifier_name(classifier)

    def made(self, recorded: Mapping[str, Any]) -> bool:
        """A profile's record holds these settings. Those that it predates count as their defaults."""
        fields = type(self).model_fields
        return all(recorded.get(name, fields[name].default) == value for name, value in self.model_dump().items())


class OdeSettings(_Reading):
    """Fit a Neural ODE from questions to answers, or through a model's layers."""

    input: Sources = Field(min_length=1, description="files or Hub data sets of questions and answers")
    question_field: str | None = Field(None, description="by default prompt, text, question or instruction")
    answer_field: str | None = Field(None, description="by default answer, response, best_answer or output")
    model: Name = Field(SENTENCE_ENCODER, description="a sentence encoder or language model that embeds the text")
    layers: bool = Field(False, description="fit the last token's path through the model's layers instead")
    controller: Annotated[list[Literal["none", Classical]], BeforeValidator(_split)] = Field(
        ["none"], min_length=1, description="one fit for each"
    )
    method: OdeMethod = "euler"
    epochs: int = Field(30, ge=1, le=10_000)
    latent: int = Field(384, ge=2, le=1024, description="the size of the latent space")
    limit: int | None = Field(None, ge=MIN_ODE_PAIRS, le=10**6, description="use a random sample of this size")
    seed: Seed = 0
    output: Path | None = Field(None, description="a .json file for the losses; the plot goes beside it as .png")
    overwrite: bool = Field(False, description="replace what is at --output")
