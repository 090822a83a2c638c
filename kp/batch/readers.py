"""From a file of prompts to records. A fault of one record is part of it; a fault of the file is raised."""

import csv
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

from kp.errors import KpError

Format = Literal["text", "jsonl", "csv"]
Lines = Iterator[tuple[int, str]]  # numbered from 1, without their endings

MAX_ROW_CHARACTERS = 2**24
_MAX_TITLE_LINES = 50
_SUFFIXES: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
}
_BARE_RETURNS = "lines end in a carriage return alone; save the file with LF or CRLF endings"
_NO_DELIMITER = "\0"  # which `_lines` lets no file hold


class Record(NamedTuple):
    line: int  # where it starts
    fields: dict[str, Any]
    fault: str | None = None


def read(path: Path, form: Format | None = None) -> tuple[Format, Iterator[Record]]:
    """The file's format and its records. It is read once, so it may be a pipe."""
    lines = _lines(path)
    first = next((line for line in lines if line[1].strip()), None)
    if first is None:
        raise KpError(f"{path} is empty; put a prompt on each line.")
    form = form or _SUFFIXES.get(path.suffix.lower()) or _recognise(path, *first)
    lines = chain([first], lines)
    if form == "csv":
        return form, _table(path, lines)
    if form == "text":
        return form, (Record(number, {"prompt": text}) for number, text in lines if text.strip())
    if first[1].lstrip().startswith("["):
        raise KpError(
            f"{path}, line {first[0]}: a JSON array starts here; put one object on each line, "
            "as `jq -c '.[]'` does."
        )
    return form, (_object(number, text) for number, text in lines if text.strip())


def _lines(path: Path) -> Lines:
    """Only a newline ends a line. Bad bytes survive, so that they fail the row that holds them."""
    try:
        file = path.open(encoding="utf-8", errors="surrogateescape", newline="\n")
    except OSError as error:
        raise KpError(f"cannot read {path}: {error.strerror}; check --input.") from None
    with file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            text = line.removeprefix("\ufeff").rstrip("\r\n")  # joined files have a mark at each seam
            if "\0" in text:
                fault = "a NUL byte, as in UTF-16, a workbook or an archive; save the file as UTF-8 text"
            elif number == 1 and "\r" in text and not line.endswith("\n"):
                fault = _BARE_RETURNS
            elif len(line) > MAX_ROW_CHARACTERS:
                fault = f"the line is over {MAX_ROW_CHARACTERS:,} characters; put one prompt on each line"
            else:
                yield number, text
                continue
            raise KpError(f"{path}, line {number}: {fault}.")


def _recognise(path: Path, number: int, text: str) -> Format:
    """The format of a file whose name does not give it, from its first line."""
    if _object(number, text).fields.keys() & {"prompt", "messages", "custom_id"}:
        return "jsonl"
    if _header(text) or text.lstrip().startswith(('{"', '[{"')):
        raise KpError(
            f"{path}, line {number}: this may be a prompt, a table's header or JSON; "
            "say which with --format text, csv or jsonl."
        )
    return "text"


def _object(number: int, text: str) -> Record:
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"not JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    except ValueError, RecursionError:
        cause = "JSON with too long a number or too deep a nest"
    else:
        if isinstance(fields, dict):
            return Record(number, fields)
        cause = "not a JSON object"
    return Record(number, {}, f'the line is {cause}; write one such as {{"prompt": "Hello"}} on each line.')


def _header(text: str) -> tuple[list[str], dict[str, Any]] | None:
    """If the line names a `prompt` column: the columns, and the options of `csv.reader` that show it."""
    # A table of one column has no delimiter: a comma or a semicolon there is part of the prompt.
    for delimiter in (_NO_DELIMITER, *",;\t|"):
        dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in text}
        with suppress(csv.Error):
            names = [cell.strip().lower() for cell in next(csv.reader([text], **dialect))]
            if "prompt" in names:
                while not names[-1]:
                    names.pop()
                return names, dialect
    return None


def _find_header(path: Path, lines: Lines) -> tuple[int, list[str], dict[str, Any]]:
    """Its line, columns and dialect. Whatever stands above it is a title."""
    for number, text in islice(lines, _MAX_TITLE_LINES):
        if "\r" in text:
            raise KpError(f"{path}, line {number}: {_BARE_RETURNS}.")
        if header := _header(text):
            if twice := next((name for name in ("prompt", "id") if header[0].count(name) > 1), None):
                raise KpError(f"{path}, line {number}: two columns are named `{twice}`; rename one.")
            return number, *header
    raise KpError(
        f"{path} has no column named `prompt` in its first {_MAX_TITLE_LINES} lines; "
        "name one so, or give --format text for a prompt on each line."
    )


def _table(path: Path, lines: Lines) -> Iterator[Record]:
    top, names, dialect = _find_header(path, lines)
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    reader = csv.reader((text + "\n" for _, text in lines), strict=True, **dialect)
    quoting = "put the cell in quotes, and double each quote within it"
    while True:
        number = top + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if top + reader.line_num > number:  # nobody can tell which of those lines were rows
                raise KpError(f"{path}, line {number}: a quote opens and never closes; {quoting}.") from None
            yield Record(number, {}, f"a quote or a carriage return is out of place; {quoting}.")
            continue
        if not "".join(cells).strip() or (names[1:] and [cell.strip().lower() for cell in cells] == names):
            continue  # an empty row, or the header of a table joined to this one
        fields = {name: cell for name, cell in zip(names, cells, strict=False) if name and cell.strip()}
        if "id" in fields:
            fields["id"] = fields["id"].strip()
        if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
            fault = (
                f"the header has {len(names)} cells and this row has {len(cells)}; give each column a cell, "
                f"in quotes if it holds {dialect['delimiter']!r} or a line break."
            )
            # Its cells may have slid, so only an id in the first is trusted.
            yield Record(number, {"id": fields.get("id")} if names[0] == "id" else {}, fault)
        else:
            yield Record(number, fields)
