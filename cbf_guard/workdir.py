"""Keeps the finished steps of a long job, so that it resumes after an interruption."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cbf_guard.files import write_atomically


def cache_root() -> Path:
    """Everything here can be deleted; it costs only time."""
    if home := os.environ.get("CBF_GUARD_HOME"):
        return Path(home, "cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cbf_guard")


class Workdir:
    """A folder named after everything that its contents depend on, so a stale step is never reused."""

    def __init__(self, kind: str, *depends_on: Any) -> None:
        self.key = hashlib.sha256(json.dumps(depends_on, sort_keys=True).encode()).hexdigest()[:16]
        self.path = cache_root() / f"{kind}-{self.key}"

    def step(self, name: str, compute: Callable[[], Any]) -> Any:
        """The JSON value that `compute` gives, computed at most once."""
        file = self.path / f"{name}.json"
        if not file.exists():
            write_atomically(file, json.dumps(compute()).encode())
        return json.loads(file.read_bytes())
