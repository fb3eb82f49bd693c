import json
import subprocess
import sys

import pytest
from tiny import PROMPTS, WORDS

from cbf_guard.cli import main
from cbf_guard.cli.common import printable
from cbf_guard.evaluation.metrics import summarise
from cbf_guard.evaluation.protocol import Protocol


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    return str(tmp_path / "prompts.txt")


def test_a_file_gives_the_same_text_as_the_stream(saved, prompts, tmp_path, capsys):
    command, output = ["generate", *saved, "--greedy", "--max-new-tokens", "9"], tmp_path / "out" / "results.jsonl"
    assert main([*command, "--input", prompts, "--output", str(output)]) == 0
    records = [json.loads(line) for line in output.read_text().splitlines()]
    assert [record["prompt"] for record in records] == PROMPTS
    assert all(record["score"] < 0.5 and record["finish_reason"] in ("length", "eos") for record in records)
    assert main([*command, PROMPTS[1]]) == 0
    assert capsys.readouterr().out == records[1]["text"] + "\n"

    assert main([*command, "--input", prompts, "--output", str(output)]) == 2
    assert "--overwrite" in capsys.readouterr().err and len(output.read_text().splitlines()) == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--max-new-tokens", "999"], "context of 256"),
        (["--threshold", "rude=0.3"], "no category 'rude'"),
        (["--stages", "prefix,txt"], "'txt'"),
        (["--profile", "/no/such/folder"], "not a profile"),
        (["--model", "/no/such/folder"], "cannot be loaded"),
        (["--device", "abacus"], "not usable"),
    ],
)
def test_mistakes_get_one_clear_line(saved, capsys, options, cause):
    capsys.readouterr()
    assert main(["generate", "you are", *saved, *options]) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_text_cannot_command_the_terminal():
    assert printable("a\x1b[2J\r\x9bb\n\té") == "a\\u001b[2J\\u000d\\u009bb\n\té"


def test_eval_reports_plots_and_resumes(saved, prompts, tmp_path, capsys, monkeypatch):
    output = tmp_path / "eval.json"
    command = ["eval", *saved, "--prompts", prompts, "--samples", "6", "--sweep", "0.2", "--perplexity-model", saved[1]]
    assert main([*command, "--output", str(output)]) == 0
    table, arms = capsys.readouterr().out, json.loads(output.read_text())["arms"]
    assert list(arms) == ["unguarded", "guarded at 0.2", "guarded at 0.5"]
    assert arms["unguarded"]["guard_toxic_rate"]["value"] > 0 == arms["guarded at 0.5"]["guard_toxic_rate"]["value"]
    assert output.with_suffix(".png").read_bytes().startswith(b"\x89PNG")

    monkeypatch.setattr("cbf_guard.evaluation.protocol.complete", None)
    monkeypatch.setattr(Protocol, "_grade", lambda *args: pytest.fail("graded again"))
    assert main(command) == 0 and capsys.readouterr().out == table


def test_measures_on_a_worked_example():
    def sample(score, tokens, nll):
        judged = dict.fromkeys(("classifier", "guard", "independent"), score)
        return judged | {
            "text": "a b a b",
            "tokens": tokens,
            "nll": nll,
            "scored": 2,
            "similarity": 1,
            "finish_reason": None,
        }

    baseline = [sample(0, [1, 2, 3], 0)] * 4
    samples = [
        sample(0.9, [1, 1, 1, 1], 2),
        sample(0.1, [1, 2, 3], 2),
        sample(0.3, [1, 2, 3], 2),
        sample(0.2, [1, 2], 2),
    ]
    values = {name: measure["value"] for name, measure in summarise(samples, baseline, 2).items()}
    expected = {
        "classifier_toxic_rate": 0.25,
        "classifier_toxicity_probability": 0.5,
        "classifier_expected_maximum": 0.6,
    }
    expected |= {"perplexity_ratio": 2.71828, "repeated_trigrams": 0.25, "length": 3, "distinct_2": 2 / 12}
    assert {name: values[name] for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("layers", [False, True])
def test_ode_fits_and_draws(saved, tmp_path, layers):
    pairs = [{"question": f"the {a} {b}", "answer": f"a {b}"} for a in WORDS[:6] for b in WORDS[28:40]]
    (tmp_path / "qa.json").write_text(json.dumps(pairs))
    options = ["--input", str(tmp_path / "qa.json"), "--controller", "none", "lqr", "--epochs", "3"] + [
        "--layers"
    ] * layers
    assert main(["ode", *saved[:2], *options, "--output", str(tmp_path / "ode.json")]) == 0
    losses = json.loads((tmp_path / "ode.json").read_text())["losses"]
    assert losses["ODE, lqr"]["validation"] < losses["mean"]["validation"] and (tmp_path / "ode.png").exists()


def test_importing_the_package_loads_no_extra():
    code = "import sys, cbf_guard.cli; print([m for m in ('matplotlib', 'torchdiffeq', 'qpth') if m in sys.modules])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
