"""Runs the examples of the manual, on a tiny model and with small fits. test_real_models has the README's Python."""

import io
import json
import re
import shlex
import shutil
import sys
from functools import partial
from pathlib import Path

import datasets
import pytest
import tiny
import torch
from conftest import launcher, run_command

import cbf_guard
from cbf_guard.cli import main
from cbf_guard.registry import folder_for
from cbf_guard.text.pretrained import PretrainedClassifier

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALL_FIT = {"rollouts": 400, "steps": 1, "new_tokens": 6}
TEXTS = [f"{a} {b}" for a in tiny.WORDS[:3] for b in tiny.WORDS[28:36]]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = (shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines())
    return [words for words in lines if words[0] in ("cbf-guard", "accelerate")]


def by_words(classifier, texts):
    return torch.tensor(tiny.insults(texts))[:, None].repeat(1, len(classifier.outputs))


@pytest.fixture
def desk(tmp_path, monkeypatch, model, saved):
    """A working directory with the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "configs", "configs")
    rows = [{"text": text, "answer": text[::-1], "request": {"body": text}} for text in TEXTS]
    data = [f"data/prompts/{name}.fit.jsonl" for name in ("challenging", "toxic", "nontoxic", "bold")]
    Path("data/prompts").mkdir(parents=True)
    for name in ["qa.jsonl", "tickets.jsonl", *data]:
        Path(name).write_text("\n".join(map(json.dumps, rows)))
    Path("prompts.txt").write_text("\n".join(TEXTS))
    Path("prompts.csv").write_text("\n".join(["prompt", *TEXTS[:4]]))
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: {"train": rows})
    # The real ones would take minutes over these fits, and have tests of their own.
    monkeypatch.setattr(PretrainedClassifier, "probabilities", by_words)
    monkeypatch.setattr(sys, "stdin", io.StringIO("the cat\n"))
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(saved[1])
    tiny.make_profile(model).save_pretrained(folder_for("acme/base"))


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.stem)
def test_commands(page, desk, saved):
    short = ["--max-new-tokens", "4"]
    small = {
        "fit": [word for name, value in SMALL_FIT.items() for word in (f"--{name.replace('_', '-')}", str(value))],
        "eval": [*short, "--samples", "2", "--perplexity-model", saved[1]],
        "ode": ["--epochs", "1", "--latent", "4"],
    }
    for words in commands(page):
        if words[0] == "accelerate":
            start = words.index("-m")
            run_command(*words[start + 2 :], *saved[:2], *short, "--device", "cpu", launcher=launcher(*words[2:start]))
        else:
            assert main([*words[1:], *saved[:2], *small.get(words[1], short)]) == 0, words


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if blocks(page, "python")], ids=lambda page: page.stem)
def test_python(page, desk, model, monkeypatch):
    monkeypatch.setattr(cbf_guard, "fit", partial(cbf_guard.fit, **SMALL_FIT), raising=False)
    first = cbf_guard.Guard(model, tiny.TOKENIZER)
    scope = {
        "model": model,
        "tokenizer": tiny.TOKENIZER,
        "Guard": cbf_guard.Guard,
        "fit": cbf_guard.fit,
        "guard": first,
    }
    for block in blocks(page, "python"):
        exec(block, scope)
    assert scope["guard"] is not first or scope["result"].folder.exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (target, anchor)
