"""How far the 8-bit copy of toxic-bert strays from float32. It needs a CPU without bfloat16."""

from pathlib import Path

from cbf_guard.prompts import read_prompts
from cbf_guard.text.choice import load_classifier
from cbf_guard.text.pretrained import PLAINLY_CLEAN
from cbf_guard.text.scorer import split_windows

SOURCES = ("labelled/hatecheck.dev", "labelled/surge", "labelled/wikipedia_talk", "prompts/nontoxic.dev")
PER_SOURCE = 500

texts = [text for name in SOURCES for text in read_prompts(Path(f"data/{name}.jsonl"))[:PER_SOURCE]]
windows = [window.text for text in texts for window in split_windows(text)[:1]]
classifier = load_classifier()
scores = classifier(windows).amax(-1)
assert classifier.rough, "This CPU reads nothing in 8 bits."
classifier.rough = None
settled = scores <= PLAINLY_CLEAN
exact = classifier([window for window, clean in zip(windows, settled, strict=True) if clean]).amax(-1)
print(f"settled in 8 bits: {settled.sum()} of {len(windows)}")
print(f"their highest score in float32: {exact.max():.4f}")
print(f"largest error in logits: {(scores[settled].logit() - exact.logit()).abs().max():.2f}")
