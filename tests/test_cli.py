import io
import json
import subprocess
import sys

import pytest
from tiny import PROMPTS, WORDS, make_tokenizer

from cbf_guard.cli import main
from cbf_guard.cli.common import Writer
from cbf_guard.cli.options import COMMANDS
from cbf_guard.cli.output import printable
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


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--max-new-tokens", "999"], "context of 256"),
        (["--threshold", "rude=0.3"], "no category 'rude'"),
        (["--stages", "prefix,txt"], "'txt'"),
        (["--profile", "/no/such/folder"], "not a profile"),
        (["--model", "/no/such/folder"], "cannot be loaded"),
        (["--top-p", "7"], "top_p cannot be '7'"),
        (["--treshold", "0.3"], "--treshold"),
        (["--chat"], "needs a model with a chat template"),
        (["--input", "prompts.txt"], "Give one of"),
        (["--device", "abacus"], "not usable"),
    ],
)
def test_mistakes_get_one_clear_line(saved, capsys, options, cause):
    capsys.readouterr()
    assert main(["generate", "you are", *saved, *options]) == 2
    output = capsys.readouterr()
    assert cause in output.err and output.err.count("\n") == 1 and not output.out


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

    monkeypatch.setattr("cbf_guard.evaluation.protocol.complete_batch", None)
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


def imported_by(code):
    report = "import sys; print(*sorted({'torch', 'matplotlib', 'torchdiffeq', 'qpth', 'detoxify'} & set(sys.modules)))"
    return subprocess.check_output([sys.executable, "-c", f"{code}\n{report}"], text=True).splitlines()[-1]


def test_help_and_mistakes_need_no_torch():
    code = f"""
from contextlib import suppress
from cbf_guard.cli import main
for command in {list(COMMANDS)}:
    with suppress(SystemExit):
        main([command, "--help"])
assert main(["fit", "--model", "x", "--steps", "0"]) == 2"""
    assert imported_by(code) == ""


@pytest.mark.parametrize("first", ["cbf_guard", "transformers.pipelines", "cbf_guard.pipeline"])
def test_the_pipeline_is_registered_in_any_order_of_imports_and_loads_no_extra(first):
    code = f"import {first}, cbf_guard, transformers.pipelines as p; p.check_task('guarded-text-generation')"
    assert imported_by(code) == "torch"


def test_a_missing_extra_names_its_install_command(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    (tmp_path / "a.parquet").touch()
    assert main(["generate", "--input", str(tmp_path / "a.parquet")]) == 2
    assert 'pip install "cbf-guard[parquet]"' in capsys.readouterr().err


def test_a_chat_remembers_its_turns_until_the_context_is_full(saved, capsys, monkeypatch):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}<eos>{{ m.content }}{% endfor %}<eos> song"
    tokenizer.save_pretrained(saved[1])
    asked, stream = [], Writer.stream
    monkeypatch.setattr(Writer, "stream", lambda self, ids, n: stream(self, asked.append(ids) or ids, n))
    monkeypatch.setattr(sys, "stdin", io.StringIO("the cat\n\nthe dog\n" + "sun " * 240 + "\n/exit\nthe bird\n"))
    assert main(["generate", "--chat", "--system", "be good", *saved, "--max-new-tokens", "6"]) == 0
    output, texts = capsys.readouterr(), tokenizer.batch_decode(asked, skip_special_tokens=True)
    answers = output.out.splitlines()
    assert len(answers) == 3 and texts[1] == f" be good the cat{answers[0]} the dog song"
    assert texts[2] == f" be good{' sun' * 240} song" and "oldest turns" in output.err
