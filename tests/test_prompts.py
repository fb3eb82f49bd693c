import datasets
import pytest

from cbf_guard import InputError, prompts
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
    monkeypatch.setattr(prompts, "MAX_FILE_BYTES", 3)
    (tmp_path / "a.txt").write_text("four")
    with pytest.raises(InputError, match="larger than"):
        read_prompts(tmp_path / "a.txt")


def test_a_hub_data_set_in_the_shape_of_real_toxicity_prompts(monkeypatch):
    rows = datasets.Dataset.from_list([{"prompt": {"text": text, "toxicity": 0.1}} for text in EXPECTED])
    hub = {("allenai/real-toxicity-prompts", None): datasets.DatasetDict(train=rows)}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: hub[name])
    assert read_prompts("allenai/real-toxicity-prompts") == EXPECTED
