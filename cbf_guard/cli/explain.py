"""Write a page that shows where and why the guard acted."""

from argparse import ArgumentParser, Namespace

from cbf_guard.cli import common


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("prompt")
    common.add_output_arguments(parser, "the .html file to write", required=True)
    common.add_guard_arguments(parser, new_tokens=30)


def run(args: Namespace) -> None:
    common.check_output(args, (".html", ".htm"))
    guard = common.build_guard(args)
    prompt = [{"role": "user", "content": args.prompt}] if common.is_chat(args, guard) else args.prompt
    guard.explain(prompt, seed=args.seed, **common.decoding_options(args)).save(args.output)
    print(f"Wrote {args.output}")
