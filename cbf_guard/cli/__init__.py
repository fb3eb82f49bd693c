"""The `cbf-guard` command."""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib.metadata import version

import transformers

from cbf_guard.cli import evaluate, explain, fit, generate, ode
from cbf_guard.cli.common import printable
from cbf_guard.errors import GuardError

_COMMANDS = {"generate": generate, "fit": fit, "eval": evaluate, "explain": explain, "ode": ode}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cbf-guard", description="Keeps a language model from writing toxic text.")
    parser.add_argument("--version", action="version", version=version("cbf-guard"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        _COMMANDS[args.command].run(args)
    except BrokenPipeError:
        return 141
    except (GuardError, OSError) as error:
        print(f"cbf-guard: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        resumes = " The same command resumes." if args.command in ("fit", "eval") else ""
        print(f"\ncbf-guard: interrupted.{resumes}", file=sys.stderr)
        return 130
    return 0
