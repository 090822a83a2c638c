"""Reads text that arrives in pieces as if it were all there.

Each way of reading is a generator that yields while it needs more text, and never decides on less than
would settle the matter. So what is built from them gives one result however the text is split.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Generator, Sequence

from kp.text.formats import SPACE

type Reading[T] = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACES = re.compile(f"[{SPACE}]*")
_SCALAR = re.compile(r"[\w.+-]*")
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<`]*')  # the last two begin markers, and are never JSON


class Scanner:
    """Keeps no more text than the longest marker, so a piece's cost does not depend on what came before."""

    def __init__(self) -> None:
        self.record: list[str] | None = None  # if set, gets all that is read
        self._text = ""
        self._at = 0
        self._ended = False

    def feed(self, text: str, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def peek(self) -> Reading[str]:
        """The next character; empty at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def take(self, word: str, or_cut: bool = False) -> Reading[bool]:
        """Read this word if it is next. With or_cut, also read its beginning if the text ends there."""
        while not self._text.startswith(word, self._at):
            if not word.startswith(self._text[self._at : self._at + len(word)]):
                return False
            if self._ended:
                if or_cut:
                    self._read(len(self._text))
                return False
            yield
        self._read(self._at + len(word))
        return True

    def run(self, characters: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Read on while the pattern, a class of characters and a star, matches."""
        while (yield from self.peek()) and (found := characters.match(self._text, self._at)) and found[0]:
            sink(self._read(found.end()))

    def word(self, characters: re.Pattern[str]) -> Reading[str]:
        parts: list[str] = []
        yield from self.run(characters, parts.append)
        return "".join(parts)

    def spaces(self) -> Reading[str]:
        return self.word(_SPACES)

    def until(self, markers: Sequence[str], sink: Sink) -> Reading[str | None]:
        """Read through the first of these markers, and return it. The text before it goes to the sink."""
        while True:
            start, marker = find(self._text, markers, self._at)
            if passed := self._read(len(self._text) if self._ended and not marker else start):
                sink(passed)
            if marker:
                self._read(start + len(marker))
            if marker or self._ended:
                return marker
            yield

    def json(self, sink: Sink) -> Reading[bool]:
        """Read one JSON value, checking only its brackets. False if it breaks off."""
        if (yield from self.peek()) not in ("{", "[", '"'):
            sink(scalar := (yield from self.word(_SCALAR)))
            return bool(scalar)
        depth, quoted = 0, False
        while (char := (yield from self.peek())) not in ("", "<", "`"):
            sink(self._read(self._at + 1))
            if char == '"':
                quoted = not quoted
            elif char != "\\":
                depth += 1 if char in "{[" else -1
            elif (yield from self.peek()):
                sink(self._read(self._at + 1))
            if not (depth or quoted):
                return True
            yield from self.run(_IN_STRING if quoted else _BETWEEN_STRINGS, sink)
        return False

    def _read(self, stop: int) -> str:
        text, self._at = self._text[self._at : stop], stop
        if self.record is not None:
            self.record.append(text)
        return text


def find(text: str, markers: Sequence[str], start: int = 0) -> tuple[int, str | None]:
    """The marker that ends first, and where it starts. Without one, where the text may yet grow into one."""
    found = [(at + len(marker), at, marker) for marker in markers if (at := text.find(marker, start)) >= 0]
    if found:
        return min(found)[1:]
    reach = max(map(len, markers), default=0)
    return unsettled(text, sorted(markers), max(start, len(text) - reach)), None


def unsettled(text: str, markers: Sequence[str], start: int = 0) -> int:
    """Where the text may yet grow into one of the markers, which are sorted, and may be hundreds."""
    for at in range(start, len(text) if markers else 0):
        after = bisect_left(markers, rest := text[at:])
        if after < len(markers) and markers[after].startswith(rest):
            return at
    return len(text)
