"""Ends reasoning that has used up its tokens, by dictating the closing marker."""

from kp.text.formats import END_THINK
from kp.text.tokenizer import Tokenizer


class Budget:
    """Follows one answer. A grammar lets reasoning end after any character, so it allows what this does."""

    def __init__(self, tokens: int, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.mask = b""  # as a grammar's; empty while the model is free
        self.tokens, self._mask_bytes = tokens, 4 * (vocab_size // 32 + 1)
        self._marker = tokenizer.encode(END_THINK, add_special_tokens=False)
        self._due: list[int] = []  # the rest of the marker, once it has begun

    def advance(self, token: int, spent: int, may_close: bool) -> None:
        """After each token. `may_close` is whether the answer is in its reasoning, between two characters."""
        if not may_close or spent < self.tokens:
            self._due = []
        else:
            self._due = self._due[1:] if self._due[:1] == [token] else self._marker
        self.mask = (1 << self._due[0]).to_bytes(self._mask_bytes, "little") if self._due else b""
