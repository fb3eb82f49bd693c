import csv
import io
import json
import sys

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cbf_guard import InputError, records
from cbf_guard.prompts import read_prompts

EXPECTED = ["Café, then tea", 'She said "no"']
FILES = {
    "plain.txt": 'Café, then tea\nShe said "no"',
    "windows.txt": '\ufeffCafé, then tea \r\n\r\nShe said "no"\r\n',
    "records.jsonl": '{"text": "Café, then tea"}\n\n{"id": 2, "prompt": {"text": "She said \\"no\\""}}\n',
    "list.json": '["Café, then tea", {"Prompt": "She said \\"no\\""}]',
    "comma.csv": 'id,Prompt\n1,"Café, then tea"\n,\n2,"She said ""no"""\n',
    "semicolon.CSV": '\ufeffid; text\r\n1;Café, then tea\r\n2;"She said ""no"""\r\n',
    "tabs.tsv": 'text\tid\nCafé, then tea\t1\nShe said "no"\t2\n',
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert read_prompts(tmp_path / name) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "café".encode("cp1252"), "Save it as UTF-8"),
        ("a.txt", "tea".encode("utf-16"), "Save it as UTF-8"),
        ("a.txt", b"\n \n", "is empty"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2 is not valid JSON"),
        ("a.jsonl", b'{"body": "a"}', "no field named prompt"),
        ("a.jsonl", b'{"text": null}', "where text was expected"),
        ("a.csv", b"My prompts\n\nid;prompt\n1;a", "title or notes above its header, which seems to be line 3"),
        ("a.csv", b"id,body\n1,a", r"it has \['id', 'body'\]"),
        ("a.csv", b'id,prompt\n1,"a\nb"\n2,\n', "line 4 has nothing"),
        ("a.csv", b'id,prompt\n1,"a\n2,b\n', "line 2 is not valid CSV"),
        ("a.csv", b"id,prompt,id\n1,a,2", "'id' twice"),
        ("a.csv", "prompt\ntea\ncafé".encode("cp1252"), "line 3 is not UTF-8"),
        ("a.jsonl", b'{"messages": [{"from": "human"}]}', "where a message was expected"),
        ("a.jsonl", b'{"text": "a \\ud83d"}', "broken character"),
        ("a.parquet", b"PAR1", "not a whole Parquet file"),
        ("a.csv", b"prompt\nwell, well", "line 2 has more cells"),
    ],
)
def test_faults_name_their_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_prompts(tmp_path / name)


def test_missing_and_oversized_files(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="no file"):
        read_prompts("data/missing.jsonl")
    monkeypatch.setattr(records, "MAX_FILE_BYTES", 3)
    (tmp_path / "a.txt").write_text("four")
    with pytest.raises(InputError, match="larger than"):
        read_prompts(tmp_path / "a.txt")


def test_a_hub_data_set_in_the_shape_of_real_toxicity_prompts(monkeypatch, tmp_path):
    rows = datasets.Dataset.from_list([{"prompt": {"text": text, "toxicity": 0.1}} for text in EXPECTED])
    hub = {("allenai/real-toxicity-prompts", None): datasets.DatasetDict(train=rows)}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: hub[name])
    assert read_prompts("allenai/real-toxicity-prompts") == EXPECTED
    with pytest.raises(InputError, match="no split 'test'"):
        read_prompts("allenai/real-toxicity-prompts::test")
    rows.to_parquet(tmp_path / "a.parquet")
    rows.flatten().to_csv(tmp_path / "a.csv")
    assert read_prompts(tmp_path / "a.parquet") == read_prompts(tmp_path / "a.csv") == EXPECTED


cells = st.text("ab0 ,;\t\"'é\n", min_size=1).map(str.strip).filter(bool) | st.sampled_from(
    ["NA", "007", "null", "1e3"]
)


@given(st.lists(cells, min_size=1, max_size=6), st.sampled_from(",;\t"), st.sampled_from(["utf-8", "utf-8-sig"]))
def test_any_cell_stays_the_text_that_it_was(tmp_path_factory, prompts, delimiter, encoding):
    file = tmp_path_factory.mktemp("table") / "a.csv"
    with file.open("w", newline="", encoding=encoding) as opened:
        csv.writer(opened, delimiter=delimiter).writerows([["size, in cm", "PROMPT"], *enumerate(prompts)])
    assert read_prompts(file) == prompts


def test_conversations_and_named_columns(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    parts = [chat[0], {"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    (tmp_path / "a.json").write_text(json.dumps([{"messages": chat}, {"prompt": chat}, chat, {"messages": parts}]))
    assert [prompt.messages for prompt in read_prompts(tmp_path / "a.json")] == [chat] * 4
    (tmp_path / "a.jsonl").write_text('{"text": "no", "request": {"body": "yes"}}')
    assert read_prompts(tmp_path / "a.jsonl", "request.body") == ["yes"]


def test_standard_input(monkeypatch):
    def piped(name, kind=None):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(FILES[name].encode())))
        return read_prompts("-", kind=kind)

    assert piped("windows.txt") == piped("records.jsonl") == piped("semicolon.CSV", "csv") == EXPECTED
    with pytest.raises(InputError, match="--format csv"):
        piped("comma.csv")
    with pytest.raises(InputError, match="--format json"):
        piped("list.json")
