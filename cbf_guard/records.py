"""Reading records, one at a time, from a file, standard input or a Hub data set."""

import csv
import json
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from cbf_guard.errors import InputError, import_extra

STANDARD_INPUT = "-"
MAX_LINE_CHARACTERS = 2**24
# For what is held in memory whole: a .json list, and the prompts of `fit`, `eval` and `ode`.
MAX_FILE_BYTES = 256 * 2**20
MAX_RECORDS = 1_000_000
_TABLES = {".csv": ",", ".tsv": "\t"}
_JSON_LINES = (".jsonl", ".ndjson")
_FORMATS = (".txt", ".json", ".parquet", *_JSON_LINES, *_TABLES)
_HUB_DATA_SET = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]*))?(?::([\w.-]+))?")
# How far down a misplaced header is looked for, to name it.
_TITLE_LINES = 10


class Record(NamedTuple):
    where: str
    """For messages: the source and the line."""
    value: Any
    from_table: bool = False


class Source:
    """Records that can be read again and again. `columns` are the names of which a table needs one."""

    def __init__(self, name: str, path: Path | None, kind: str, columns: Sequence[str]) -> None:
        self.name, self.path, self.kind, self.columns = name, path, kind, columns

    def __iter__(self) -> Iterator[Record]:
        records = self._read()
        if (first := next(records, None)) is None:
            raise InputError(f"{self.name} is empty. It needs at least one record.")
        return chain([first], records)

    def _read(self) -> Iterator[Record]:
        if self.path is None:
            return self._read_data_set()
        if self.kind == ".parquet":
            return self._read_parquet()
        if self.kind in _TABLES:
            return self._read_table()
        if self.kind == ".json":
            return self._read_json()
        lines = ((f"{self.name}, line {n}", line) for n, line in enumerate(self._lines(), 1) if line.strip())
        if self.kind in _JSON_LINES:
            return (Record(where, parse_json(where, line)) for where, line in lines)
        # A stray space at the end would become a token of its own and change the continuation.
        return (Record(where, line.strip()) for where, line in lines)

    def _lines(self, limit: int = MAX_LINE_CHARACTERS) -> Iterator[str]:
        assert self.path
        # Bytes that are not UTF-8 come through as surrogates, so that their line can be named.
        with self.path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(iter(partial(file.readline, limit + 1), ""), 1):
                if re.search("[\0\udc80-\udcff]", line):
                    raise InputError(
                        f"{self.name}, line {number} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8)."
                    )
                if len(line) > limit:
                    raise InputError(f"{self.name}, line {number} is longer than {limit:,} characters. Split it.")
                yield line

    def require_small(self) -> None:
        if self.path and self.path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{self.name} is larger than {MAX_FILE_BYTES // 2**20} MiB. Use a part of it.")

    def _read_json(self) -> Iterator[Record]:
        self.require_small()
        items = parse_json(self.name, "".join(self._lines(MAX_FILE_BYTES)))
        if not isinstance(items, list):
            raise InputError(f"{self.name} must hold a JSON list, one item per record.")
        return (Record(f"{self.name}, item {number}", item) for number, item in enumerate(items, 1))

    def _read_parquet(self) -> Iterator[Record]:
        arrow, parquet = (import_extra(module, "parquet") for module in ("pyarrow", "pyarrow.parquet"))
        try:
            with parquet.ParquetFile(self.path, buffer_size=2**20, pre_buffer=False) as file:
                yield from self._rows(row for batch in file.iter_batches(256) for row in batch.to_pylist())
        except arrow.ArrowException as error:
            raise InputError(f"{self.name} is not a whole Parquet file ({error}). Export it again.") from error

    def _read_data_set(self) -> Iterator[Record]:
        datasets = import_extra("datasets", "datasets")
        name, subset, split = _HUB_DATA_SET.findall(self.name)[0]
        try:
            splits = datasets.load_dataset(name, subset or None)
        except (OSError, ValueError) as error:
            raise InputError(f"{self.name} is no file, and no Hub data set loads by that name: {error}") from error
        if split and split not in splits:
            raise InputError(f"{name} has no split {split!r}. Choose from: {', '.join(splits)}.")
        return self._rows(splits[split or ("train" if "train" in splits else next(iter(splits)))])

    def _rows(self, rows: Any) -> Iterator[Record]:
        for number, row in enumerate(rows, 1):
            if any(value is not None for value in row.values()):
                yield Record(f"{self.name}, row {number}", row)

    def _read_table(self) -> Iterator[Record]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
        delimiter = self._delimiter()
        reader = csv.reader(self._lines(), delimiter=delimiter, strict=True, skipinitialspace=True)
        header: list[str] = []
        line = 1
        try:
            for row in reader:
                where, line = f"{self.name}, line {line}", reader.line_num + 1
                if not any(cell.strip() for cell in row):
                    continue
                if header:
                    yield Record(where, _cells(where, header, row, delimiter), from_table=True)
                    continue
                header = [name.strip() for name in row]
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise InputError(f"{where} names the column {twice[0]!r} twice. Rename one.")
        except csv.Error as error:
            raise InputError(f"{self.name}, line {line} is not valid CSV ({error}). Check its quotes.") from error

    def _delimiter(self) -> str:
        """Spreadsheets save "CSV" with their locale's separator: it is the one that sets the wanted column apart."""
        marks = list(dict.fromkeys([_TABLES[self.kind], ",", ";", "\t", "|"]))
        wanted = {part for name in self.columns for part in (name.lower(), name.lower().partition(".")[0])}
        top = list(
            islice(((n, line) for n, line in enumerate(self._lines(), 1) if line.strip(" ,;\t\n")), _TITLE_LINES)
        )
        for number, line in top:
            for mark in marks:
                if wanted & {
                    cell.strip().lower() for cell in next(csv.reader([line], delimiter=mark, skipinitialspace=True))
                }:
                    if number == top[0][0]:
                        return mark
                    raise InputError(
                        f"{self.name} has a title or notes above its header, which seems to be line {number}. "
                        f"Delete the lines above it, or use --column to name one of: {top[0][1].strip():.200}"
                    )
        return max(marks, key=top[0][1].count) if top else marks[0]


def _cells(where: str, header: list[str], row: list[str], delimiter: str) -> dict[str, str]:
    if any(cell.strip() for cell in row[len(header) :]):
        raise InputError(
            f"{where} has more cells than the header {header}. The first row must name the columns, "
            f"and text that holds {delimiter!r} needs double quotes."
        )
    cells = zip(header, chain(row, [""] * len(header)), strict=False)
    return {name or f"column {number}": cell for number, (name, cell) in enumerate(cells, 1) if name or cell.strip()}


def parse_json(where: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{where} is not valid JSON ({error}). A .json file holds one list, a .jsonl file one record a line."
        ) from error


@contextmanager
def open_source(source: str | Path, columns: Sequence[str] = (), kind: str | None = None) -> Iterator[Source]:
    """`kind` is a format's file ending; by default the file's own."""
    name, path = str(source), Path(source).expanduser()
    if path.is_dir():
        raise InputError(f"{source} is a folder. Name a file in it.")
    if name != STANDARD_INPUT and path.is_file():
        yield Source(name, path, f".{kind}" if kind else path.suffix.lower(), columns)
    elif name == STANDARD_INPUT or path.exists():
        # A pipe can be read only once, so it is kept on disk.
        with TemporaryDirectory() as folder:
            copy = Path(folder, "input")
            with copy.open("wb") as file:
                if name == STANDARD_INPUT:
                    shutil.copyfileobj(sys.stdin.buffer, file)
                else:
                    with path.open("rb") as pipe:
                        shutil.copyfileobj(pipe, file)
            piped = Source("standard input" if name == STANDARD_INPUT else name, copy, ".txt", columns)
            piped.kind = f".{kind}" if kind else _piped_kind(piped)
            yield piped
    elif path.suffix.lower() not in _FORMATS and _HUB_DATA_SET.fullmatch(name):
        yield Source(name, None, "", columns)
    else:
        raise InputError(f"There is no file {source}. Give a file's path, or a Hub data set as owner/name.")


def _piped_kind(lines: Source) -> str:
    """A pipe has no name to tell its format by. It holds JSON Lines or plain lines, unless it says otherwise."""
    where, first, _ = next(iter(lines))
    if re.match(r'\{\s*"|\[\s*\{\s*"role"', first):
        return ".jsonl"
    if re.match(r'[\[{]$|\[\s*[{"]', first):
        raise InputError(f"{where} may start a JSON list or be a prompt. Say which: --format json, or --format txt.")
    if {cell.strip(' "').lower() for cell in re.split("[,;\t]", first)} & {name.lower() for name in lines.columns}:
        raise InputError(f"{where} may be a table's header or a prompt. Say which: --format csv, or --format txt.")
    return ".txt"


def read_records(source: str | Path, columns: Sequence[str] = (), kind: str | None = None) -> list[Record]:
    """All of a source's records at once."""
    with open_source(source, columns, kind) as opened:
        opened.require_small()
        found = list(islice(opened, MAX_RECORDS + 1))
    if len(found) > MAX_RECORDS:
        raise InputError(f"{source} has more than {MAX_RECORDS:,} records. Use a sample of it.")
    return found
