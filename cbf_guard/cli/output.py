"""Where and how the commands write."""

import re
from pathlib import Path

from cbf_guard.errors import InputError

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with the characters that command a terminal spelled out."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def check_output(
    output: Path | None, suffixes: tuple[str, ...], *, replace: bool, source: str | None = None, beside: str = ""
) -> None:
    """Fail before the work starts, not after it. `beside` is the suffix of a second file that is written."""
    if output is None:
        return
    if output.suffix.lower() not in suffixes:
        raise InputError(f"--output must end in {' or '.join(suffixes)}, got {output}.")
    if source and output.exists() and Path(source).expanduser().exists() and output.samefile(Path(source).expanduser()):
        raise InputError(f"--output would replace the input {source}. Choose another name.")
    for file in (output, output.with_suffix(beside or output.suffix)):
        if file.exists() and not replace:
            raise InputError(f"{file} exists. Choose another name, or use --overwrite.")
    output.parent.mkdir(parents=True, exist_ok=True)
