"""Keeps the engine's queue fed from the ledger, and writes each result as it ends."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from kp.batch.ledger import Ledger
from kp.batch.progress import Progress
from kp.batch.readers import Format
from kp.batch.results import Results
from kp.batch.rows import Row, Settings, arguments, openai_body
from kp.errors import KpError, WorkerError
from kp.request import Completion, Handle, Piece
lazy from kp.llm import LLM
lazy from kp.server.batch import parse

_QUEUED = 256  # requests kept waiting beyond those that run: enough to refill a host twice
_POLL_SECONDS = 0.2
_FORMATS = {"text": "text, a prompt a line", "jsonl": "JSON Lines", "csv": "CSV"}


@dataclass
class _Flight:
    """A row in the engine. One of OpenAI's may be several requests, and has a response to write."""

    row: Row
    respond: Callable[[Sequence[Completion]], dict[str, Any]] | None
    handles: list[Handle] = field(default_factory=list)
    completions: dict[int, Completion] = field(default_factory=dict)
    failed: bool = False


class Job:
    """The engine's thread only puts into `_ends`; all else happens on the caller's."""

    def __init__(self, ledger: Ledger, results: Results, settings: Settings, progress: Progress) -> None:
        self._ledger, self._results, self._settings, self.progress = ledger, results, settings, progress
        self._ends: SimpleQueue[tuple[_Flight, int, Piece | BaseException]] = SimpleQueue()

    @property
    def unfinished(self) -> bool:
        return self.progress.done < self.progress.total

    def fail_faulty_rows(self) -> None:
        """Before the model loads, so that whoever would rather mend them has not waited for it."""
        if self._ledger.sound < self._ledger.total:
            for row in self._ledger.pending():
                if row.fault:
                    self._fail(row, row.fault)

    def run(self, llm: LLM) -> None:
        self.progress.start()
        rows = (row for row in self._ledger.pending() if not row.fault)
        while self.unfinished:
            room = _QUEUED - llm.stats().waiting
            # What has ended is written before anything more starts.
            while room > 0 and self._ends.empty() and (row := next(rows, None)):
                room -= self._start(llm, row)
                self.progress.tick()
            with suppress(Empty):
                self._record(*self._ends.get(timeout=_POLL_SECONDS))
                while True:
                    self._record(*self._ends.get_nowait())
            self.progress.tick()

    def _start(self, llm: LLM, row: Row) -> int:
        """Returns the number of requests submitted."""
        try:
            if row.is_openai:
                call = parse(llm, row.asked["url"], openai_body(row.asked, self._settings))
                flight, requests = _Flight(row, call.response), call.requests
            else:
                prompt, params, options = arguments(row.asked, self._settings)
                flight, requests = _Flight(row, None), [llm.prepare(prompt, params, **options)]
        except KpError as error:
            self._fail(row, str(error))
            return 0
        for index, request in enumerate(requests):
            end = partial(self._put, flight, index)
            flight.handles.append(llm.submit(request, end, end, stream=False))
        return len(requests)

    def _put(self, flight: _Flight, index: int, end: Piece | BaseException) -> None:
        self._ends.put((flight, index, end))

    def _record(self, flight: _Flight, index: int, end: Piece | BaseException) -> None:
        if isinstance(end, BaseException):
            if isinstance(end, WorkerError) or not isinstance(end, KpError):
                raise end  # no fault of the row's, which is left for the next run
            if not flight.failed:
                flight.failed = True
                for handle in flight.handles:
                    handle.cancel()
                self._fail(flight.row, str(end))
        elif end.completion:
            flight.completions[index] = end.completion
            if len(flight.completions) == len(flight.handles):
                flight.handles.clear()  # they refer to it, and only a rare collection would free the cycle
                self._answer(flight, [completion for _, completion in sorted(flight.completions.items())])

    def _answer(self, flight: _Flight, completions: list[Completion]) -> None:
        first = completions[0]
        result: dict[str, Any] = {"text": first.text, "finish_reason": first.finish_reason}
        if flight.respond:
            body = flight.respond(completions)
            response = {"status_code": 200, "request_id": body["id"], "body": body}
            result |= {
                "usage": body["usage"],
                "custom_id": flight.row.id,
                "response": response,
                "error": None,
            }
        else:
            counts = ("prompt_tokens", "completion_tokens", "total_tokens")
            extras = ("reasoning", "tool_calls", "logprobs", "prompt_logprobs")
            result["usage"] = {name: getattr(first.usage, name) for name in counts}
            result |= {name: value for name in extras if (value := getattr(first, name))}
        self._results.write(flight.row, result)
        self.progress.answer(sum(completion.usage.completion_tokens for completion in completions))

    def _fail(self, row: Row, cause: str) -> None:
        message = f"line {row.line}: {cause}"
        shape = {"custom_id": row.id, "response": None} if self._ledger.is_openai else {}
        self._results.write(row, shape | {"error": {"code": "bad_row", "message": message, "line": row.line}})
        self.progress.fail(f"kp: {message}")


@contextmanager
def open_job(
    source: Path,
    form: Format | None,
    target: Path | None,
    settings: Settings,
    mix_settings: bool,
    note: Callable[[str], None],
) -> Iterator[Job]:
    """Check both files and take up where an earlier run ended. On the way out, say how far this one got."""
    if target and target.is_file() and source.exists() and target.samefile(source):
        raise KpError(f"--output is the input, {source}; give another file for the results.")
    with closing(Ledger()) as ledger:
        try:
            form = ledger.load(source, form, settings)
        except sqlite3.OperationalError as error:
            raise KpError(
                f"cannot keep a copy of {source}: {error}; set TMPDIR to a roomier folder."
            ) from None
        with closing(Results(target, settings.digest)) as results:
            if results.resumable:
                results.resume(ledger, mix_settings)
            earlier = f", of which {ledger.done:,} have an answer already" if ledger.done else ""
            note(f"[{source} is {_FORMATS[form]}, with {ledger.total:,} rows{earlier}]")
            if ledger.ignored:
                note(f"kp: these fields are not used: {', '.join(sorted(ledger.ignored))}.")
            progress = Progress(ledger.total, ledger.done, note)
            job = Job(ledger, results, settings, progress)
            try:
                job.fail_faulty_rows()
                yield job
            finally:
                again = results.resumable and progress.answered and job.unfinished
                progress.say(progress.status() + (" The same command resumes." if again else ""))
