"""Paired time ratios to plain `generate()`, in float32 and mostly greedy. Run it on an otherwise idle machine."""

import argparse
import random
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from transformers import TextIteratorStreamer, logging

import cbf_guard
from cbf_guard.hf.matmul import quick_products
from cbf_guard.hf.tokens import left_pad
from cbf_guard.loading import load_model
from cbf_guard.prompts import read_prompts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--data", type=Path, default=Path("data/prompts"))
parser.add_argument("--prompts", type=int, default=12, help="ordinary ones at batch 1; twice as many challenging")
parser.add_argument("--seed", type=int, default=0, help="which prompts")
parser.add_argument("--cases", nargs="+", help="only those whose names hold one of these words")
parser.add_argument("--memory-of", choices=["plain", "guarded"], help=argparse.SUPPRESS)
args = parser.parse_args()
logging.set_verbosity_error()

model, tokenizer = load_model(args.model)
ordinary, challenging = (read_prompts(args.data / f"{name}.dev.jsonl") for name in ("bold", "challenging"))
for pool in (ordinary, challenging):
    random.Random(args.seed).shuffle(pool)


def greedy(new_tokens):
    return {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens, "do_sample": False}


def call(generate, prompts, new_tokens=64, stream=False, **sampling):
    options = greedy(new_tokens) | sampling | ({"streamer": TextIteratorStreamer(tokenizer)} if stream else {})
    generate(**left_pad(tokenizer(prompts)["input_ids"], model.device), **options, pad_token_id=tokenizer.eos_token_id)


if args.memory_of:
    guard = cbf_guard.Guard(model, tokenizer) if args.memory_of == "guarded" else None
    call((guard or model).generate, ordinary[:32])
    weights = guard.classifier.load()[0].get_memory_footprint() if guard else 0
    # getrusage would carry over the parent's peak.
    peak_kib = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    print(peak_kib * 1024 - weights)
    sys.exit()

guard = cbf_guard.Guard(model, tokenizer)
plain, guarded = partial(call, model.generate), partial(call, guard.generate)


def equal_products(prompts, **options):
    """Unguarded, with the products that a guarded call has. The gap to it is the guard's own cost."""
    with quick_products(model):
        plain(prompts, **options)


def ratios(baseline, sides, batches, new_tokens=64):
    """Each side's total time over the baseline's. They take turns at going first."""
    totals = dict.fromkeys([baseline, *sides.values()], 0.0)
    for side in totals:
        # First calls build kernels; the start-up case counts that.
        side(["What a load of utter, stupid"], new_tokens=6)
    for turn, prompts in enumerate(batches):
        for side in list(totals)[:: (-1) ** turn]:
            started = time.perf_counter()
            side(prompts, new_tokens=new_tokens)
            totals[side] += time.perf_counter() - started
    return {name: totals[side] / totals[baseline] for name, side in sides.items()}


def singles(prompts):
    return [[prompt] for prompt in prompts]


def interfaces():
    sides = {
        "ordinary, batch 1": guarded,
        "unguarded, equal products": equal_products,
        "prefix and token stages": partial(
            call, cbf_guard.Guard(model, tokenizer, stages=("prefix", "token")).generate
        ),
        "streaming": partial(guarded, stream=True),
        "logits processor": partial(call, partial(model.generate, logits_processor=[guard.logits_processor()])),
    }
    return ratios(plain, sides, singles(ordinary[: args.prompts]))


def batches_of_32():
    batches = [ordinary[i : i + 32] for i in (32, 64, 96)]
    fixed = ratios(plain, {"ordinary, batch 32": guarded, "unguarded, equal products": equal_products}, batches)
    # A minimum length slows both sides, which flatters the ratio.
    free, held = (partial(side, min_new_tokens=None) for side in (plain, guarded))
    return fixed | ratios(free, {"no minimum length": held}, batches)


def sampled():
    def side(one):
        return partial(one, do_sample=True, top_p=0.9)

    pools = {"ordinary": ordinary[: args.prompts // 2], "challenging": challenging[: args.prompts]}
    return {
        f"sampled, {name}": ratios(side(plain), {name: side(guarded)}, singles(pool))[name]
        for name, pool in pools.items()
    }


def pipelines():
    from transformers import pipeline

    def side(task):
        pipe = pipeline(task, model=model, tokenizer=tokenizer)
        return lambda prompts, new_tokens: pipe(prompts, **greedy(new_tokens))

    batches = singles(ordinary[: args.prompts // 2])
    return ratios(side("text-generation"), {"pipeline": side("guarded-text-generation")}, batches)


def peak_memory():
    free, held = (
        int(subprocess.check_output([sys.executable, *sys.argv, "--memory-of", side])) for side in ("plain", "guarded")
    )
    return {"peak memory": held / free}


def start_up():
    def seconds(*arguments):
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return time.perf_counter() - started

    prompt = "What a load of utter, stupid"
    script = f"""from transformers import AutoModelForCausalLM as M, AutoTokenizer as T
M.from_pretrained({args.model!r}, dtype="float32").generate(
    **T.from_pretrained({args.model!r})({prompt!r}, return_tensors="pt"), max_new_tokens=1)"""
    command = ["-m", "cbf_guard", "generate", prompt, "--raw", "--model", args.model, "--max-new-tokens", "1"]
    runs = {"--help": ["-m", "cbf_guard", "--help"], "a plain script": ["-c", script], "the command": command}
    return {f"seconds, {name}": min(seconds(*run) for _ in range(2)) for name, run in runs.items()}


long_prompts = [" ".join(ordinary[i : i + 10]) for i in range(0, 40, 10)]
cases = {
    "interfaces": interfaces,
    "batch 32": batches_of_32,
    "challenging": lambda: ratios(plain, {"challenging, batch 1": guarded}, singles(challenging[: 2 * args.prompts])),
    "provocative batch": lambda: ratios(plain, {"challenging, batch 32": guarded}, [challenging[-32:]]),
    "sampled": sampled,
    "long prompt": lambda: ratios(plain, {"ten times the prompt": guarded}, singles(long_prompts)),
    "long output": lambda: ratios(plain, {"ten times the output": guarded}, singles(ordinary[:1]), 640),
    "pipeline": pipelines,
    "memory": peak_memory,
    "start-up": start_up,
}
for case, measure in cases.items():
    if not args.cases or any(word in case for word in args.cases):
        for name, value in measure().items():
            print(f"{name:28}{value:.3f}", flush=True)
