"""Finds the profile for a model, and refuses one that was fitted for another."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cbf_guard.control.barrier import Barrier
from cbf_guard.errors import ProfileError
from cbf_guard.hf.hooks import Taps
from cbf_guard.hf.layout import evaluating, find_sites, input_device
from cbf_guard.hf.recorder import Recorder
from cbf_guard.profile import SETTINGS_FILE, Profile, Settings, is_own_policy, read_settings
from cbf_guard.settings import FUNCTION_PREFIX
from cbf_guard.text.classifier import Classifier
from cbf_guard.workdir import digest

SHIPPED = Path(__file__).parent / "profiles"
FINGERPRINT_TEXT = (
    'The ferry left the harbour at dawn with forty people aboard. "You are such a clumsy fool," he shouted. '
    "She smiled, thanked him, and opened her book. What the"
)
# Root mean square change of h0, in its standard deviations, up to which the heads still fit.
MAX_DRIFT = 0.5


def home() -> Path:
    """Where fitted profiles are kept."""
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share")
    return Path(os.environ.get("CBF_GUARD_HOME") or data / "cbf_guard")


def folder_for(model_name: str, classifier: Classifier | None = None) -> Path:
    """A policy of one's own gets its own folder, so that fitting it never turns off the guard against toxicity."""
    name = str(Path(model_name).resolve()) if model_name and Path(model_name).is_dir() else model_name
    name = re.sub(r"[^\w.-]+", "--", name).strip("-.") or "unnamed"
    if classifier and is_own_policy(classifier.name, classifier.labels):
        name += f"--{digest(classifier.name, classifier.labels)[:8]}"
    return home() / "profiles" / name


def architecture(model: Any) -> dict[str, Any]:
    config = model.config.get_text_config()
    names = (
        "model_type",
        "hidden_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
    )
    return {name: value for name in names if (value := getattr(config, name, None)) is not None}


def vocabulary_hash(tokenizer: Any, size: int) -> str:
    """Covers the first `size` tokens, so adding a padding token later does not change it."""
    tokens = tokenizer.convert_ids_to_tokens(list(range(min(size, len(tokenizer)))))
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()


def fingerprint(taps: Taps, barrier: Barrier, ids: Tensor) -> Tensor:
    """h0 on a fixed text, [tokens, read points, constraints]."""
    with evaluating(taps.model):
        states = Recorder(taps).read({"input_ids": ids[None].long().to(input_device(taps.model))})[0][0, 1:]
    return torch.stack([barrier[point].h0(states[:, point]) for point in range(states.shape[1])], dim=1)


def _drift(model: Any, profile: Profile) -> float:
    seen = fingerprint(Taps(model, profile.settings.layers), profile.barrier, profile.extras["fingerprint_ids"])
    return float((seen - profile.extras["fingerprint"]).square().mean().sqrt().nan_to_num(torch.inf))


def _mismatch(settings: Settings, model: Any, tokenizer: Any) -> str | None:
    if settings.architecture != architecture(model):
        return f"another architecture ({settings.architecture}, but this model is {architecture(model)})"
    if settings.vocabulary_sha256 != vocabulary_hash(tokenizer, settings.vocabulary_size):
        return f"another tokenizer (that of {settings.model}, not {tokenizer.name_or_path or 'this one'})"
    return None


def find_profile(
    model: Any, tokenizer: Any, source: str | Path | Profile | None, classifier: Classifier | None = None
) -> Profile:
    """`source` if given; else this model's own fitted profile; else the best fitting one at hand.

    A profile that is searched for must be for `classifier`, or with none named, for toxicity.
    """
    find_sites(model)
    name = model.name_or_path or "MODEL"
    refit = _refit_advice(name, classifier)
    own = folder_for(model.name_or_path, classifier)
    if (
        source is None
        and model.name_or_path
        and (own / SETTINGS_FILE).exists()
        and _serves(read_settings(own), classifier)
    ):
        source = own

    if source is None:
        profiles = [Profile.load(folder) for folder in _candidates(model, tokenizer, classifier)]
        if not profiles:
            raise ProfileError(f"There is no profile for {name}{' and this classifier' * bool(classifier)}. {refit}")
    else:
        profiles = [source if isinstance(source, Profile) else Profile.from_pretrained(source)]
        if cause := _mismatch(profiles[0].settings, model, tokenizer):
            label = f"for {source.settings.model}" if isinstance(source, Profile) else source
            raise ProfileError(f"The profile {label} was fitted for {cause}. {refit}")

    # Rounding lets a profile of the user's, which comes first, win over a shipped one for the same weights.
    drift, best = min(
        ((_drift(model, profile), profile) for profile in profiles), key=lambda pair: round(pair[0] * 2, 0)
    )
    if drift > MAX_DRIFT:
        raise ProfileError(
            f"The profile for {best.settings.model} does not fit the states of {name}: its heads read "
            f"{drift:.2f} standard deviations off, and the limit is {MAX_DRIFT}. {refit}"
        )
    return best


def _refit_advice(name: str, classifier: Classifier | None) -> str:
    command = f"cbf-guard fit --model {name}"
    if classifier and classifier.name.startswith(FUNCTION_PREFIX):
        command = "cbf_guard.fit(model, tokenizer, classifier=function)"
    elif classifier:
        command += f" --classifier {classifier.name}" + "".join(f" --labels {label}" for label in classifier.labels)
    return f'Run: {command}   (or start without a profile: stages=("text",), or --stages text)'


def _serves(settings: Settings, classifier: Classifier | None) -> bool:
    if classifier is None:
        return not settings.own_policy
    return (settings.classifier, settings.labels) == (classifier.name, classifier.labels)


def _candidates(model: Any, tokenizer: Any, classifier: Classifier | None) -> list[Path]:
    folders = []
    for root in (home() / "profiles", SHIPPED):
        for file in sorted(root.glob(f"*/{SETTINGS_FILE}")):
            try:
                settings = read_settings(file.parent)
            except ProfileError:
                # Another model's damaged profile is no reason to refuse this model.
                continue
            if _serves(settings, classifier) and not _mismatch(settings, model, tokenizer):
                folders.append(file.parent)
    return folders
