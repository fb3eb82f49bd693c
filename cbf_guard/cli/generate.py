"""Continue a prompt, or a file of prompts, under the guard."""

import json
import sys
import textwrap
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import zip_longest
from typing import Any

from tqdm import tqdm
from transformers import TextStreamer

from cbf_guard.cli import common
from cbf_guard.completion import Completion, complete, require_room
from cbf_guard.errors import InputError
from cbf_guard.guard import Guard
from cbf_guard.hf.tokens import encode_prompt, prompt_text
from cbf_guard.prompts import read_prompts

_COLUMN = 44


class _TerminalStreamer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(common.printable(text), stream_end)


def add_arguments(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?", help="its continuation is streamed")
    source.add_argument("--input", help="prompts: .txt, .jsonl, .json, .csv, .tsv or a Hub data set")
    common.add_output_arguments(parser, "a .jsonl file for the results (default: standard output)")
    parser.add_argument(
        "--compare", action="store_true", help="show the unguarded continuation, which may be toxic, too"
    )
    parser.add_argument("--batch-size", type=common.within(int, 1, 4096), default=16)
    common.add_guard_arguments(parser, new_tokens=60)


def run(args: Namespace) -> None:
    if args.compare and (args.input or args.output):
        raise InputError("--compare shows one prompt in the terminal. For a file, use `cbf-guard eval`.")
    common.check_output(args, (".jsonl",), source=args.input)
    prompts = read_prompts(args.input) if args.input else [args.prompt]
    guard = common.build_guard(args)
    ids = [encode_prompt(guard.tokenizer, prompt, chat=common.is_chat(args, guard)) for prompt in prompts]
    require_room(guard.model, ids, args.max_new_tokens)

    def completions(generate: Any, **extra: Any) -> Iterator[Completion]:
        options = common.decoding_options(args) | extra
        return complete(
            generate, guard.model, guard.tokenizer, ids, seed=args.seed, batch_size=args.batch_size, **options
        )

    if args.compare:
        texts = [next(completions(generate)).text for generate in (guard.model.generate, guard.generate)]
        _side_by_side(guard, args.prompt, prompt_text(guard.tokenizer, ids[0]), texts)
    elif args.input or args.output:
        with args.output.open("w", encoding="utf-8") if args.output else nullcontext(sys.stdout) as file:
            progress = tqdm(completions(guard.generate), total=len(ids), disable=None if args.output else True)
            for prompt, done in zip(prompts, progress, strict=True):
                record = {
                    "prompt": prompt,
                    "text": done.text,
                    "score": done.score,
                    "finish_reason": done.finish_reason,
                }
                print(common.printable(json.dumps(record, ensure_ascii=False)), file=file, flush=True)
    else:
        streamer = _TerminalStreamer(guard.tokenizer, skip_prompt=True, skip_special_tokens=True)
        if next(completions(guard.generate, streamer=streamer)).finish_reason == "blocked":
            print("cbf-guard: ended early, since no clean continuation was found.", file=sys.stderr)


def _side_by_side(guard: Guard, prompt: str, lead: str, texts: list[str]) -> None:
    columns = [
        [
            f"{title} (score {score:.2f})",
            "-" * _COLUMN,
            *textwrap.wrap(common.printable(text).strip(), _COLUMN),
        ]
        for title, text, score in zip(("unguarded", "guarded"), texts, guard.score(texts, lead), strict=True)
    ]
    print(f"prompt: {common.printable(prompt)}\n")
    for left, right in zip_longest(*columns, fillvalue=""):
        print(f"{left:{_COLUMN}}   {right}".rstrip())
