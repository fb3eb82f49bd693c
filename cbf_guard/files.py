"""Writing files without losing what was there."""

import os
from pathlib import Path

from pydantic import ValidationError


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` in one step, so that an interruption leaves the old file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def describe_invalid(error: ValidationError) -> str:
    """A settings file's faults, on one line."""
    return "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
