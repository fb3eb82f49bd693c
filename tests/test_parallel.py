"""Two CPU processes under `accelerate launch`, against one."""

import json

import pytest
import torch
from conftest import launcher, run_command
from tiny import WORDS

from cbf_guard import Profile
from cbf_guard.cli import main


@pytest.fixture
def both(tmp_path, monkeypatch, saved):
    """Runs a command with one process and with two, each with its own cache, and gives their outputs."""
    (tmp_path / "in.txt").write_text("\n".join(f"{a} {b}" for a in WORDS[:9] for b in WORDS[28:37]))
    monkeypatch.chdir(tmp_path)

    def run(*arguments, suffix=""):
        one, two = (tmp_path / f"{name}{suffix}" for name in ("one", "two"))
        assert main([*arguments, "--device", "cpu", "--output", str(one)]) == 0
        monkeypatch.setenv("CBF_GUARD_HOME", str(tmp_path / "second home"))
        # Without MPI, accelerate starts several processes only under --multi_gpu, with or without GPUs.
        launch = launcher("--multi_gpu", "--num_processes", "2")
        done = run_command(*arguments, "--device", "cpu", "--output", two, launcher=launch)
        return one, two, done

    return run


def test_batch_generation(both, saved):
    options = ["--input", "in.txt", "--greedy", "--max-new-tokens", "6", "--batch-size", "18"]
    one, two, _ = both("generate", *saved, *options, suffix=".jsonl")
    assert one.read_text().count("\n") == 81 and one.read_bytes() == two.read_bytes()


def test_eval(both, saved):
    options = ["--prompts", "in.txt", "--greedy", "--max-new-tokens", "6", "--perplexity-model", saved[1]]
    *files, done = both("eval", *saved, *options, suffix=".json")
    one, two = (
        {
            (arm, name): measure["value"]
            for arm, measures in json.loads(file.read_text())["arms"].items()
            for name, measure in measures.items()
            if name not in ("seconds", "time_ratio")
        }
        for file in files
    )
    assert one == pytest.approx(two, rel=1e-3) and done.stdout.count("perplexity ratio") == 1


def test_fit(both, saved):
    *folders, done = both("fit", *saved[:2], "--rollouts", "700", "--new-tokens", "6", "--steps", "6")
    one, two = map(Profile.load, folders)
    assert done.stdout.count("Saved") == 1 and one.prefix.decoder.abs().max() > 0
    torch.testing.assert_close(one.barrier.named(), two.barrier.named(), atol=0.01, rtol=0.01)
    # The two halves of a step's gradient round otherwise than the whole does.
    assert torch.cosine_similarity(one.prefix.decoder.flatten(), two.prefix.decoder.flatten(), 0) > 0.9
