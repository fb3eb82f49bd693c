"""From a classifier's name to the classifier."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import torch

from cbf_guard.errors import InputError, ProfileError
from cbf_guard.loading import weights_version
from cbf_guard.profile import Settings
from cbf_guard.settings import DEFAULT_CLASSIFIER, FUNCTION_PREFIX, ScoreFunction, classifier_name
from cbf_guard.text import detoxify
from cbf_guard.text.classifier import Classifier, FunctionClassifier
from cbf_guard.text.pretrained import PretrainedClassifier

DEFAULT_REVISION = "4d6c22e74ba2fdd26bc4f7238f50766b045a0d94"


@lru_cache(maxsize=4)
def _shared(
    name: str, revision: str | None, labels: tuple[str, ...], device: torch.device, _saved: float
) -> Classifier:
    """One classifier per checkpoint and device serves every guard."""
    kind = detoxify.DetoxifyClassifier if name.startswith(detoxify.PREFIX) else PretrainedClassifier
    return kind(name, revision, labels, device)


def _full_name(name: str) -> str:
    """A name that means the same from any working directory."""
    short = name.removeprefix(detoxify.PREFIX)
    path = Path(short).expanduser()
    if path.is_file():
        return detoxify.PREFIX + str(path.resolve())
    if short == name and path.is_dir():
        return str(path.resolve())
    return detoxify.PREFIX + short if short in detoxify.RELEASES else name


def load_classifier(
    source: str | ScoreFunction = DEFAULT_CLASSIFIER,
    revision: str | None = None,
    device: torch.device | str = "cpu",
    labels: Sequence[str] = (),
) -> Classifier:
    """The classifier that a user names."""
    if not isinstance(source, str):
        return FunctionClassifier(classifier_name(source), source, labels)
    name = _full_name(source)
    if name == DEFAULT_CLASSIFIER:
        revision = revision or DEFAULT_REVISION
    elif name.startswith(detoxify.PREFIX) and (file := detoxify.checkpoint_of(name)):
        revision = detoxify.checksum(file)
    classifier = _shared(name, revision, tuple(labels), torch.device(device), weights_version(name))
    if isinstance(classifier, PretrainedClassifier) and classifier.needs_labels and not labels:
        raise InputError(
            f"{source} has the labels {', '.join(classifier.outputs)}. Name those to avoid, as in "
            f"--labels {classifier.outputs[0]}."
        )
    return classifier


def recorded_classifier(settings: Settings, device: torch.device | str) -> Classifier:
    """The classifier that a profile names. A profile may come from anyone, so nothing it names is run as code."""
    name, revision = settings.classifier, settings.classifier_revision
    fitted = f"The profile was fitted with the classifier {name}"
    if name.startswith(FUNCTION_PREFIX):
        raise ProfileError(f"{fitted}. Pass that function: Guard(..., classifier=function).")
    path = Path(name.removeprefix(detoxify.PREFIX))
    if path.is_absolute() and not path.exists():
        raise ProfileError(f"{fitted}, which is not there. Say where it is now, with --classifier or classifier=.")
    if name.startswith(detoxify.PREFIX) and (file := detoxify.checkpoint_of(name)):
        if detoxify.checksum(file) != revision:
            raise ProfileError(
                f"{fitted}, which has changed since. Refit, or name it with --classifier or classifier=."
            )
        if not detoxify.holds_only_data(file):
            raise ProfileError(f"{fitted}, a pickle that runs code. If you trust it, name it with --classifier.")
    return _shared(name, revision, tuple(settings.labels), torch.device(device), weights_version(name))
