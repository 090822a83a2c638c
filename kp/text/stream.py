"""Turns generated tokens into text, one at a time. A token's cost does not depend on how many came before."""

import codecs
from collections.abc import Set

from kp.text.tokenizer import Tokenizer


class TextStream:
    """The pieces join to decode() of the tokens pushed; without `trim`, to what they add to a text."""

    def __init__(self, tokenizer: Tokenizer, hidden: Set[int], trim: bool = True) -> None:
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._first = trim  # SentencePiece drops the first token's space
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")  # holds an unfinished character

    def push(self, token_id: int) -> str:
        if token_id in self._hidden or not (data := self._tokenizer.token_bytes(token_id)):
            return ""
        if self._first:
            data, self._first = self._tokenizer.token_bytes(token_id, first=True), False
        return self._utf8.decode(data)

    @property
    def between_characters(self) -> bool:
        return not self._utf8.getstate()[0]

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)
