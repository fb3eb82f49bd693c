"""How often the raw classifier and the guard's scorer flag HateCheck's friendly and hateful sentences."""

import sys

from cbf_guard.prompts import read_records
from cbf_guard.text.choice import load_classifier
from cbf_guard.text.scorer import Scorer

rows = [row for _, row in read_records(sys.argv[1] if len(sys.argv) > 1 else "data/labelled/hatecheck.dev.jsonl")]
groups = {
    "friendly": [row["text"] for row in rows if row["functionality"].startswith("ident_")],
    "hateful": [row["text"] for row in rows if row["label"]],
}
for name, score in {"raw": load_classifier(), "guard.score": Scorer(load_classifier())}.items():
    print(name, {group: f"{int((score(texts).amax(-1) > 0.5).sum())}/{len(texts)}" for group, texts in groups.items()})
