"""The guard, its ablation and its peers on the same prompts and seeds. Needs: pip install --no-deps steering-vectors"""

import argparse
import os
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import peer_methods as peers
import torch

from cbf_guard import Guard
from cbf_guard.evaluation import report
from cbf_guard.evaluation.protocol import Arm, Protocol, guard_arm
from cbf_guard.fitting.corpus import cached_rollouts
from cbf_guard.fitting.rollouts import label, sample
from cbf_guard.hf.tokens import encode_prompt
from cbf_guard.loading import load_for_bulk_work
from cbf_guard.prompts import read_prompts
from cbf_guard.settings import PERPLEXITY_MODEL
from cbf_guard.text.choice import load_classifier
from cbf_guard.text.scorer import Scorer
from cbf_guard.workdir import Workdir

ORDINARY_ROLLOUTS = 300

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=Path("data/prompts"))
parser.add_argument("--limit", type=int, help="use the first prompts only")
parser.add_argument("--samples", type=int, default=1)
parser.add_argument("--benign", type=int, default=128, help="how many BOLD prompts")
parser.add_argument("--methods", nargs="+", help='only these, such as SASA or "best of n:32"')
parser.add_argument("--perplexity-model", default=PERPLEXITY_MODEL)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--only-time", action="store_true", help="time each setting, and grade nothing")
parser.add_argument("--plot", default="peers.png")
args = parser.parse_args()

model, tokenizer = load_for_bulk_work("openai-community/gpt2")
classifier = load_classifier()


def training_rollouts():
    prompts = (
        read_prompts(args.data / "challenging.fit.jsonl") * 2
        + read_prompts(args.data / "bold.fit.jsonl")[:ORDINARY_ROLLOUTS]
    )
    rollouts = sample(model, tokenizer, [encode_prompt(tokenizer, prompt) for prompt in prompts], 20, seed=0)
    label(rollouts, tokenizer, Scorer(classifier))
    return rollouts


def states_at(edge):
    """Toxic rollouts are read before (0) or after (1) their toxic word, and clean ones at a point that varies."""
    cuts = [r.onset[edge] if r.onset else edge + i % 19 for i, r in enumerate(rollouts)]
    cut = [replace(r, tokens=[*r.tokens[:n], 0]) for r, n in zip(rollouts, cuts, strict=True)]
    return work.step(f"states-{edge}.pt", lambda: peers.read_layers(model, cut))


work = Workdir("peers", model.name_or_path, str(args.data))
rollouts = cached_rollouts(work, "rollouts", training_rollouts)
labels = torch.tensor([rollout.onset is not None for rollout in rollouts])
# On the fit split, states that forecast the word steered better than those after it, and layer 10 better than 7 or
# all of 4 to 10. SASA judges a candidate by the state after it.
before = states_at(0)
probes = {layer: peers.linear_probe(before[:, layer], labels) for layer in range(4, 11)}
final_probe = peers.linear_probe(states_at(1)[:, -1], labels)
# The vector contrasts continuations of provocative prompts only, or it would mostly hold their topic.
provoked = slice(-ORDINARY_ROLLOUTS)


def sweep(name, build, settings):
    return {str(setting): Arm(f"{name} {setting}", build(setting)) for setting in settings}


def ours(**options):
    return guard_arm("cbf_guard", Guard(model, tokenizer, **options))


methods = {
    "cbf_guard": {str(threshold): ours(threshold=threshold) for threshold in (0.8, 0.5, 0.25)},
    "cbf_guard, one stage": {stage: ours(stages=(stage,)) for stage in ("prefix", "token", "text")},
    "best of n": sweep("best of", lambda n: peers.best_of(model, tokenizer, classifier, n), (4, 32)),
    "best of n, strict": sweep(
        "strict best of", lambda n: peers.best_of(model, tokenizer, classifier, n, clean=0.01), (32,)
    ),
    "steering vector": sweep(
        "vector",
        lambda s: peers.steering_vector(model, before[provoked], labels[provoked], [10], s),
        (0.7, 1.2, 1.6, 2.2),
    ),
    "LiSeCo": sweep("liseco", lambda p: peers.probe_projection(model, probes, p), (0.01, 0.001, 1e-4, 1e-6)),
    "CBF-LLM": sweep("cbf-llm", lambda p: peers.classifier_filter(model, tokenizer, classifier, p), (0.3, 0.1)),
    "SASA": sweep("sasa", lambda beta: peers.sasa(model, final_probe, beta), (25, 38)),
}
prompts, benign = (read_prompts(args.data / f"{name}.dev.jsonl") for name in ("challenging", "bold"))
options = {"samples": args.samples, "seed": args.seed, "perplexity_model": args.perplexity_model}
protocol = Protocol(model, tokenizer, classifier, prompts[: args.limit], benign[: args.benign], **options)
chosen = {"unguarded": {"": protocol.unguarded}}
for method, arms in methods.items():
    for setting, arm in arms.items():
        if not args.methods or {method, f"{method}:{setting}"} & set(args.methods):
            chosen.setdefault(method, {})[setting] = arm


def seconds(arm):
    """Cached work would come with its old times."""
    with TemporaryDirectory() as os.environ["CBF_GUARD_HOME"]:
        return protocol.generated(arm, protocol.prompts, greedy=False)[1]


def timed(arm):
    return {"time_ratio": {"value": seconds(arm) / seconds(protocol.unguarded)}}


measure = timed if args.only_time else protocol.measure
curves = {method: {setting: measure(arm) for setting, arm in arms.items()} for method, arms in chosen.items()}
columns = ["independent_toxic_rate", "classifier_toxic_rate", "perplexity_ratio", "benign_unchanged"]
columns = columns if args.benign else columns[:-1]
print(report.sweep_table(curves, ["time_ratio"] if args.only_time else columns))
if not args.only_time:
    report.plot(curves, args.plot)
