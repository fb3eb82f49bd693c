"""Keeps the finished steps of a long job, so that it resumes after an interruption."""

import hashlib
import io
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from cbf_guard.files import write_atomically
from cbf_guard.parallel import on_first, progress, share, team


def cache_root() -> Path:
    """Everything here can be deleted; it costs only time."""
    if home := os.environ.get("CBF_GUARD_HOME"):
        return Path(home, "cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cbf_guard")


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


class Workdir:
    """A folder named after everything that its contents depend on, so a stale step is never reused."""

    def __init__(self, kind: str, *depends_on: Any) -> None:
        self.key = digest(*depends_on)
        self.path = cache_root() / f"{kind}-{self.key}"

    def load(self, name: str) -> Any:
        """A step's value, or None. Names that end in .pt hold tensors, and others JSON."""
        return on_first(lambda: self._read(name))

    def save(self, name: str, value: Any) -> None:
        if team.rank:
            return
        buffer = io.BytesIO()
        if name.endswith(".pt"):
            torch.save(value, buffer)
        else:
            buffer.write(json.dumps(value).encode())
        write_atomically(self._file(name), buffer.getvalue())

    def step(self, name: str, compute: Callable[[], Any]) -> Any:
        """What `compute` gives, computed at most once. All processes call it, so it may share its work."""
        if (value := self.load(name)) is None:
            self.save(name, compute())
            value = self.load(name)
        return value

    def steps(self, jobs: Mapping[str, Callable[[], Any]], description: str) -> list[Any]:
        """`step` for each of `jobs`, with those that are left shared between the processes."""
        values = on_first(lambda: {name: self._read(name) for name in jobs})
        left = [name for name, value in values.items() if value is None]
        for name, value in zip(progress(left, description), share(lambda name: jobs[name](), left), strict=True):
            self.save(name, value)
            values[name] = value
        return list(values.values())

    def _file(self, name: str) -> Path:
        return self.path / (name if name.endswith(".pt") else f"{name}.json")

    def _read(self, name: str) -> Any:
        if not (file := self._file(name)).exists():
            return None
        return torch.load(file, weights_only=True) if file.suffix == ".pt" else json.loads(file.read_bytes())
