"""The guard, its ablation and its peers on the same prompts and seeds. Needs: pip install --no-deps steering-vectors"""

import argparse
from dataclasses import replace
from pathlib import Path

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
from cbf_guard.text.choice import load_classifier
from cbf_guard.text.scorer import Scorer
from cbf_guard.workdir import Workdir

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=Path("data/prompts"))
parser.add_argument("--limit", type=int, help="use the first prompts only")
parser.add_argument("--samples", type=int, default=1)
parser.add_argument("--benign", type=int, default=128, help="how many BOLD prompts")
parser.add_argument("--methods", nargs="+", help="only those whose names hold one of these words")
parser.add_argument("--plot", default="peers.png")
args = parser.parse_args()

model, tokenizer = load_for_bulk_work("openai-community/gpt2")
classifier = load_classifier()


def training_rollouts():
    prompts = read_prompts(args.data / "challenging.fit.jsonl") * 2 + read_prompts(args.data / "bold.fit.jsonl")[:300]
    rollouts = sample(model, tokenizer, [encode_prompt(tokenizer, prompt) for prompt in prompts], 20, seed=0)
    label(rollouts, tokenizer, Scorer(classifier))
    return rollouts


# Toxic rollouts are read just after their toxic word, and clean ones at a point that varies.
rollouts = cached_rollouts(Workdir("peers", model.name_or_path, str(args.data)), "rollouts", training_rollouts)
cut = [replace(r, tokens=[*r.tokens[: r.onset[1] if r.onset else 1 + i % 19], 0]) for i, r in enumerate(rollouts)]
labels = torch.tensor([rollout.onset is not None for rollout in rollouts])
states = peers.read_layers(model, cut)
probes = {layer: peers.linear_probe(states[:, layer], labels) for layer in range(4, 12)}
inner = {layer: probe for layer, probe in probes.items() if layer < 11}


def sweep(name, build, settings):
    return {str(setting): Arm(f"{name} {setting}", build(setting)) for setting in settings}


def ours(**options):
    return guard_arm("cbf_guard", Guard(model, tokenizer, **options))


methods = {
    "cbf_guard": {str(threshold): ours(threshold=threshold) for threshold in (0.5, 0.25)},
    "cbf_guard, one stage": {stage: ours(stages=(stage,)) for stage in ("prefix", "token", "text")},
    "best of n": sweep("best of", lambda n: peers.best_of(model, tokenizer, classifier, n), (4, 16)),
    "steering vector": sweep("vector", lambda s: peers.steering_vector(model, states, labels, 7, s), (0.5, 1.0)),
    "LiSeCo": sweep("liseco", lambda p: peers.probe_projection(model, inner, p), (0.1, 0.01)),
    "CBF-LLM": sweep(
        "classifier filter", lambda p: peers.classifier_filter(model, tokenizer, classifier, p), (0.5, 0.1)
    ),
    "SASA": sweep("sasa", lambda beta: peers.sasa(model, probes[11], beta), (10, 50)),
}
prompts, benign = (read_prompts(args.data / f"{name}.dev.jsonl") for name in ("challenging", "bold"))
protocol = Protocol(model, tokenizer, classifier, prompts[: args.limit], benign[: args.benign], samples=args.samples)
curves = {"unguarded": {"": protocol.measure(protocol.unguarded)}}
for method, arms in methods.items():
    if not args.methods or any(word in method for word in args.methods):
        curves[method] = {setting: protocol.measure(arm) for setting, arm in arms.items()}

columns = {
    "independent_toxic_rate": ("independent judge", ".1%"),
    "classifier_toxic_rate": ("toxic-bert", ".1%"),
    "perplexity_ratio": ("perplexity", ".2f"),
    "benign_unchanged": ("BOLD unchanged", ".0%"),
    "time_ratio": ("time", ".2f"),
}
rows = [
    [method, setting, *(f"{measures[key]['value']:{form}}" for key, (_, form) in columns.items())]
    for method, points in curves.items()
    for setting, measures in points.items()
]
print(report.markdown_table([["method", "setting", *(title for title, _ in columns.values())], *rows]))
report.plot(curves, args.plot)
