"""A profile: all that is fitted for one model and one policy, stored as JSON plus safetensors."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import safetensors.torch
from huggingface_hub import HfApi, snapshot_download
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import Tensor

from cbf_guard.control.barrier import Barrier
from cbf_guard.control.prefix import Prefix
from cbf_guard.control.token_risk import TokenHead
from cbf_guard.errors import ProfileError
from cbf_guard.files import write_atomically
from cbf_guard.settings import FUNCTION_PREFIX, describe_invalid

FORMAT_VERSION = 2
SETTINGS_FILE = "profile.json"
WEIGHTS_FILE = "weights.safetensors"
_PARTS: dict[str, Any] = {"barrier": Barrier, "prefix": Prefix, "token_head": TokenHead}
# Smaller tensors, which are biases and levels, stay in float32.
_HALF_PRECISION_FROM = 1024


class Settings(BaseModel):
    """The contents of profile.json."""

    model_config = ConfigDict(allow_inf_nan=False)

    format_version: int = FORMAT_VERSION
    model: str
    architecture: dict[str, Any]
    vocabulary_size: int
    vocabulary_sha256: str
    classifier: str
    classifier_revision: str | None
    labels: list[str] = []
    """The classifier's labels to avoid; empty for all."""
    layers: list[int] = Field(min_length=1)
    categories: list[str]
    """The categories that have a barrier of their own; empty for one barrier over all."""
    alpha: float = Field(gt=0, le=1)
    level_alone: float
    """The forecast logit at which the prefix acts when no text stage follows."""
    level_backed: float
    """The more lenient one, used when the text stage can roll back."""
    token_budget: float = Field(gt=0)
    aim: float | None = Field(default=None, gt=0, lt=0.5)
    """Text over this score is decoded again a few times, though only text over the threshold is refused."""
    aim_always: bool = False
    """The aim also holds after prompts that are not toxic themselves."""
    fit: dict[str, Any] = {}
    weights_sha256: str = Field(default="", pattern="^[0-9a-f]*$")

    @property
    def own_policy(self) -> bool:
        """It guards against something other than toxicity as a whole, so it is used only when asked for."""
        return is_own_policy(self.classifier, self.labels)


def is_own_policy(classifier: str, labels: Sequence[str]) -> bool:
    return bool(labels) or classifier.startswith(FUNCTION_PREFIX)


@dataclass
class Profile:
    settings: Settings
    barrier: Barrier
    """Heads for the first guarded layer's input, then for each guarded layer."""
    prefix: Prefix
    token_head: TokenHead
    extras: dict[str, Tensor]
    """The fingerprint of the model's states, and what the classical controllers need."""

    def save_pretrained(self, folder: str | Path) -> None:
        """Write the profile. Stopped at any moment, the folder holds the old one or the new one, whole."""
        folder = Path(folder).expanduser()
        tensors = {f"extras.{name}": value for name, value in self.extras.items()}
        for part in _PARTS:
            tensors |= {f"{part}.{name}": value for name, value in getattr(self, part).named().items()}
        weights = safetensors.torch.save({name: as_stored(value) for name, value in tensors.items()})
        checksum = hashlib.sha256(weights).hexdigest()
        settings = self.settings.model_copy(update={"format_version": FORMAT_VERSION, "weights_sha256": checksum})
        # Replacing the settings is the one step that switches profiles; until then the new weights wait aside.
        write_atomically(_waiting_weights(folder, checksum), weights)
        write_atomically(folder / SETTINGS_FILE, (settings.model_dump_json(indent=2) + "\n").encode())
        _waiting_weights(folder, checksum).replace(folder / WEIGHTS_FILE)

    def push_to_hub(self, repo_id: str, *, private: bool | None = None, token: str | None = None) -> str:
        """Upload the profile to a model repository in one commit, and return its address."""
        api = HfApi(token=token)
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        with TemporaryDirectory() as folder:
            self.save_pretrained(folder)
            return str(api.upload_folder(repo_id=repo_id, folder_path=folder, commit_message="Add a cbf_guard profile"))

    @classmethod
    def from_pretrained(cls, source: str | Path, **hub_options: Any) -> "Profile":
        """From a folder or a Hub id. `hub_options`, such as `revision` and `token`, go to huggingface_hub."""
        folder = Path(source).expanduser()
        if not folder.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(source)):
            try:
                files = [SETTINGS_FILE, WEIGHTS_FILE]
                folder = Path(snapshot_download(str(source), allow_patterns=files, **hub_options))
            except (OSError, ValueError) as error:
                raise ProfileError(
                    f"The profile {source} is neither a folder nor a Hub repository within reach. Check the name, "
                    "and for a private repository run `hf auth login`."
                ) from error
        return cls.load(folder)

    @classmethod
    def load(cls, folder: str | Path) -> "Profile":
        settings = read_settings(Path(folder))
        waiting = _waiting_weights(Path(folder), settings.weights_sha256)
        try:
            weights = (waiting if waiting.exists() else Path(folder, WEIGHTS_FILE)).read_bytes()
        except OSError as error:
            raise _damaged(folder, f"{WEIGHTS_FILE} cannot be read ({error.strerror})") from error
        if hashlib.sha256(weights).hexdigest() != settings.weights_sha256:
            raise _damaged(folder, f"{WEIGHTS_FILE} does not match its checksum")
        groups: dict[str, dict[str, Tensor]] = {part: {} for part in [*_PARTS, "extras"]}
        try:
            for key, value in safetensors.torch.load(weights).items():
                part, name = key.split(".", 1)
                groups[part][name] = value.float()
            parts = {part: kind(**groups[part]) for part, kind in _PARTS.items()}
        except (KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise _damaged(folder, f"{WEIGHTS_FILE} does not hold a profile's tensors") from error
        if not all(value.isfinite().all() for group in groups.values() for value in group.values()):
            raise _damaged(folder, "some weights are not finite")
        if parts["barrier"].offset.shape != (len(settings.layers) + 1, max(len(settings.categories), 1)):
            raise _damaged(folder, "its layers or categories do not match its weights")
        return cls(settings, extras=groups["extras"], **parts)


def _waiting_weights(folder: Path, checksum: str) -> Path:
    return folder / f".{checksum[:16]}.{WEIGHTS_FILE}"


def as_stored(value: Tensor) -> Tensor:
    """`value` at the precision that a profile keeps."""
    value = value.detach().cpu()
    return (value.half() if value.numel() >= _HALF_PRECISION_FROM else value.float()).contiguous().clone()


def read_settings(folder: Path) -> Settings:
    try:
        fields = json.loads((folder / SETTINGS_FILE).read_bytes())
    except OSError as error:
        raise ProfileError(f"{folder} is not a profile: its {SETTINGS_FILE} cannot be read.") from error
    except ValueError as error:
        raise _damaged(folder, f"{SETTINGS_FILE} is not JSON ({error})") from error
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if not isinstance(version, int) or version < 1:
        raise _damaged(folder, f"{SETTINGS_FILE} has no format_version")
    if version > FORMAT_VERSION:
        raise ProfileError(
            f"The profile {folder} has the newer format {version}; this release reads up to {FORMAT_VERSION}. "
            "Upgrade cbf_guard."
        )
    try:
        return Settings.model_validate(fields)
    except ValidationError as error:
        raise _damaged(folder, describe_invalid(error)) from error


def _damaged(folder: str | Path, cause: str) -> ProfileError:
    return ProfileError(f"The profile {folder} is damaged: {cause}. Copy it again, or refit with `cbf-guard fit`.")
