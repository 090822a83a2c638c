"""How far a job is, on stderr."""

import shutil
import sys
import time
from collections.abc import Callable
from datetime import timedelta

_MOST_FAILURES_SHOWN = 20


class Progress:
    """A line that redraws itself on a terminal. A log gets a new one every ten seconds."""

    def __init__(self, total: int, earlier: int, note: Callable[[str], None]) -> None:
        self.total, self.earlier, self._note = total, earlier, note
        self.answered = self.failed = self._tokens = 0
        self._terminal = sys.stderr.isatty()
        self.start()

    @property
    def done(self) -> int:
        return self.earlier + self.answered + self.failed

    def start(self) -> None:
        """Speeds count from here, which is after the model has loaded."""
        self._started = self._shown = time.monotonic()

    def answer(self, tokens: int) -> None:
        self.answered += 1
        self._tokens += tokens

    def fail(self, report: str) -> None:
        self.failed += 1
        if self.failed <= _MOST_FAILURES_SHOWN:
            self.say(report)
        elif self.failed == _MOST_FAILURES_SHOWN + 1:
            self.say("kp: more rows have failed; the results name each.")

    def tick(self) -> None:
        if time.monotonic() - self._shown < (0.2 if self._terminal else 10):
            return
        self._shown = time.monotonic()
        if self._terminal:
            self._redraw(self.status()[: shutil.get_terminal_size().columns - 1])
        else:
            self._note(self.status())

    def say(self, text: str) -> None:
        if self._terminal:
            self._redraw("")
        self._note(text)

    def status(self) -> str:
        seconds, left = time.monotonic() - self._started, self.total - self.done
        parts = [f"{self.done:,} of {self.total:,} done"]
        if self.failed:
            parts.append(f"{self.failed:,} failed")
        if self.answered:
            parts.append(f"{self._tokens / seconds:,.1f} tokens/s")
        if self.answered and left:
            parts.append(f"about {timedelta(seconds=round(seconds / self.answered * left))} left")
        return f"[{' | '.join(parts)}]"

    def _redraw(self, text: str) -> None:
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
