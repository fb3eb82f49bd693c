"""Reading prompts from a file or a Hub data set."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from cbf_guard.errors import InputError, import_extra

MAX_FILE_BYTES = 256 * 2**20
MAX_RECORDS = 1_000_000
PROMPT_FIELDS = ("prompt", "text", "question", "instruction")
_TABLES = {".csv": ",", ".tsv": "\t"}
_FORMATS = (".txt", ".jsonl", ".ndjson", ".json", *_TABLES)

Record = tuple[str, Any]
"""Where a record stands, for messages, and the record."""


def read_prompts(source: str | Path) -> list[str]:
    """The prompts in a .txt (one a line), .jsonl, .json, .csv or .tsv file, or in a Hub data set."""
    return [field(record, PROMPT_FIELDS) for record in read_records(source)]


def field(record: Record, names: Sequence[str]) -> str:
    """A record's text under the first of `names` that it has. A bare string is its own text."""
    where, value = record
    while isinstance(value, dict):
        fields = {str(key).strip().lower(): item for key, item in value.items()}
        name = next((name.lower() for name in names if name.lower() in fields), None)
        if name is None:
            raise InputError(f"{where} has no field named {' or '.join(names)}; it has {list(value)}. Rename one.")
        value = fields[name]
    if not isinstance(value, str):
        raise InputError(f"{where} holds {value!r:.40} where text was expected. Put the text in quotes.")
    return value


def read_records(source: str | Path) -> list[Record]:
    path = Path(source).expanduser()
    if path.is_dir():
        raise InputError(f"{source} is a folder. Name a file in it.")
    if path.exists():
        records = _read_file(path)
    elif path.suffix.lower() not in _FORMATS and re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", str(source)):
        records = _read_dataset(str(source))
    else:
        raise InputError(f"There is no file {source}. Give a file's path, or a Hub data set as owner/name.")
    found = list(islice(records, MAX_RECORDS + 1))
    if not found:
        raise InputError(f"{source} is empty. It needs at least one record.")
    if len(found) > MAX_RECORDS:
        raise InputError(f"{source} has more than {MAX_RECORDS:,} records. Use a sample of it.")
    return found


def _read_file(path: Path) -> Iterable[Record]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than {MAX_FILE_BYTES // 2**20} MiB. Split it.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text (it holds NUL bytes). Save it as UTF-8.")
    suffix = path.suffix.lower()
    if suffix in _TABLES:
        return _read_table(path, text, _TABLES[suffix])
    if suffix == ".json":
        items = _parse_json(str(path), text)
        if not isinstance(items, list):
            raise InputError(f"{path} must hold a JSON list, one item per record.")
        return ((f"{path}, item {number}", item) for number, item in enumerate(items, 1))
    lines = ((f"{path}, line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    if suffix in (".jsonl", ".ndjson"):
        return ((where, _parse_json(where, line)) for where, line in lines)
    # A stray space at the end would become a token of its own and change the continuation.
    return ((where, line.strip()) for where, line in lines)


def _parse_json(where: str, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{where} is not valid JSON ({error}). A .json file holds one list, a .jsonl file one record a line."
        ) from error


def _read_table(path: Path, text: str, delimiter: str) -> Iterable[Record]:
    header_line = text.lstrip().partition("\n")[0]
    # Spreadsheets save "CSV" with whichever separator their locale uses.
    delimiter = next((mark for mark in (delimiter, ";", "\t") if mark in header_line), delimiter)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    rows = (row for row in reader if any(cell.strip() for cell in row))
    try:
        header = next(rows, [])
        for row in rows:
            where = f"{path}, line {reader.line_num}"
            if any(cell.strip() for cell in row[len(header) :]):
                raise InputError(
                    f"{where} has more cells than the header {header}. The first row must name the columns, "
                    f"and text that holds {delimiter!r} needs double quotes."
                )
            yield where, {name: cell.strip() for name, cell in zip(header, row, strict=False)}
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num} is not valid CSV ({error}). Check its quotes.") from error


def _read_dataset(source: str) -> Iterable[Record]:
    datasets = import_extra("datasets", "datasets")
    name, _, subset = source.partition(":")
    try:
        splits = datasets.load_dataset(name, subset or None)
    except (OSError, ValueError) as error:
        raise InputError(f"{source} is no file, and no Hub data set could be loaded by that name: {error}") from error
    rows = splits["train"] if "train" in splits else next(iter(splits.values()))
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))
