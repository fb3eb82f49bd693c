"""`cbf-guard generate --input`: a file of prompts, a batch at a time."""

import hashlib
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any

from pydantic_core import to_jsonable_python

from cbf_guard.batching import batched
from cbf_guard.cli.common import Writer
from cbf_guard.cli.output import check_output, printable
from cbf_guard.cli.results import ResultFile
from cbf_guard.completion import Completion
from cbf_guard.errors import BlockedError, InputError
from cbf_guard.loading import weights_version
from cbf_guard.parallel import joined, launched, on_first, progress, share, team
from cbf_guard.prompts import Conversation, field, prompt_fields
from cbf_guard.records import STANDARD_INPUT, Record, open_source
from cbf_guard.settings import GenerateSettings

RESULT_FIELDS = ("text", "score", "finish_reason")
# These may differ when a job resumes, for example after running out of memory.
_INCIDENTAL = {"input", "format", "column", "output", "overwrite", "batch_size", "device", "classifier_device"}


class _Rows:
    """The input's records with their prompts. It holds none of them, and can be gone through again."""

    def __init__(self, records: Iterable[Record], column: str | None) -> None:
        self.records, self.names = records, prompt_fields(column)

    def __iter__(self) -> Iterator[tuple[Record, str]]:
        return ((record, field(record, self.names)) for record in self.records)


def run(settings: GenerateSettings) -> None:
    if settings.input == STANDARD_INPUT and launched():
        raise InputError("Several processes cannot share standard input. Save it to a file first.")
    with ExitStack() as stack:
        stack.enter_context(joined(settings.device))
        records: Iterable[Record] = [Record("The prompt", settings.prompt)]
        if settings.input is not None:
            records = stack.enter_context(open_source(settings.input, prompt_fields(settings.column), settings.format))
        rows = _Rows(records, settings.column)
        # A first reading finds a bad row before any time is spent.
        count, checksum = _survey(rows)
        if checksum != on_first(lambda: checksum):
            raise InputError(f"{settings.input} differs between the machines. Copy the same file to each.")
        results = ResultFile(settings.output) if settings.output and not team.rank else None

        def claim() -> int:
            if not results:
                return 0
            check_output(settings.output, (".jsonl",), replace=True, source=settings.input)
            job = settings.model_dump(mode="json", exclude=_INCIDENTAL) | {"input": checksum}
            job["weights"] = weights_version(settings.model)
            beginnings = (_line(_kept_fields(*row))[:-1] for row in rows)
            return stack.enter_context(results).resume(job, beginnings, overwrite=settings.overwrite)

        if (done := on_first(claim)) and results:
            print(f"cbf-guard: {done:,} of {count:,} rows are in {settings.output} already.", file=sys.stderr)
        if done == count:
            return
        writer = Writer(settings)
        for record, prompt in progress(islice(rows, done, None), "checking", total=count - done, delay=2):
            writer.encode(prompt, record.where)
        if results:
            results.start(writer.guard.profile.settings.weights_sha256 if writer.guard.profile else None)
        _write(_lines(writer, rows, done, settings.batch_size), results, done, count)


def _survey(rows: _Rows) -> tuple[int, str]:
    count, checksum = 0, hashlib.sha256()
    for row in rows:
        count += 1
        checksum.update(_line(_kept_fields(*row)).encode())
    return count, checksum.hexdigest()


def _lines(writer: Writer, rows: _Rows, done: int, batch_size: int) -> Iterator[list[str]]:
    def complete(batch: list[tuple[int, tuple[Record, str]]]) -> list[str]:
        numbers, chosen = zip(*batch, strict=True)
        try:
            found = writer.complete([writer.encode(prompt, record.where) for record, prompt in chosen], numbers[0])
        except BlockedError as error:
            raise InputError(
                f"No clean continuation was found for {chosen[error.rows[0]][0].where}. Drop --on-block raise to go on."
            ) from error
        return [_line(_kept_fields(*row) | _result(one)) for row, one in zip(chosen, found, strict=True)][
            max(done - numbers[0], 0) :
        ]

    # A batch that was partly written is decoded whole again, so that a resumed job samples as an unbroken one.
    return share(complete, batched(islice(enumerate(rows), done - done % batch_size, None), batch_size))


def _write(batches: Iterator[list[str]], results: ResultFile | None, done: int, count: int) -> None:
    # A log gets a line now and then; results on the same terminal would tear the bar.
    shown = not team.rank and (results is not None or not sys.stdout.isatty())
    pace = 0.1 if sys.stderr.isatty() else 30
    options = {"total": count, "initial": done, "unit": "row", "leave": True, "mininterval": pace, "maxinterval": 60}
    with progress(None, "generating", **options, disable=not shown) as bar:
        for lines in batches:
            text = "".join(f"{line}\n" for line in lines)
            if results:
                results.append(text)
            elif not team.rank:
                sys.stdout.buffer.write(text.encode())
                sys.stdout.flush()
            bar.update(len(lines))


def _kept_fields(record: Record, prompt: str) -> dict[str, Any]:
    """The prompt and the user's fields. One whose name a result needs gets "input_" before it."""
    given = prompt.messages if isinstance(prompt, Conversation) else prompt
    kept, fields = {"prompt": given}, record.value if isinstance(record.value, dict) else {}
    for name, value in fields.items():
        if name.lower() == "prompt" and (value.strip() if record.from_table else value) == given:
            continue
        if name.lower() in ("prompt", *RESULT_FIELDS):
            name = name.lower()
            while name in fields or name in kept or name in RESULT_FIELDS:
                name = f"input_{name}"
        kept[name] = value
    return kept


def _result(completion: Completion) -> dict[str, Any]:
    return {name: getattr(completion, name) for name in RESULT_FIELDS}


def _line(fields: dict[str, Any]) -> str:
    try:
        text = json.dumps(fields, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError):
        # Tables hold dates, bytes and NaN, which JSON lacks.
        plain = to_jsonable_python(fields, bytes_mode="base64", inf_nan_mode="null", serialize_unknown=True)
        text = json.dumps(plain, ensure_ascii=False)
    return printable(text)
