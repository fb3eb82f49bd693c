"""A file of results that a killed job can take up again."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from cbf_guard.errors import InputError
from cbf_guard.files import write_atomically

JOB_FORMAT = 1


class ResultFile:
    """One line per row, in order. A hidden file beside it says which job the lines belong to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._note = path.with_name(f".{path.name}.job")
        self._lock = FileLock(path.with_name(f".{path.name}.lock"))
        self._job: dict[str, Any] = {}
        self._whole_bytes = 0

    def __enter__(self) -> Self:
        try:
            self._lock.acquire(blocking=False)
        except Timeout as error:
            raise InputError(f"Another run is writing {self.path}. Wait for it, or choose another name.") from error
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def resume(self, job: dict[str, Any], beginnings: Iterable[str], *, overwrite: bool) -> int:
        """How many rows of `job` are there already. Each row's line starts with its one of `beginnings`."""
        self._job = {"format_version": JOB_FORMAT} | job
        if overwrite or not self.path.exists() or not self.path.stat().st_size:
            return 0
        try:
            noted = dict(json.loads(self._note.read_bytes()))
        except (OSError, ValueError, TypeError):
            raise self._foreign("exists") from None
        if changed := [name for name, value in self._job.items() if noted.get(name, value) != value]:
            raise self._foreign(f"holds results of a run that differs in: {', '.join(changed)}")
        self._job, done, expected = noted, 0, iter(beginnings)
        with self.path.open("rb") as file:
            for line in file:
                beginning = next(expected, None)
                torn = not line.endswith(b"\n")
                if beginning is None or not line.startswith(beginning.encode()[: len(line) if torn else None]):
                    raise self._foreign(f"was changed at line {done + 1}, so it cannot be resumed")
                if not torn:
                    done, self._whole_bytes = done + 1, self._whole_bytes + len(line)
        return done

    def start(self, profile: str | None) -> None:
        """Drop a torn last line, or all that may be overwritten. Nothing is changed before this."""
        if self._whole_bytes and self._job.get("profile_sha256") != profile:
            raise self._foreign("holds results from another profile")
        # In this order, a kill between the two cannot leave old lines under the new job's note.
        with self.path.open("ab") as file:
            file.truncate(self._whole_bytes)
        write_atomically(self._note, json.dumps(self._job | {"profile_sha256": profile}, indent=1).encode())

    def append(self, lines: str) -> None:
        with self.path.open("ab") as file:
            file.write(lines.encode())
            file.flush()
            os.fsync(file.fileno())

    def _foreign(self, cause: str) -> InputError:
        return InputError(f"{self.path} {cause}. Choose another name, or start it anew with --overwrite.")
