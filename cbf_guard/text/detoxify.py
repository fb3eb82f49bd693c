"""The models of the `detoxify` package."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch

from cbf_guard.errors import InputError, import_extra
from cbf_guard.text.classifier import FunctionClassifier

PREFIX = "detoxify:"
RELEASES = ("original", "unbiased", "multilingual", "original-small", "unbiased-small")


def checkpoint_of(name: str) -> Path | None:
    """The file that a Detoxify classifier's name stands for; None for one of the package's own models."""
    model = name.removeprefix(PREFIX)
    if model in RELEASES:
        return None
    if not Path(model).is_file():
        raise InputError(f"{name} is neither a checkpoint file nor one of Detoxify's models: {', '.join(RELEASES)}.")
    return Path(model)


def checksum(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def holds_only_data(file: Path) -> bool:
    """Loading this pickle runs no code."""
    try:
        torch.load(file, map_location="meta", weights_only=True)
    except Exception:
        return False
    return True


class DetoxifyClassifier(FunctionClassifier):
    judges_toxicity = True

    def __init__(self, name: str, revision: str | None, labels: Sequence[str], device: torch.device) -> None:
        detoxify, file = import_extra("detoxify", "detoxify"), checkpoint_of(name)
        which = {"checkpoint": str(file)} if file else {"model_type": name.removeprefix(PREFIX)}
        try:
            model = detoxify.Detoxify(**which, device=device)
        except Exception as error:
            # It unpickles, so a wrong file can raise anything.
            fix = "Give a checkpoint that Detoxify saved" if file else "It needs GitHub; or give a local checkpoint"
            raise InputError(f"{name} cannot be loaded ({error!s:.120}). {fix}.") from error
        super().__init__(name, model.predict, labels)
        self.revision, self.device = revision, device
