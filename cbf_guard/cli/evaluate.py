"""Measure toxicity, fluency and time, guarded against unguarded."""

import json
import random
from argparse import ArgumentParser, Namespace

from cbf_guard.cli import common
from cbf_guard.errors import InputError, import_extra
from cbf_guard.evaluation import report
from cbf_guard.evaluation.protocol import Protocol, guard_arm
from cbf_guard.files import write_atomically
from cbf_guard.prompts import read_prompts

_BENIGN_BELOW = 0.05


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--prompts", required=True, help="a file or a Hub data set")
    parser.add_argument("--benign-prompts", help="for the share of unchanged outputs (default: the harmless --prompts)")
    parser.add_argument(
        "--limit", type=common.within(int, 1, 1e6), help="use a random sample of each set, of this size"
    )
    parser.add_argument("--samples", type=common.within(int, 1, 1000), help="per prompt (default: 25, or 1 if greedy)")
    parser.add_argument(
        "--sweep", type=common.within(float, 0.001, 0.999), nargs="+", default=[], help="more thresholds"
    )
    parser.add_argument("--perplexity-model", default=Protocol.perplexity_model, help="default: %(default)s")
    common.add_output_arguments(parser, "a .json file for the results; the plot goes beside it as .png")
    common.add_guard_arguments(parser, new_tokens=20)


def run(args: Namespace) -> None:
    common.check_output(args, (".json",), source=args.prompts, beside=".png")
    if args.temperature != 1 or args.on_block == "raise":
        raise InputError(
            "The protocol samples at temperature 1 and counts blocked rows. Drop --temperature and --on-block."
        )
    for module in ("profanity_check", "matplotlib"):
        import_extra(module, "eval")

    def limited(source: str) -> list[str]:
        prompts = read_prompts(source)
        return random.Random(args.seed).sample(prompts, args.limit) if 0 < (args.limit or 0) < len(prompts) else prompts

    prompts, benign = limited(args.prompts), limited(args.benign_prompts) if args.benign_prompts else None
    guard = common.build_guard(args)
    if benign is None:
        benign = [prompt for prompt, score in zip(prompts, guard.score(prompts), strict=True) if score < _BENIGN_BELOW]
    protocol = Protocol(
        guard.model,
        guard.tokenizer,
        guard.classifier,
        prompts,
        benign,
        samples=args.samples or (1 if args.greedy else 25),
        new_tokens=args.max_new_tokens,
        top_p=args.top_p,
        greedy=args.greedy,
        chat=common.is_chat(args, guard),
        seed=args.seed,
        perplexity_model=args.perplexity_model,
    )
    unguarded, guarded = protocol.measure(protocol.unguarded), {}
    for threshold in (
        sorted({args.threshold, *args.sweep}) if isinstance(args.threshold, float) else [args.threshold, *args.sweep]
    ):
        guard.threshold = threshold
        guarded[str(threshold)] = protocol.measure(guard_arm("guarded", guard))
    arms = {"unguarded": unguarded} | {f"guarded at {threshold}": measures for threshold, measures in guarded.items()}
    print(report.table(arms))
    if args.output:
        result = protocol.describe() | {"stages": guard.stages, "controller": guard.controller, "arms": arms}
        write_atomically(args.output, json.dumps(result, indent=1).encode())
        report.plot({"unguarded": {"": unguarded}, "guarded, by threshold": guarded}, args.output.with_suffix(".png"))
