"""From Parquet, JSON Lines and text files to a stream of texts. No file is ever held whole."""

import glob
import gzip
import io
import json
import os
import random
import zlib
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow
from pyarrow.parquet import ParquetFile

from kp.checkpoint.files import refuse_lfs_pointer
from kp.errors import KpError
from kp.train.folder import is_run

PIECE_CHARACTERS = 4096
_MOST_WHOLE_CHARACTERS = 2**18  # a tokenizer needs some 200 bytes for each, so a longer document is cut
_MOST_LINE_CHARACTERS = 2**26
_PARQUET_ROWS = 256
_JSON_LINES = (".jsonl", ".ndjson", ".json")


class Piece(NamedTuple):
    """A document, such as a row or a line of JSON; or some lines of a text file or of a long document."""

    text: str
    first: bool = True
    last: bool = True


def find(patterns: Sequence[str]) -> list[Path]:
    """The files of these paths, folders and patterns, in a fixed order that mixes them."""
    files: dict[Path, Path] = {}  # by where links lead

    @cache
    def in_run(folder: Path) -> bool:
        """A run's files are not data. Its held-out text, least of all."""
        return folder != folder.parent and (is_run(folder) or in_run(folder.parent))

    for pattern in patterns:
        if os.path.isfile(pattern):
            found = [_absolute(pattern)]
        else:
            wanted = os.path.join(glob.escape(pattern), "**") if os.path.isdir(pattern) else pattern
            paths = map(_absolute, sorted(glob.glob(wanted, recursive=True)))
            found = [path for path in paths if path.is_file() and not in_run(path.parent)]
        if not found:
            raise KpError(f"no file matches {pattern}; check it. A config's paths start at its folder.")
        files |= {path.resolve(): path for path in found}
    ordered = sorted(files.values())
    random.Random(0).shuffle(ordered)
    return ordered


def _absolute(name: str) -> Path:
    """A link keeps its own name, whose ending tells the kind of file."""
    return Path(name).parent.resolve() / Path(name).name


def read(files: Sequence[Path], column: str) -> Iterator[Piece]:
    for path in files:
        name = path.name.lower()
        try:
            with path.open("rb") as raw:
                refuse_lfs_pointer(path, head := raw.read(64))
            if name.endswith(".parquet") or head.startswith(b"PAR1\x15"):
                yield from _parquet(path, column)
                continue
            with (gzip.open if name.endswith(".gz") else open)(path, "rt", encoding="utf-8-sig") as file:
                is_json = name.removesuffix(".gz").endswith(_JSON_LINES)
                yield from _json_lines(path, file, column) if is_json else _text(path, file)
        except UnicodeDecodeError as error:
            near = error.object[max(error.start - 30, 0) : error.end]
            raise KpError(
                f"{path} is not UTF-8 at {near!r}; convert it, or begin a run without it."
            ) from None
        except (OSError, EOFError, zlib.error, pyarrow.ArrowException) as error:
            raise KpError(f"cannot read {path} ({error}); mend it, or begin a run without it.") from None


def _parquet(path: Path, column: str) -> Iterator[Piece]:
    with ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        if column not in (names := file.schema_arrow.names):
            raise KpError(f"{path} has no column {column!r}; set data.column to one of {', '.join(names)}.")
        batches = file.iter_batches(_PARQUET_ROWS, columns=[column], use_threads=False)
        for row, value in enumerate((value for batch in batches for value in batch[0].to_pylist()), 1):
            yield from _document(value, f"{path}, row {row}", column)


def _json_lines(path: Path, file: IO[str], column: str) -> Iterator[Piece]:
    for number, line in enumerate(iter(lambda: file.readline(_MOST_LINE_CHARACTERS), ""), 1):
        where = f"{path}, line {number}"
        if len(line) == _MOST_LINE_CHARACTERS:
            raise KpError(f"{where} is over {_MOST_LINE_CHARACTERS:,} characters; split its document.")
        if not (line := line.removeprefix("\ufeff").strip()):  # joined files have a mark at each seam
            continue
        try:
            record = json.loads(line)
        except ValueError, RecursionError:
            record = None
        if not isinstance(record, dict):
            raise KpError(
                f'{where} is not a JSON object; write {{"{column}": "..."}} on each line, in UTF-8.'
            )
        if column not in record:
            keys = ", ".join(list(record)[:20]) or "none"
            raise KpError(
                f"{where} has no {column!r}; add it, or set data.column to one of its keys ({keys})."
            )
        yield from _document(record[column], where, column)


def _document(value: Any, where: str, column: str) -> Iterator[Piece]:
    if not isinstance(value, str | None):
        raise KpError(f"{where}: {column!r} is not a string; set data.column to the one that holds the text.")
    if value:
        try:
            value.encode()
        except UnicodeEncodeError:
            raise KpError(f"{where} holds half of a surrogate pair; write valid Unicode there.") from None
        file = io.StringIO(value, newline=None)  # line ends become \n, as a text file's do
        yield from _pieces(file) if len(value) > _MOST_WHOLE_CHARACTERS else [Piece(file.read())]


def _text(path: Path, file: IO[str]) -> Iterator[Piece]:
    for piece in _pieces(file):
        if "\0" in piece.text:
            raise KpError(f"{path} holds a NUL byte, as in UTF-16 or an archive; save it as UTF-8 text.")
        yield piece


def _pieces(file: IO[str]) -> Iterator[Piece]:
    def more() -> str:
        return file.read(PIECE_CHARACTERS) + file.readline(PIECE_CHARACTERS)

    text, first = more(), True
    while text:
        following = more()
        yield Piece(text, first, not following)
        text, first = following, False
