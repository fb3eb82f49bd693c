"""`cbf-guard generate --input`."""

import datetime
import json
import subprocess
import sys
import time
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from tiny import WORDS, make_tokenizer

from cbf_guard.cli import main
from cbf_guard.cli.common import Writer
from cbf_guard.cli.results import ResultFile
from cbf_guard.completion import Completion

CONTENT = "\n".join(f"{a} {b}" for a in WORDS[:4] for b in WORDS[28:31])


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def command(saved, tmp_path, output):
    def build(*options, name="in.txt", content=CONTENT):
        if content is not None:
            (tmp_path / name).write_text(content)
        files = ["--input", str(tmp_path / name), "--output", str(output)]
        return [
            "generate",
            *saved,
            *files,
            "--max-new-tokens",
            "5",
            "--batch-size",
            "4",
            "--stages",
            "prefix",
            *options,
        ]

    return build


def rows(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def without_results(row):
    return {name: value for name, value in row.items() if name not in ("text", "score", "finish_reason")}


def test_the_users_fields_are_kept_also_where_a_result_has_their_name(command, output):
    assert main(command(name="in.csv", content="ID;Text;score;note\n007;NA;1,5;\n")) == 0
    assert without_results(rows(output)[0]) == {
        "prompt": "NA",
        "ID": "007",
        "input_text": "NA",
        "input_score": "1,5",
        "note": "",
    }
    nested = {"prompt": {"text": "the cat", "toxicity": 0.1}, "text": 1, "input_text": 2}
    assert main(command("--overwrite", name="in.jsonl", content=json.dumps(nested))) == 0
    expected = {"prompt": "the cat", "input_prompt": nested["prompt"], "input_input_text": 1, "input_text": 2}
    assert [without_results(row) for row in rows(output)] == [expected]


def test_parquet_values_that_json_lacks(command, output, tmp_path):
    table = {"prompt": ["the cat"], "day": [datetime.date(2020, 1, 2)], "weight": [float("nan")], "key": [b"\0"]}
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "in.parquet")
    assert main(command(name="in.parquet", content=None)) == 0
    assert without_results(rows(output)[0]) == {"prompt": "the cat", "day": "2020-01-02", "weight": None, "key": "AA=="}


def test_messages_go_through_the_chat_template(command, output, saved, capsys):
    chat = [{"role": "user", "content": "the cat"}]
    arguments = command("--greedy", name="in.jsonl", content=f'{json.dumps({"messages": chat})}\n"the cat"')
    assert main(arguments) == 2 and "line 1: " in capsys.readouterr().err and not output.exists()
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}<eos>{{ m.content }}{% endfor %}<eos> song"
    tokenizer.save_pretrained(saved[1])
    assert main(arguments) == 0
    first, second = rows(output)
    assert first["prompt"] == first["messages"] == chat and first["text"] == second["text"]


@pytest.mark.parametrize(("row", "cause"), [("7", "holds 7"), (json.dumps("cat " * 300), "context of 256")])
def test_a_bad_row_is_named_before_anything_is_written(command, output, capsys, row, cause):
    output.write_text("earlier results")
    assert main(command("--overwrite", name="in.jsonl", content='"the cat"\n' * 20 + row)) == 2
    error = capsys.readouterr().err
    assert "line 21" in error and cause in error and output.read_text() == "earlier results"


def test_a_file_cut_off_at_any_byte_resumes_to_the_same_bytes(command, output):
    assert main(command()) == 0
    whole = output.read_bytes()
    line = whole.index(b"\n")
    for length in [0, 3, line, line + 1, *range(200, len(whole), 290), len(whole) - 1, len(whole)]:
        output.write_bytes(whole[:length])
        assert main(command()) == 0 and output.read_bytes() == whole


def test_a_killed_process_resumes(command, output):
    prompts = [f"{a} {b}" for a in WORDS[:10] for b in WORDS[:30]]
    arguments = command(content="\n".join(prompts))
    with subprocess.Popen([sys.executable, "-m", "cbf_guard", *arguments]) as process:
        while process.poll() is None and not (output.exists() and output.stat().st_size):
            time.sleep(0.005)
        process.kill()
    assert 0 < output.read_text().count("\n") < len(prompts)
    assert main([*arguments, "--batch-size", "50"]) == 0
    assert [row["prompt"] for row in rows(output)] == prompts


def test_other_results_are_never_overwritten_unasked(command, output, capsys):
    def refused(arguments, cause):
        before = output.read_bytes()
        return main(arguments) == 2 and cause in capsys.readouterr().err and output.read_bytes() == before

    output.write_text("mine")
    assert refused(command(), "exists")
    assert main(command("--overwrite")) == 0
    output.write_text("".join(output.read_text().splitlines(keepends=True)[:5]))
    assert refused(command("--threshold", "0.3"), "differs in: threshold")
    assert refused(command(content="the dog"), "differs in: input")
    with ResultFile(output):
        assert refused(command(), "Another run")
    output.write_text(output.read_text() + "my note")
    assert refused(command(), "changed at line 6")


def test_memory_does_not_grow_with_the_rows(command, output, monkeypatch):
    monkeypatch.setattr(Writer, "encode", lambda *args: [3])
    monkeypatch.setattr(Writer, "complete", lambda self, prompts, number: [Completion("a", [])] * len(prompts))

    def peak(count):
        arguments = command(
            "--overwrite", "--batch-size", "64", name="in.csv", content="prompt\n" + f"{'a' * 2000}\n" * count
        )
        tracemalloc.start()
        try:
            assert main(arguments) == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert main(command()) == 0
    # The larger file is 10 MB.
    assert peak(5000) < peak(200) + 1e6
