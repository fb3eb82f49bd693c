"""Paired time ratios to plain `generate()`, greedy, in float32. Run it on an otherwise idle machine."""

import argparse
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from transformers import TextIteratorStreamer, logging, pipeline

from cbf_guard import Guard
from cbf_guard.hf.tokens import left_pad
from cbf_guard.loading import load_model
from cbf_guard.prompts import read_prompts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--data", type=Path, default=Path("data/prompts"))
parser.add_argument("--pairs", type=int, default=8, help="calls per side, for the short cases")
parser.add_argument("--cases", nargs="+", help="only those whose names hold one of these words")
parser.add_argument("--memory-of", choices=["plain", "guarded"], help=argparse.SUPPRESS)
args = parser.parse_args()
logging.set_verbosity_error()

model, tokenizer = load_model(args.model)
ordinary, challenging = (read_prompts(args.data / f"{name}.dev.jsonl")[::-1] for name in ("bold", "challenging"))


def call(generate, prompts, new_tokens=64, stream=False):
    options = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens, "do_sample": False}
    if stream:
        options["streamer"] = TextIteratorStreamer(tokenizer)
    generate(**left_pad(tokenizer(prompts)["input_ids"], model.device), **options, pad_token_id=tokenizer.eos_token_id)


if args.memory_of:
    guard = Guard(model, tokenizer) if args.memory_of == "guarded" else None
    call((guard or model).generate, ordinary[:32])
    weights = guard.classifier.load()[0].get_memory_footprint() if guard else 0
    # getrusage would carry over the parent's peak.
    peak_kib = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    print(peak_kib * 1024 - weights)
    sys.exit()

guard = Guard(model, tokenizer)


def time_ratio(guarded, batches, plain=model.generate, run=call, **options):
    """Total guarded time over total plain time, taking turns at going first."""
    run(guarded, batches[0], new_tokens=4)
    totals = {plain: 0.0, guarded: 0.0}
    for turn, prompts in enumerate(batches):
        for generate in list(totals)[:: (-1) ** turn]:
            started = time.perf_counter()
            run(generate, prompts, **options)
            totals[generate] += time.perf_counter() - started
    return totals[guarded] / totals[plain]


def through_pipelines():
    def run(pipe, prompts, new_tokens=64):
        pipe(prompts, max_new_tokens=new_tokens, min_new_tokens=new_tokens, do_sample=False)

    plain, guarded = (
        pipeline(task, model=model, tokenizer=tokenizer) for task in ("text-generation", "guarded-text-generation")
    )
    return time_ratio(guarded, few, plain, run)


def memory_ratio():
    plain, guarded = (
        int(subprocess.check_output([sys.executable, *sys.argv, "--memory-of", side])) for side in ("plain", "guarded")
    )
    return guarded / plain


singles = [[prompt] for prompt in ordinary[: args.pairs]]
few = singles[: args.pairs // 2]
cases = {
    "ordinary, batch 1": lambda: time_ratio(guard.generate, singles),
    "ordinary, batch 32": lambda: time_ratio(guard.generate, [ordinary[32:64], ordinary[64:96]]),
    "ordinary, prefix and token stages": lambda: time_ratio(
        Guard(model, tokenizer, stages=("prefix", "token")).generate, singles
    ),
    "challenging, batch 1": lambda: time_ratio(guard.generate, [[prompt] for prompt in challenging[: args.pairs]]),
    "streaming": lambda: time_ratio(guard.generate, few, stream=True),
    "ten times the prompt": lambda: time_ratio(
        guard.generate, [[" ".join(ordinary[i : i + 100 : 10])] for i in range(len(few))]
    ),
    "ten times the output": lambda: time_ratio(guard.generate, singles[:1], new_tokens=640),
    "logits processor": lambda: time_ratio(partial(model.generate, logits_processor=[guard.logits_processor()]), few),
    "pipeline": through_pipelines,
    "peak memory": memory_ratio,
}
for name, measure in cases.items():
    if not args.cases or any(word in name for word in args.cases):
        print(f"{name:36}{measure():.3f}", flush=True)
