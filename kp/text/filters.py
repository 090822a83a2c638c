"""Sinks that hold text back until it is safe to show."""

from kp.text.formats import SPACE
from kp.text.scanner import Sink, find, unsettled


class UntilStop:
    """Passes text on, up to the first stop string."""

    def __init__(self, stop: tuple[str, ...], sink: Sink) -> None:
        self.stopped: str | None = None  # the one that matched; nothing more will pass
        self._stop, self._sink = sorted(stop), sink
        self._held = ""  # may yet grow into a stop string

    def __call__(self, new: str) -> None:
        if not self.stopped:
            text = self._held + new
            if any(map(text.__contains__, self._stop)):
                safe, self.stopped = find(text, self._stop)
            else:
                safe = unsettled(text, self._stop)
            self._held = "" if self.stopped else text[safe:]
            if safe:
                self._sink(text[:safe])

    def flush(self) -> None:
        if self._held:
            self._sink(self._held)
        self._held = ""


class Trimmed:
    """Passes text on, but holds white space until something follows it."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._held: list[str] = []

    def __call__(self, new: str) -> None:
        if kept := new.rstrip(SPACE):
            self._held.append(kept)
            self.flush()
        self._held.append(new[len(kept) :])

    def flush(self) -> None:
        self._sink("".join(self._held))
        self._held.clear()
