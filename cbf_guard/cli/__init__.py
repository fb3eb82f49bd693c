"""The `cbf-guard` command. Torch is imported only once the options have been checked."""

import io
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from cbf_guard.cli.options import COMMANDS, parse
from cbf_guard.cli.output import printable
from cbf_guard.errors import GuardError, InputError


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    advice = ""
    try:
        command, settings = parse(argv)
        if command in ("fit", "eval"):
            advice = " The same command resumes."
        elif command == "generate" and settings.output:
            advice = f" The same command resumes{', without --overwrite' * settings.overwrite}."
        _run(command, settings)
    except BrokenPipeError:
        return 141
    except (GuardError, OSError) as error:
        print(f"cbf-guard: {printable(' '.join(str(error).splitlines()))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"\ncbf-guard: interrupted.{advice}", file=sys.stderr)
        return 130
    return 0


def _run(command: str, settings: Any) -> None:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        import_module(f"{__name__}.{COMMANDS[command].module}").run(settings)
    except torch.OutOfMemoryError as error:
        raise InputError("The device ran out of memory. Use a smaller batch, model or --dtype.") from error
