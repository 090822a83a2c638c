"""Turns generated tokens into text, one at a time."""

import codecs

from kp.text.tokenizer import Tokenizer


class TextStream:
    """The pieces join to decode() of the tokens pushed, cut at the first stop string.

    A token's cost does not depend on how many came before it.
    """

    def __init__(
        self, tokenizer: Tokenizer, stop: tuple[str, ...] = (), skip_special_tokens: bool = True
    ) -> None:
        self.stopped: str | None = None  # the stop string that matched; nothing more will come
        self._tokenizer = tokenizer
        self._stop = stop
        self._skip_special_tokens = skip_special_tokens
        self._first = True
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")  # holds an unfinished character
        self._held = ""  # may yet grow into a stop string

    def push(self, token_id: int) -> str:
        """The text that is now safe to show."""
        if self.stopped or not self._tokenizer.shows(token_id, self._skip_special_tokens):
            return ""
        data = self._tokenizer.token_bytes(token_id, self._first)
        self._first = False
        return self._release(self._utf8.decode(data), final=False)

    def flush(self) -> str:
        """What is still held, when generation has ended."""
        return "" if self.stopped else self._release(self._utf8.decode(b"", final=True), final=True)

    def _release(self, new: str, final: bool) -> str:
        text = self._held + new
        if matches := [(start, stop) for stop in self._stop if (start := text.find(stop)) >= 0]:
            start, self.stopped = min(matches)
            return text[:start]
        safe = len(text) if final else min((_prefix_start(text, s) for s in self._stop), default=len(text))
        self._held = text[safe:]
        return text[:safe]


def _prefix_start(text: str, stop: str) -> int:
    """Where the longest tail of text that begins stop starts; len(text) if there is none."""
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((i for i in starts if text[i] == stop[0] and stop.startswith(text[i:])), len(text))
