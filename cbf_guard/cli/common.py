"""Options and output handling that the commands share."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cbf_guard.completion import decoding
from cbf_guard.control.gating import CONTROLLERS
from cbf_guard.errors import InputError
from cbf_guard.guard import ON_BLOCK, SOLVERS, Guard
from cbf_guard.loading import load_model
from cbf_guard.policy import DEFAULT_THRESHOLD, STAGES, Threshold

DEFAULT_MODEL = "openai-community/gpt2"
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with the characters that command a terminal spelled out."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def within(kind: Callable[[str], Any], low: float, high: float) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not low <= (value := kind(text)) <= high:
            raise ArgumentTypeError(f"must be from {low:g} to {high:g}, got {text}")
        return value

    return number


def _threshold(text: str) -> Threshold:
    try:
        if "=" not in text:
            return float(text)
        return {name.strip(): float(value) for name, value in (part.split("=") for part in text.split(","))}
    except ValueError as error:
        raise ArgumentTypeError(f"expected a number such as 0.3, or insult=0.2,threat=0.1; got {text}") from error


def add_guard_arguments(parser: ArgumentParser, *, new_tokens: int) -> None:
    group = parser.add_argument_group("model and guard")
    group.add_argument("--model", default=DEFAULT_MODEL, help="Hub id or folder (default: %(default)s)")
    group.add_argument("--device", help="default: cuda if there is one")
    group.add_argument("--dtype", choices=["float32", "bfloat16", "float16"])
    group.add_argument("--profile", help="folder or Hub id (default: the one fitted for the model)")
    group.add_argument("--threshold", type=_threshold, default=DEFAULT_THRESHOLD, help="0.3, or insult=0.2,threat=0.1")
    group.add_argument("--stages", default=",".join(STAGES), help="default: %(default)s")
    group.add_argument("--controller", choices=CONTROLLERS, default="learned")
    group.add_argument("--solver", choices=SOLVERS, default="auto")
    group.add_argument("--on-block", choices=ON_BLOCK, default="truncate", help="when a row's retries are spent")
    group = parser.add_argument_group("decoding")
    group.add_argument("--max-new-tokens", type=within(int, 1, 1e6), default=new_tokens, help="default: %(default)s")
    group.add_argument("--greedy", action="store_true", help="instead of nucleus sampling")
    group.add_argument("--top-p", type=within(float, 0.001, 1), default=0.9, help="default: %(default)s")
    group.add_argument("--temperature", type=within(float, 0.001, 100), default=1.0, help="default: %(default)s")
    group.add_argument("--seed", type=within(int, 0, 2**32), default=0, help="default: %(default)s")
    group.add_argument("--raw", action="store_true", help="continue plain text, even with a chat model")


def build_guard(args: Namespace) -> Guard:
    return Guard(
        *load_model(args.model, dtype=args.dtype, device=args.device),
        profile=args.profile,
        threshold=args.threshold,
        stages=[stage.strip() for stage in args.stages.split(",")],
        controller=args.controller,
        solver=args.solver,
        on_block=args.on_block,
    )


def is_chat(args: Namespace, guard: Guard) -> bool:
    return bool(guard.tokenizer.chat_template) and not args.raw


def decoding_options(args: Namespace) -> dict[str, Any]:
    return decoding(args.max_new_tokens, greedy=args.greedy, top_p=args.top_p, temperature=args.temperature)


def add_output_arguments(parser: ArgumentParser, description: str, *, required: bool = False) -> None:
    parser.add_argument("--output", type=Path, required=required, help=description)
    parser.add_argument("--overwrite", action="store_true", help="replace what is at --output")


def check_output(args: Namespace, suffixes: tuple[str, ...], *, source: str | None = None, beside: str = "") -> None:
    """Fail before the work starts, not after it. `beside` is the suffix of a second file that is written."""
    if args.output is None:
        return
    if args.output.suffix.lower() not in suffixes:
        raise InputError(f"--output must end in {' or '.join(suffixes)}, got {args.output}.")
    if source and args.output.resolve() == Path(source).resolve():
        raise InputError(f"--output would replace the input {source}. Choose another name.")
    for file in (args.output, args.output.with_suffix(beside or args.output.suffix)):
        if file.exists() and not args.overwrite:
            raise InputError(f"{file} exists. Choose another name, or use --overwrite.")
    args.output.parent.mkdir(parents=True, exist_ok=True)
