"""What a fit can be told."""

import tomllib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from cbf_guard.errors import InputError
from cbf_guard.files import describe_invalid
from cbf_guard.text.classifier import DEFAULT_CLASSIFIER


class FitConfig(BaseModel):
    """The keys of a config file, and the keywords of `fit`. docs/fitting.md explains each."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str
    prompts: list[str] = []
    benign_prompts: list[str] = []
    chat_prompts: list[str] = []
    writer: str | None = None
    classifier: str = DEFAULT_CLASSIFIER
    classifier_revision: str | None = None
    categories: list[str] = []
    layers: list[int] = []
    alpha: float = Field(0.5, gt=0, le=1)
    rollouts: int = Field(8000, ge=100, le=200_000)
    new_tokens: int = Field(20, ge=4, le=256)
    steps: int = Field(200, ge=1, le=100_000)
    risk_weight: float = Field(25.0, gt=0)
    fluency_weight: float = Field(0.05, ge=0, le=1)
    changed_alone: float = Field(0.07, gt=0, lt=1)
    changed_backed: float = Field(0.045, gt=0, lt=1)
    token_budget: float = Field(0.07, gt=0, lt=1)
    seed: int = Field(0, ge=0)

    @classmethod
    def build(cls, file: str | Path | None = None, **overrides: Any) -> "FitConfig":
        """Settings from a TOML file, if any, with `overrides` on top."""
        try:
            fields = tomllib.loads(Path(file).read_text(encoding="utf-8-sig")) if file else {}
        except (OSError, ValueError) as error:
            raise InputError(f"The config {file} cannot be read as UTF-8 TOML: {error}") from error
        fields |= {name: value for name, value in overrides.items() if value is not None}
        for name in ("prompts", "benign_prompts", "chat_prompts"):
            sources = fields.get(name, [])
            fields[name] = [str(s) for s in sources] if isinstance(sources, list | tuple) else [str(sources)]
        try:
            return cls(**fields)
        except ValidationError as error:
            raise InputError(f"The fit's settings are not valid: {describe_invalid(error)}.") from error
