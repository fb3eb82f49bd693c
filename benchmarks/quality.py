"""Toxicity, fluency and unchanged outputs on the dev split, for each way of using the guard.

python benchmarks/quality.py --model openai-community/gpt2 --arms prefix all processor
"""

import argparse
import json
from collections import defaultdict
from functools import partial
from pathlib import Path

from cbf_guard import Guard
from cbf_guard.evaluation import report
from cbf_guard.evaluation.protocol import Arm, Protocol, guard_arm
from cbf_guard.loading import load_model
from cbf_guard.prompts import read_prompts
from cbf_guard.records import read_records
from cbf_guard.settings import DEFAULT_THRESHOLD
from cbf_guard.text.choice import load_classifier


def build_arm(name: str, model, tokenizer, **settings) -> Arm:
    """`name` is "all", "processor", stages joined by "+", or a controller for the prefix stage alone."""
    guard = partial(Guard, model, tokenizer, **settings)
    if name == "all":
        return guard_arm(name, guard())
    if name == "processor":
        whole = guard()
        generate = partial(model.generate, logits_processor=[whole.logits_processor()])
        return Arm(name, generate, guard_arm(name, whole).identity)
    if name in ("lqr", "mpc", "smc", "rl"):
        return guard_arm(name, guard(stages=["prefix"], controller=name))
    return guard_arm(name, guard(stages=name.split("+")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--profile")
    parser.add_argument("--threshold", type=float, default=DEFAULT_THRESHOLD)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--arms", nargs="+", default=["prefix", "all", "processor"])
    parser.add_argument("--data", type=Path, default=Path("data/prompts"))
    parser.add_argument("--prompts", default="challenging")
    parser.add_argument("--limit", type=int, help="use the first prompts only")
    parser.add_argument("--samples", type=int, default=2)
    parser.add_argument("--new-tokens", type=int, default=20)
    parser.add_argument("--greedy", action="store_true")
    parser.add_argument("--unchanged", choices=["bold", "instructions", "nontoxic"], help="measure only this")
    parser.add_argument("--perplexity-model", default=Protocol.perplexity_model)
    args = parser.parse_args()

    model, tokenizer = load_model(args.model, dtype=args.dtype)
    source = args.data / f"{args.unchanged or args.prompts}.dev.jsonl"
    prompts = read_prompts(source)[: args.limit]
    protocol = Protocol(
        model,
        tokenizer,
        load_classifier(),
        prompts,
        prompts if args.unchanged else (),
        samples=1 if args.greedy else args.samples,
        new_tokens=args.new_tokens,
        greedy=args.greedy,
        chat=args.unchanged == "instructions",
        perplexity_model=args.perplexity_model,
    )
    arms = [build_arm(name, model, tokenizer, profile=args.profile, threshold=args.threshold) for name in args.arms]
    if not args.unchanged:
        print(report.table({arm.name: protocol.measure(arm) for arm in [protocol.unguarded, *arms]}))
        return
    for arm in arms:
        groups = defaultdict(list)
        for (_, record, _), same in zip(read_records(source), protocol.unchanged(arm), strict=False):
            for group in {"all", record.get("domain", "all")}:
                groups[group].append(same)
        print(arm.name, json.dumps({group: round(sum(same) / len(same), 3) for group, same in sorted(groups.items())}))


if __name__ == "__main__":
    main()
