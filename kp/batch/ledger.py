"""Every row of a job, and whether it has its result."""

import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kp.batch.readers import Format, read
from kp.batch.rows import Id, Row, Settings, digest, interpret
from kp.errors import KpError

_MOST_IGNORED = 20  # names of fields that are remembered


class Entry(NamedTuple):
    line: int
    digest: str
    done: bool


def _key(row_id: Id) -> str:
    """7 and "7" are one id, as they are in a table. Escaped, since SQLite takes no bad bytes."""
    return json.dumps(str(row_id))


class Ledger:
    """A copy of the input in a nameless SQLite file, which ends with the process.

    So memory is the same for any number of rows, and the input may be a pipe or be edited during the job.
    """

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.execute("PRAGMA journal_mode = OFF")
        # `number` counts rows from 1. `id` and `content` are JSON.
        self._db.execute("CREATE TABLE rows (number INTEGER PRIMARY KEY, line, id, key, digest, content)")
        self._db.execute("CREATE TABLE done (key PRIMARY KEY) WITHOUT ROWID")
        self.total = 0
        self.done = 0
        self.sound = 0  # rows with no fault so far
        self.is_openai = False
        self.ignored: set[str] = set()

    def close(self) -> None:
        self._db.close()

    def load(self, path: Path, form: Format | None, settings: Settings) -> Format:
        """Take in the whole file, and refuse it if it cannot be a job."""
        form, records = read(path, form)
        named = False
        for record in records:
            row, ignored = interpret(record, form, settings)
            self.total += 1
            self.sound += not row.fault
            self.is_openai |= row.is_openai
            self.ignored.update(sorted(ignored - self.ignored)[: _MOST_IGNORED - len(self.ignored)])
            named |= row.id is not None
            identity = (None, None) if row.id is None else (json.dumps(row.id), _key(row.id))
            content = json.dumps([row.asked, row.fault])
            self._db.execute(
                "INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?)",
                (self.total, row.line, *identity, digest(row.asked), content),
            )
        if not self.total:
            raise KpError(f"{path} has a header and no rows; add the prompts under it.")
        if not self.sound:
            first = next(self.pending())
            others = f" (Its other fields: {', '.join(sorted(self.ignored))}.)" if self.ignored else ""
            raise KpError(f"{path} has no row that can be answered. Line {first.line}: {first.fault}{others}")
        # Among ids of the file's own, a bare number might be taken for one of them.
        name = """'"row-' || number || '"'""" if named else "CAST(number AS TEXT)"
        key = name if named else """'"' || number || '"'"""
        self._db.execute(f"UPDATE rows SET id = {name}, key = {key} WHERE id IS NULL")
        self._db.execute("CREATE INDEX by_key ON rows (key, line)")
        if repeat := self._db.execute("SELECT key FROM rows GROUP BY key HAVING count(*) > 1").fetchone():
            (one,), (two,) = self._db.execute(
                "SELECT line FROM rows WHERE key = ? ORDER BY 1 LIMIT 2", repeat
            )
            raise KpError(
                f"{path}, line {two}: the id {repeat[0]} is on line {one} too; give each row its own."
            )
        return form

    def find(self, row_id: Id) -> Entry | None:
        query = "SELECT line, digest, key IN done FROM rows WHERE key = ?"
        found = self._db.execute(query, [_key(row_id)]).fetchone()
        return Entry(*found) if found else None

    def mark_done(self, row_id: Id) -> None:
        """An earlier run has answered it."""
        self._db.execute("INSERT INTO done VALUES (?)", [_key(row_id)])
        self.done += 1

    def pending(self) -> Iterator[Row]:
        """The rows that no earlier run has answered, in the file's order."""
        query = "SELECT line, coalesce(id, 'null'), content FROM rows WHERE key IS NULL OR key NOT IN done"
        for line, row_id, content in self._db.execute(f"{query} ORDER BY number"):
            yield Row(line, json.loads(row_id), *json.loads(content))
