"""The results file: JSON Lines that only grow while a job runs, and are all that resuming needs."""

import fcntl
import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from kp.batch.ledger import Ledger
from kp.batch.rows import Row, digest
from kp.errors import KpError
from kp.request import LEAST_LOGPROB, TokenLogprob

VERSION = 1
_START = b'{"kp": {"version": '  # of every line, so that a torn one is known for kp's own
_MAX_LINE_BYTES = 2**28
_ELSEWHERE = "give another --output"


class Results:
    """Writes each result as one whole line. A file stays locked until `close`, or the process's end."""

    def __init__(self, path: Path | None, settings_digest: str) -> None:
        self._path, self._settings = path, settings_digest
        self.resumable = path is not None and (path.is_file() or not path.exists())
        self._file: BinaryIO
        try:
            if path is None:
                self._file = open(sys.stdout.fileno(), "wb", closefd=False)  # noqa: SIM115
            else:
                self._file = _lock(path) if self.resumable else path.open("ab")
        except OSError as error:
            raise KpError(f"cannot write {path}: {error.strerror}; {_ELSEWHERE}.") from None

    def close(self) -> None:
        with self._file:
            if self.resumable:
                os.fsync(self._file.fileno())

    def write(self, row: Row, result: dict[str, Any]) -> None:
        stamp = {"version": VERSION, "row": digest(row.asked), "settings": self._settings}
        line = json.dumps({"kp": stamp, "id": row.id} | result, allow_nan=False, default=_scores)
        self._file.write(f"{line}\n".encode())
        self._file.flush()

    def resume(self, ledger: Ledger, any_settings: bool) -> None:
        """Mark the rows that have an answer. Errors and a torn end are dropped, so those rows run again.

        Nothing is changed until the whole file is known to belong to this job.
        """
        failed, whole_bytes = False, 0
        for number, line, result in self._read():
            whole_bytes += len(line)
            if result and result.get("error"):
                failed = True
            elif result:
                self._check(f"{self._path}, line {number}", result, ledger, any_settings)
                ledger.mark_done(result["id"])
        if failed:
            self._drop_errors()
        else:
            self._file.truncate(whole_bytes)

    def _read(self) -> Iterator[tuple[int, bytes, dict[str, Any] | None]]:
        """Each whole line, with its result unless it is blank."""
        self._file.seek(0)
        for number, line in enumerate(iter(lambda: self._file.readline(_MAX_LINE_BYTES), b""), 1):
            if not line.endswith(b"\n") and len(line) < _MAX_LINE_BYTES:
                torn = line.rstrip(b"\0") if number > 1 else line  # a power cut can leave zeros
                if _START.startswith(torn[: len(_START)]):
                    return
            yield number, line, self._parse(number, line) if line.strip() else None

    def _parse(self, number: int, line: bytes) -> dict[str, Any]:
        result: dict[str, Any] = {}
        with suppress(ValueError, RecursionError):
            result = json.loads(line) if line.endswith(b"\n") else {}
        match result:
            case {"kp": {"version": int(version)}} if version > VERSION:
                raise KpError(
                    f"{self._path} holds results of version {version}; upgrade kp, or {_ELSEWHERE}."
                )
            case {"kp": {"version": 1, "row": str(), "settings": str()}, "id": _}:
                return result
        if number == 1:
            raise KpError(f"{self._path} exists and does not hold kp's results; remove it, or {_ELSEWHERE}.")
        raise KpError(f"{self._path}, line {number}: this is not a result of kp's; delete that line.")

    def _check(self, place: str, result: dict[str, Any], ledger: Ledger, any_settings: bool) -> None:
        entry, name = ledger.find(result["id"]), f"the id {json.dumps(result['id'])}"
        if entry is None:
            raise KpError(f"{place}: {name} is not in the input; delete that result, or {_ELSEWHERE}.")
        if entry.done:
            raise KpError(f"{place}: {name} has a result further up too; delete one of them.")
        if entry.digest != result["kp"]["row"]:
            raise KpError(
                f"{place}: line {entry.line} of the input, with {name}, has changed since this answer; "
                f"delete the result to have it done again, or {_ELSEWHERE}."
            )
        if result["kp"]["settings"] != self._settings and not any_settings:
            raise KpError(
                f"{place}: this answer came from another model or other flags; "
                f"repeat the first command, add --mix-settings to keep it, or {_ELSEWHERE}."
            )

    def _drop_errors(self) -> None:
        """Put a copy without them in the file's place, so that a kill leaves the one or the other."""
        assert self._path
        path = self._path.resolve()
        draft = path.with_name(f".{path.name}.kp-draft")
        draft.unlink(missing_ok=True)  # a killed run's
        copy = _lock(draft)
        try:
            shutil.copymode(path, draft)
            copy.writelines(line for _, line, result in self._read() if result and not result.get("error"))
            copy.flush()
            os.fsync(copy.fileno())
            draft.replace(path)
            self._file, copy = copy, self._file
        finally:
            with copy:
                draft.unlink(missing_ok=True)


def _scores(step: TokenLogprob) -> dict[str, Any]:
    top = {token: max(logprob, LEAST_LOGPROB) for token, logprob in step.top.items()}
    return {"token_id": step.token_id, "logprob": max(step.logprob, LEAST_LOGPROB), "top": top}


def _lock(path: Path) -> BinaryIO:
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The other run may have replaced the file since it was opened, and so let go of this one.
        if os.path.samestat(os.fstat(file.fileno()), path.stat()):
            return file
    except BlockingIOError:
        pass
    file.close()
    raise KpError(f"another kp is writing {path}; wait for it to end, or {_ELSEWHERE}.")
